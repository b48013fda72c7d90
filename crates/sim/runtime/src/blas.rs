//! cuBLAS and cuBLASLt. They compute nothing and take no device memory; a handle only remembers
//! the modes that programs save and restore.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use vramcap_sim_api::{Address, Handle, Out};

use crate::layouts::Heuristic;

pub const MATH: usize = 0;
pub const POINTER: usize = 1;
pub const ATOMICS: usize = 2;

/// `cublasStatus_t`
#[derive(Clone, Copy)]
pub enum Status {
    Success = 0,
    NotInitialized = 1,
    InvalidValue = 7,
    NotSupported = 15,
}

impl From<vramcap_sim_api::Result> for Status {
    fn from(written: vramcap_sim_api::Result) -> Self {
        written.map_or(Self::InvalidValue, |()| Self::Success)
    }
}

/// What every handle and descriptor points to.
#[derive(Default)]
pub struct Modes {
    stream: AtomicU64,
    modes: [AtomicU32; 3],
}

pub fn do_nothing() -> Status {
    Status::Success
}

pub fn create(handle: Out<Handle>) -> Status {
    let made = || handle.set(Box::into_raw(Box::<Modes>::default()) as Handle);
    handle.require().and_then(|()| made()).into()
}

pub fn destroy(handle: Option<Box<Modes>>) -> Status {
    handle.map_or(Status::NotInitialized, |_| Status::Success)
}

pub fn version<const VERSION: i32>(_handle: Handle, version: Out<i32>) -> Status {
    version.set(VERSION).into()
}

pub fn status_name(status: u32) -> u64 {
    let names = [
        (Status::Success, c"CUBLAS_STATUS_SUCCESS"),
        (Status::NotInitialized, c"CUBLAS_STATUS_NOT_INITIALIZED"),
        (Status::InvalidValue, c"CUBLAS_STATUS_INVALID_VALUE"),
        (Status::NotSupported, c"CUBLAS_STATUS_NOT_SUPPORTED"),
    ];
    let found = names.into_iter().find(|(known, _)| *known as u32 == status);
    found.map_or(c"<unknown>", |(_, name)| name).as_ptr() as u64
}

pub fn set_workspace(_handle: Handle, _address: Address, _size: u64) -> Status {
    Status::Success
}

pub fn set_stream(handle: Option<&Modes>, stream: Handle) -> Status {
    handle.map_or(Status::NotInitialized, |handle| {
        handle.stream.store(stream, Relaxed);
        Status::Success
    })
}

pub fn stream(handle: Option<&Modes>, stream: Out<Handle>) -> Status {
    handle.map_or(Status::NotInitialized, |handle| {
        stream.set(handle.stream.load(Relaxed)).into()
    })
}

pub fn set_mode<const WHICH: usize>(handle: Option<&Modes>, mode: u32) -> Status {
    handle.map_or(Status::NotInitialized, |handle| {
        handle.modes[WHICH].store(mode, Relaxed);
        Status::Success
    })
}

pub fn mode<const WHICH: usize>(handle: Option<&Modes>, mode: Out<u32>) -> Status {
    handle.map_or(Status::NotInitialized, |handle| {
        mode.set(handle.modes[WHICH].load(Relaxed)).into()
    })
}

/// Offers one algorithm, which needs no workspace.
#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub fn heuristic(
    _handle: Handle,
    _operation: Handle,
    _a: Handle,
    _b: Handle,
    _c: Handle,
    _d: Handle,
    _preference: Handle,
    capacity: i32,
    found: Out<Heuristic>,
    count: Out<i32>,
) -> Status {
    if capacity < 1 {
        return Status::InvalidValue;
    }
    found.set(Heuristic::default()).and(count.set(1)).into()
}
