//! NVIDIA's libraries, and the calls that we make to them on our own account, as safe functions.

pub mod abi;
mod calls;
pub mod context;
pub mod device;
pub mod graph;
mod library;
pub mod memory;
pub mod nvml;
pub mod stream;

use std::ffi::CStr;

pub use library::{CUDA, Library, NVML};

/// A call's result, or the driver's error code.
pub type Outcome<T = ()> = Result<T, abi::CUresult>;

pub fn outcome(code: abi::CUresult) -> Outcome {
    if code == 0 { Ok(()) } else { Err(code) }
}

/// Runs a call that writes one value.
fn output<T: Default>(call: impl FnOnce(&mut T) -> Outcome) -> Outcome<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Runs a call that writes a C string, given a buffer and its length.
fn text(call: impl FnOnce(&mut [u8; 96]) -> Outcome) -> Outcome<String> {
    let mut buffer = [0; 96];
    call(&mut buffer)?;
    Ok(String::from_utf8_lossy(buffer.split(|byte| *byte == 0).next().unwrap_or_default()).into())
}

/// What the driver's own `cuGetProcAddress` answers.
pub fn entry_point(name: &CStr, version: i32, flags: u64) -> Option<usize> {
    use calls::cuda::{cuGetProcAddress, cuGetProcAddress_v2};
    // SAFETY: the name is a C string.
    let found = output(|function| unsafe {
        cuGetProcAddress_v2(name.as_ptr(), function, version, flags, &mut 0)
            .or_else(|_| cuGetProcAddress(name.as_ptr(), function, version, flags))
    });
    found.ok().filter(|function| *function != 0)
}
