//! Contexts, and what is loaded into them.

use std::ffi::c_char;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::Call;
use super::arguments::{In, Out};
use super::state::{after, if_started, started_process};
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
    after(call, |it| it.lifecycle.green_context_ended())
}

pub(super) fn destroy(call: impl Call, handle: CUcontext) -> Outcome {
    if_started(call, |it| {
        it.lifecycle.destroy(handle, || call().map(|()| true))
    })
}

/// Only the current context can be detached, and it stops being current if that was its end.
pub(super) fn detach(call: impl Call, handle: CUcontext) -> Outcome {
    if_started(call, |it| {
        it.lifecycle.destroy(handle, || {
            call().map(|()| context::current() != Some(handle))
        })
    })
}

pub(super) fn let_go(call: impl Call, device: CUdevice, is_reset: bool) -> Outcome {
    if_started(call, |it| {
        if is_reset {
            it.trace.reset(device);
        }
        it.lifecycle.let_go_of_primary(device, is_reset, call)
    })
}

pub(super) fn load(call: impl Call, module: Out<usize>) -> Outcome {
    let load = || call().map(|()| module.read() as usize);
    if_started(call, |it| it.lifecycle.load_code(!module.is_null(), load))
}

/// A call that loads what it names, if lazy loading has not done so yet.
pub(super) fn use_code(call: impl Call, code: usize, name: Option<In<c_char>>) -> Outcome {
    let name = FxBuildHasher.hash_one(name.as_ref().and_then(In::text));
    if_started(call, |it| it.lifecycle.use_code(code, name, call))
}

pub(super) fn unload(call: impl Call, module: usize) -> Outcome {
    after(call, |it| it.lifecycle.unloaded(module))
}

/// A context's stacks and heap are on record under its own handle.
pub(super) fn set_limit(call: impl Call, limit: u32, value: usize) -> Outcome {
    let set = || call().map(|()| context::current().unwrap_or(0));
    if_started(call, |it| {
        it.lifecycle.load(context::would_grow(limit, value), set)
    })
}
