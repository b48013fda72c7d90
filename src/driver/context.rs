//! Contexts, and the figure that only a context can ask for.

use super::abi::*;
use super::calls::cuda::*;
use super::{Outcome, output};

pub fn current() -> Option<CUcontext> {
    output(cuCtxGetCurrent).ok().filter(|context| *context != 0)
}

pub fn current_device() -> Outcome<CUdevice> {
    output(cuCtxGetDevice)
}

/// What the driver says is free on the current context's device.
pub fn free_memory() -> Outcome<u64> {
    output(|free| cuMemGetInfo_v2(free, &mut 0)).map(|free| free as u64)
}

/// Runs `work` with `context` current.
pub fn within<T>(context: CUcontext, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    if current() == Some(context) {
        return work();
    }
    cuCtxPushCurrent_v2(context)?;
    let result = work();
    let _ = cuCtxPopCurrent_v2(&mut 0);
    result
}

/// Waits for all the context's work. Illegal while any of its streams is being captured.
pub fn synchronise(context: CUcontext) -> Outcome {
    within(context, cuCtxSynchronize)
}

/// Whether setting the current context's `limit` to `value` would make the driver take memory.
pub fn would_grow(limit: u32, value: usize) -> bool {
    let present = || output(|present| cuCtxGetLimit(present, limit));
    limit <= CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT && present().is_ok_and(|it| it < value)
}

pub fn is_primary_active(device: CUdevice) -> Outcome<bool> {
    output(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active)).map(|active| active != 0)
}

/// Runs `work` in the device's primary context, which may exist only for that long.
pub fn within_primary<T>(device: CUdevice, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let result = within(
        output(|context| cuDevicePrimaryCtxRetain(context, device))?,
        work,
    );
    let _ = cuDevicePrimaryCtxRelease_v2(device);
    result
}

/// Runs `work` in a new context, which is destroyed afterwards.
pub fn within_scratch<T>(device: CUdevice, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let context = output(|context| cuCtxCreate_v2(context, 0, device))?;
    let result = work();
    let _ = cuCtxDestroy_v2(context);
    result
}
