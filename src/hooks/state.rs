//! Starts the policy on first use. If it cannot start, neither can CUDA.

use tracing::error;

use super::Call;
use crate::driver::Outcome;
use crate::driver::abi::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_INITIALIZED};
use crate::guest::lifetime::{self, ProcessState};
use crate::guest::{caller, log};
use crate::policy::Process;

struct Started(Result<Process, String>);

// SAFETY: nothing else implements the trait.
unsafe impl ProcessState for Started {
    fn make() -> Self {
        let started = Process::start();
        match &started {
            Ok(process) if process.writes_report() => lifetime::at_exit(write_report),
            Ok(_) => {}
            Err(cause) => log::say(cause),
        }
        Self(started)
    }
}

extern "C" fn write_report() {
    if super::guarded(|| existing_process().map(Process::write_report)).is_none() {
        error!("the report could not be made");
    }
}

/// An error is why vramcap could not start.
#[inline]
pub fn process() -> Result<&'static Process, &'static str> {
    let started = Started::existing().unwrap_or_else(|| {
        caller::prepare();
        Started::get_or_make()
    });
    started.0.as_ref().map_err(String::as_str)
}

/// For calls that may take memory, which fail closed.
#[inline]
pub(super) fn started_process() -> Outcome<&'static Process> {
    process().map_err(|_| CUDA_ERROR_NOT_INITIALIZED)
}

/// For calls that only concern what is on record already.
#[inline]
pub(super) fn existing_process() -> Option<&'static Process> {
    Started::existing()?.0.as_ref().ok()
}

/// Runs `handle` if there is anything on record, and otherwise just the call.
#[inline]
pub(super) fn if_started(
    call: impl Call,
    handle: impl FnOnce(&'static Process) -> Outcome,
) -> Outcome {
    existing_process().map_or_else(call, handle)
}

pub(super) fn init(call: impl Call) -> Outcome {
    let is_first = Started::existing().is_none();
    let process = process().map_err(|_| CUDA_ERROR_INVALID_VALUE)?;
    call()?;
    if is_first {
        process.warn_of_unknown_devices();
    }
    Ok(())
}
