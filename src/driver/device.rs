//! What CUDA says of a device.

use super::abi::*;
use super::calls::cuda::*;
use super::{Outcome, output, text};

pub fn all() -> std::ops::Range<CUdevice> {
    0..output(cuDeviceGetCount).unwrap_or(0)
}

/// The digits that follow `GPU-` or `MIG-`.
pub fn uuid_digits(device: CUdevice) -> Outcome<String> {
    let uuid = output(|uuid| cuDeviceGetUuid_v2(uuid, device))
        .or_else(|_| output(|uuid| cuDeviceGetUuid(uuid, device)))?;
    let hex = format!("{:032x}", u128::from_be_bytes(uuid.bytes));
    Ok([
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ]
    .join("-"))
}

pub fn name(device: CUdevice) -> Outcome<String> {
    // SAFETY: the length is the buffer's.
    text(|name| unsafe { cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device) })
}

pub fn total(device: CUdevice) -> Outcome<u64> {
    output(|bytes| cuDeviceTotalMem_v2(bytes, device)).map(|bytes| bytes as u64)
}

pub fn attribute(device: CUdevice, attribute: u32) -> Outcome<i32> {
    output(|value| cuDeviceGetAttribute(value, attribute, device))
}

/// The other devices that can reach this one's memory.
pub fn peers(device: CUdevice) -> impl Iterator<Item = CUdevice> {
    all().filter(move |peer| {
        *peer != device && output(|can| cuDeviceCanAccessPeer(can, *peer, device)) == Ok(1)
    })
}
