//! Contexts, and what is loaded into them.

use super::Call;
use super::arguments::Out;
use super::state::{existing_process, if_started, started_process};
use crate::driver::abi::*;
use crate::driver::{Outcome, context};
use crate::policy::Origin;

pub(super) fn start(
    call: impl Call,
    context: Out<CUcontext>,
    device: CUdevice,
    origin: Origin,
) -> Outcome {
    started_process()?
        .lifecycle
        .start(device, origin, || call().map(|()| context.get()))
}

/// A green context retains the primary one.
pub(super) fn start_green(call: impl Call, device: CUdevice) -> Outcome {
    started_process()?
        .lifecycle
        .start(device, Origin::Primary, || call().map(|()| None))
}

pub(super) fn destroy_green(call: impl Call) -> Outcome {
    call()?;
    existing_process().inspect(|process| process.lifecycle.green_context_ended());
    Ok(())
}

pub(super) fn destroy(call: impl Call, handle: CUcontext) -> Outcome {
    if_started(call, |process| {
        process.lifecycle.destroy(handle, || call().map(|()| true))
    })
}

/// Only the current context can be detached, and it stops being current if that was its end.
pub(super) fn detach(call: impl Call, handle: CUcontext) -> Outcome {
    if_started(call, |process| {
        process.lifecycle.destroy(handle, || {
            call().map(|()| context::current() != Some(handle))
        })
    })
}

pub(super) fn release_primary(call: impl Call, device: CUdevice) -> Outcome {
    if_started(call, |process| {
        process.lifecycle.let_go_of_primary(device, false, call)
    })
}

pub(super) fn reset_primary(call: impl Call, device: CUdevice) -> Outcome {
    if_started(call, |process| {
        process.lifecycle.let_go_of_primary(device, true, call)
    })
}

pub(super) fn load(call: impl Call, module: Out<usize>) -> Outcome {
    if_started(call, |process| {
        process
            .lifecycle
            .load(|| call().map(|()| module.read() as usize))
    })
}

pub(super) fn unload(call: impl Call, module: usize) -> Outcome {
    call()?;
    existing_process().inspect(|process| process.lifecycle.unloaded(module));
    Ok(())
}

/// A context's stacks and heap are on record under its own handle.
pub(super) fn set_limit(call: impl Call) -> Outcome {
    if_started(call, |process| {
        process
            .lifecycle
            .load(|| call().map(|()| context::current().unwrap_or(0)))
    })
}
