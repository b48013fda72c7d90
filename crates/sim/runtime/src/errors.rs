//! `cudaError_t`, and each thread's last one. The runtime gives a driver's error the same number.

use std::cell::Cell;
use std::ffi::CStr;

use vramcap_sim_api::Error;

pub type Result<T = ()> = std::result::Result<T, Code>;

/// A failing `cudaError_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Code(i32);

impl Code {
    pub const INVALID_VALUE: Self = Self(1);
    pub const INVALID_CONFIGURATION: Self = Self(9);
    pub const INVALID_CHANNELS: Self = Self(20);
    pub const INVALID_DIRECTION: Self = Self(21);
    pub const INSUFFICIENT_DRIVER: Self = Self(35);
    pub const MISSING_CONFIGURATION: Self = Self(52);
    pub const INVALID_DEVICE: Self = Self(101);
    pub const NOT_READY: Self = Self(600);
    pub const NOT_SUPPORTED: Self = Self(801);
    pub const UPDATE_FAILURE: Self = Self(910);

    /// The result of a driver call.
    pub fn check(code: i32) -> Result {
        if code == 0 { Ok(()) } else { Err(Self(code)) }
    }
}

impl From<Error> for Code {
    fn from(error: Error) -> Self {
        Self(error as i32)
    }
}

/// The errors that are the runtime's own, or that programs tell apart by name.
const NAMES: [(i32, &CStr); 20] = [
    (0, c"cudaSuccess"),
    (1, c"cudaErrorInvalidValue"),
    (2, c"cudaErrorMemoryAllocation"),
    (3, c"cudaErrorInitializationError"),
    (4, c"cudaErrorCudartUnloading"),
    (9, c"cudaErrorInvalidConfiguration"),
    (20, c"cudaErrorInvalidChannelDescriptor"),
    (21, c"cudaErrorInvalidMemcpyDirection"),
    (35, c"cudaErrorInsufficientDriver"),
    (52, c"cudaErrorMissingConfiguration"),
    (100, c"cudaErrorNoDevice"),
    (101, c"cudaErrorInvalidDevice"),
    (400, c"cudaErrorInvalidResourceHandle"),
    (600, c"cudaErrorNotReady"),
    (700, c"cudaErrorIllegalAddress"),
    (704, c"cudaErrorPeerAccessAlreadyEnabled"),
    (801, c"cudaErrorNotSupported"),
    (900, c"cudaErrorStreamCaptureUnsupported"),
    (901, c"cudaErrorStreamCaptureInvalidated"),
    (910, c"cudaErrorGraphExecUpdateFailure"),
];

thread_local! {
    static LAST: Cell<u64> = const { Cell::new(0) };
}

/// Makes `code` the thread's last error, and gives its number.
pub fn record(code: Code) -> u64 {
    let number = code.0 as u64;
    if code != Code::NOT_READY {
        LAST.set(number);
    }
    number
}

pub fn last() -> u64 {
    LAST.get()
}

pub fn take_last() -> u64 {
    LAST.take()
}

pub fn name(code: i32) -> u64 {
    let own = NAMES.iter().find(|(known, _)| *known == code);
    let name = own.map(|(_, name)| *name);
    let name = name.or(Error::describe(code).map(|(name, _)| name));
    name.unwrap_or(c"unrecognized error code").as_ptr() as u64
}

pub fn text(code: i32) -> u64 {
    Error::describe(code).map_or_else(|| name(code), |(_, text)| text.as_ptr() as u64)
}
