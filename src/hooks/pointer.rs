//! Questions about a pointer. A spilled block answers as one block of device memory: taken for
//! host memory, it would be touched from the CPU, as Open MPI does.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::error;

use super::Call;
use super::arguments::{Out, Untyped};
use super::state::{existing_process, watch};
use crate::driver::abi::*;
use crate::driver::{Outcome, memory};
use crate::policy::SpilledRange;

fn spilled(pointer: CUdeviceptr) -> Option<SpilledRange> {
    existing_process()?.spill.range(pointer)
}

fn correct(value: Untyped, attribute: u32, range: &SpilledRange) {
    // SAFETY: each attribute is written with the type that the API gives it.
    unsafe {
        match (attribute, range.context) {
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, _) => value.cast().set(CU_MEMORYTYPE_DEVICE),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, _) => value.cast().set(range.device),
            (CU_POINTER_ATTRIBUTE_HOST_POINTER, _) => value.cast().set(0usize),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, _) => memory::buffer_id(range.start)
                .into_iter()
                .for_each(|id| value.cast().set(id)),
            (CU_POINTER_ATTRIBUTE_CONTEXT, Some(context)) => value.cast().set(context),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, Some(_)) => value.cast().set(range.start),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, Some(_)) => value.cast().set(range.size),
            _ => {}
        }
    }
}

pub(super) fn attribute(
    call: impl Call,
    value: Out<c_void>,
    attribute: u32,
    pointer: CUdeviceptr,
) -> Outcome {
    match spilled(pointer) {
        Some(_) if attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER => Err(CUDA_ERROR_INVALID_VALUE),
        Some(range) => call().map(|()| correct(value.into(), attribute, &range)),
        None => call(),
    }
}

pub(super) fn attributes(
    call: impl Call,
    count: u32,
    attributes: Out<u32>,
    values: Out<Untyped>,
    pointer: CUdeviceptr,
) -> Outcome {
    call()?;
    if let Some(range) = spilled(pointer) {
        for (attribute, value) in attributes
            .to_vec(count as usize)
            .into_iter()
            .zip(values.to_vec(count as usize))
        {
            correct(value, attribute, &range);
        }
    }
    Ok(())
}

pub(super) fn address_range(
    call: impl Call,
    start: Out<CUdeviceptr>,
    size: Out<usize>,
    pointer: CUdeviceptr,
) -> Outcome {
    let Some(range) = spilled(pointer) else {
        return call();
    };
    start.write(range.start);
    size.write(range.size);
    Ok(())
}

/// IPC and the like, which need one block of the driver's own.
pub(super) fn share(call: impl Call, pointer: CUdeviceptr) -> Outcome {
    spilled(pointer).map_or_else(|| watch(call), |_| Err(cannot_be_shared()))
}

pub(super) fn cannot_be_shared() -> CUresult {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !SAID.swap(true, Relaxed) {
        error!(
            "a block that was spilled to the host cannot be shared or exported; set spill_min above its size to keep it on the card"
        );
    }
    CUDA_ERROR_NOT_SUPPORTED
}
