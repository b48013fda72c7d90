//! Virtual memory handles and their mappings.

use super::Call;
use super::arguments::{In, Out};
use super::pointer::cannot_be_shared;
use super::state::{
    after, existing_process, if_started, if_started_to_free, started_process, watch, watched,
};
use crate::driver::Outcome;
use crate::driver::abi::*;
use crate::driver::memory::MemoryHandle;

/// A spilled plain block is made of handles, but must answer as the block that it stands for: NCCL
/// tells the two apart by whether it can retain one.
fn refuse_if_plain(address: CUdeviceptr) -> Outcome {
    match existing_process().and_then(|it| it.spill.range(address)?.context) {
        Some(_) => Err(CUDA_ERROR_INVALID_VALUE),
        None => Ok(()),
    }
}

pub(super) fn reserve_addresses(call: impl Call, size: usize) -> Outcome {
    after(call, |it| {
        it.memory.segments.addresses_reserved(size as u64)
    })
}

pub(super) fn create(
    call: impl Call,
    handle: Out<MemoryHandle>,
    size: usize,
    properties: In<CUmemAllocationProp>,
) -> Outcome {
    let Some(properties) = properties.get().filter(|_| !handle.is_null()) else {
        return call();
    };
    let process = started_process()?;
    process
        .requests
        .create_handle(size as u64, &properties, || call().map(|()| handle.read()))
        .map(|granted| handle.deliver(granted))
        // A handle that is granted is put down to the line that maps it.
        .inspect_err(|code| process.trace.asked(Err(*code), size as u64, || 0))
}

pub(super) fn release(call: impl Call, handle: MemoryHandle) -> Outcome {
    if_started_to_free(call, |it| {
        it.memory.segments.released();
        it.memory.vmm.release(handle, call)
    })
}

pub(super) fn retain(call: impl Call, handle: Out<MemoryHandle>, address: usize) -> Outcome {
    refuse_if_plain(address as u64)?;
    let Some(process) = existing_process().filter(|_| !handle.is_null()) else {
        return call();
    };
    process
        .memory
        .vmm
        .retain(address as u64, || call().map(|()| handle.read()))
        .map(|granted| handle.deliver(granted))
}

pub(super) fn map(
    call: impl Call,
    address: CUdeviceptr,
    size: usize,
    offset: usize,
    handle: MemoryHandle,
) -> Outcome {
    let mapped = if_started(call, |it| {
        it.requests.mapping_began();
        it.memory
            .vmm
            .map(address, size as u64, offset as u64, handle, call)
            .inspect(|()| it.trace.asked(Ok(()), size as u64, || address))
    });
    watched(None, mapped)
}

pub(super) fn unmap(call: impl Call, address: CUdeviceptr, size: usize) -> Outcome {
    refuse_if_plain(address)?;
    if_started_to_free(call, |it| {
        it.trace.freeing(address, size as u64);
        it.memory.vmm.unmap(address, size as u64, call)
    })
}

pub(super) fn set_access(
    call: impl Call,
    address: CUdeviceptr,
    size: usize,
    access: In<CUmemAccessDesc>,
    count: usize,
) -> Outcome {
    refuse_if_plain(address)?;
    let outcome = call().or_else(|code| {
        // A count beyond any number of devices is what the driver objected to.
        let process = existing_process().filter(|_| count <= 1024).ok_or(code)?;
        process
            .memory
            .vmm
            .set_access_piecewise(address, size as u64, &access.to_vec(count))
            .unwrap_or(Err(code))
    });
    // Virtual memory needs no current context, so the device is the first that was to get access.
    let first = (count > 0).then(|| access.get()).flatten();
    watched(first.and_then(|it| it.location.device()), outcome)
}

pub(super) fn map_tiles(call: impl Call, operations: Out<CUarrayMapInfo>, count: u32) -> Outcome {
    if_started(call, |it| {
        it.memory
            .vmm
            .map_tiles(&operations.to_vec(count as usize), || watch(call))
    })
}

pub(super) fn properties(
    call: impl Call,
    properties: Out<CUmemAllocationProp>,
    handle: MemoryHandle,
) -> Outcome {
    call()?;
    if let Some(asked_for) =
        existing_process().and_then(|it| it.memory.vmm.spilled_properties(handle))
    {
        properties.set(asked_for);
    }
    Ok(())
}

pub(super) fn export(call: impl Call, handle: MemoryHandle) -> Outcome {
    match existing_process().and_then(|it| it.memory.vmm.spilled_properties(handle)) {
        Some(properties) if properties.requestedHandleTypes == 0 => Err(cannot_be_shared()),
        _ => watch(call),
    }
}
