//! Streams, events and graphs, where the runtime does more than pass the call on.

use vramcap_sim_api::{Address, Handle, Out};

use crate::driver::Driver;
use crate::errors::{Code, Result};
use crate::layouts::UpdateOutcome;

/// `cudaHostFn_t`
pub type HostFunction = Option<extern "C" fn(data: Address)>;
/// `cudaStreamCallback_t`
pub type Callback = Option<extern "C" fn(stream: Handle, status: i32, data: Address)>;

pub fn create(d: Driver, stream: Out<Handle>) -> Result {
    d.cuStreamCreate(stream, 0)
}

pub fn create_event(d: Driver, event: Out<Handle>) -> Result {
    d.cuEventCreate(event, 0)
}

/// Earlier work has run as it was queued, so a host function can run at once. A graph cannot hold one.
fn forbid_capturing(d: Driver, stream: Handle) -> Result {
    match Out::receive(|status| d.cuStreamIsCapturing(stream, status))? {
        0 => Ok(()),
        _ => Err(Code::NOT_SUPPORTED),
    }
}

pub fn call_host(d: Driver, stream: Handle, function: HostFunction, data: Address) -> Result {
    forbid_capturing(d, stream)?;
    function.ok_or(Code::INVALID_VALUE)?(data);
    Ok(())
}

pub fn call_back(d: Driver, stream: Handle, callback: Callback, data: Address, _: u32) -> Result {
    forbid_capturing(d, stream)?;
    callback.ok_or(Code::INVALID_VALUE)?(stream, 0, data);
    Ok(())
}

/// Any update may fail, and a program then instantiates the graph again.
pub fn decline_update(_exec: Handle, _graph: Handle, outcome: Out<UpdateOutcome>) -> Result {
    const NOT_SUPPORTED: u32 = 6;
    outcome.set(UpdateOutcome {
        result: NOT_SUPPORTED,
        nodes: [0; 2],
    })?;
    Err(Code::UPDATE_FAILURE)
}
