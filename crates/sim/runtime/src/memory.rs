//! Allocations, copies and fills whose arguments differ from the driver's.

use vramcap_sim_api::{Address, Array3dDesc, Copy2d, Copy2dSide, Handle, In, Ordinal, Out};

use crate::driver::Driver;
use crate::errors::{Code, Result};
use crate::layouts::{Texel, Untyped};

/// `cudaMemcpyDefault`, the last of the directions.
const ANY_DIRECTION: u32 = 4;
/// `CU_MEMORYTYPE_UNIFIED`
const ANY_MEMORY: u32 = 4;

/// The runtime grants an empty request, which the driver would reject.
fn unless_empty(address: Out<Address>, size: u64, alloc: impl FnOnce() -> Result) -> Result {
    match size {
        0 => Ok(address.set(0)?),
        _ => alloc(),
    }
}

pub fn alloc(d: Driver, address: Out<Address>, size: u64) -> Result {
    unless_empty(address, size, || d.cuMemAlloc_v2(address, size))
}

pub fn alloc_pitch(d: Driver, out: Out<Address>, pitch: Out<u64>, width: u64, rows: u64) -> Result {
    pitch.set(0)?;
    unless_empty(out, width.min(rows), || {
        d.cuMemAllocPitch_v2(out, pitch, width, rows, 4)
    })
}

pub fn alloc_managed(d: Driver, address: Out<Address>, size: u64, flags: u32) -> Result {
    unless_empty(address, size, || d.cuMemAllocManaged(address, size, flags))
}

pub fn alloc_host(d: Driver, address: Out<Address>, size: u64) -> Result {
    alloc_host_with_flags(d, address, size, 0)
}

pub fn alloc_host_with_flags(d: Driver, address: Out<Address>, size: u64, flags: u32) -> Result {
    unless_empty(address, size, || d.cuMemHostAlloc(address, size, flags))
}

pub fn free_host(d: Driver, address: Address) -> Result {
    match address {
        0 => Ok(()),
        _ => d.cuMemFreeHost(address),
    }
}

pub fn alloc_array(
    d: Driver,
    array: Out<Handle>,
    texel: In<Texel>,
    width: u64,
    height: u64,
    flags: u32,
) -> Result {
    let Texel { bits, kind } = texel.get()?;
    let (signed, unsigned, float) = (0, 1, 2);
    // `CUarray_format` counts the three widths of an integer up from its 8-bit one.
    let format = match bits[0] {
        8 | 16 | 32 if kind == signed => 0x08 + bits[0] as u32 / 16,
        8 | 16 | 32 if kind == unsigned => 0x01 + bits[0] as u32 / 16,
        16 | 32 if kind == float => bits[0] as u32,
        _ => return Err(Code::INVALID_CHANNELS),
    };
    let shape = Array3dDesc {
        width,
        height,
        depth: 0,
        format,
        channels: bits.iter().filter(|&&bits| bits > 0).count() as u32,
        flags,
    };
    In::lend(&shape, |shape| d.cuArray3DCreate_v2(array, shape))
}

pub fn free_array(d: Driver, array: Handle) -> Result {
    match array {
        0 => Ok(()),
        _ => d.cuArrayDestroy(array),
    }
}

/// Fills in `cudaPointerAttributes`, whose first four fields are the same in every version.
pub fn describe(d: Driver, out: Out<Untyped>, address: Address) -> Result {
    const MEMORY_TYPE: u32 = 2;
    const IS_MANAGED: u32 = 8;
    const DEVICE_ORDINAL: u32 = 9;
    const DEVICE_POINTER: u32 = 3;
    const HOST_POINTER: u32 = 4;
    const MANAGED_MEMORY: u32 = 3;
    let read = |attribute: u32, value: Out<u8>| {
        In::lend(&attribute, |attribute| {
            In::lend(&value, |value| {
                d.cuPointerGetAttributes(1, attribute, value, address)
            })
        })
    };
    read(MEMORY_TYPE, out)?;
    read(DEVICE_ORDINAL, out.field(4))?;
    read(DEVICE_POINTER, out.field(8))?;
    read(HOST_POINTER, out.field(16))?;
    if Out::receive(|managed: Out<u32>| read(IS_MANAGED, managed.cast()))? != 0 {
        out.cast().set(MANAGED_MEMORY)?;
    }
    Ok(())
}

/// Addresses are unified, so the driver needs no direction.
fn check_direction(kind: u32) -> Result {
    match kind {
        0..=ANY_DIRECTION => Ok(()),
        _ => Err(Code::INVALID_DIRECTION),
    }
}

pub fn copy(d: Driver, to: Address, from: Address, size: u64, kind: u32) -> Result {
    check_direction(kind)?;
    d.cuMemcpy(to, from, size)
}

pub fn copy_queued(
    d: Driver,
    to: Address,
    from: Address,
    size: u64,
    kind: u32,
    on: Handle,
) -> Result {
    check_direction(kind)?;
    d.cuMemcpyAsync(to, from, size, on)
}

pub fn copy_to_peer(
    d: Driver,
    to: Address,
    _: Ordinal,
    from: Address,
    _: Ordinal,
    size: u64,
) -> Result {
    d.cuMemcpyDtoD_v2(to, from, size)
}

pub fn copy_to_peer_queued(
    d: Driver,
    to: Address,
    _: Ordinal,
    from: Address,
    _: Ordinal,
    size: u64,
    stream: Handle,
) -> Result {
    d.cuMemcpyDtoDAsync_v2(to, from, size, stream)
}

fn rows(sides: [(Address, u64); 2], width: u64, height: u64) -> Copy2d {
    let [to, from] = sides.map(|(device, pitch)| Copy2dSide {
        kind: ANY_MEMORY,
        device,
        pitch,
        ..Copy2dSide::default()
    });
    Copy2d {
        from,
        to,
        width,
        height,
    }
}

#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub fn copy_rows(
    d: Driver,
    to: Address,
    to_pitch: u64,
    from: Address,
    from_pitch: u64,
    width: u64,
    height: u64,
    kind: u32,
) -> Result {
    check_direction(kind)?;
    let shape = rows([(to, to_pitch), (from, from_pitch)], width, height);
    In::lend(&shape, |shape| d.cuMemcpy2D_v2(shape))
}

#[expect(clippy::too_many_arguments, reason = "NVIDIA's signature")]
pub fn copy_rows_queued(
    d: Driver,
    to: Address,
    to_pitch: u64,
    from: Address,
    from_pitch: u64,
    width: u64,
    height: u64,
    kind: u32,
    stream: Handle,
) -> Result {
    check_direction(kind)?;
    let shape = rows([(to, to_pitch), (from, from_pitch)], width, height);
    In::lend(&shape, |shape| d.cuMemcpy2DAsync_v2(shape, stream))
}

pub fn fill(d: Driver, to: Address, value: i32, size: u64) -> Result {
    d.cuMemsetD8_v2(to, value as u8, size)
}

pub fn fill_queued(d: Driver, to: Address, value: i32, size: u64, stream: Handle) -> Result {
    d.cuMemsetD8Async(to, value as u8, size, stream)
}
