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

/// Whether its memory is the machine's.
pub fn is_integrated(device: CUdevice) -> bool {
    attribute(device, CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(1)
}

/// The other devices that can reach this one's memory.
pub fn peers(device: CUdevice) -> impl Iterator<Item = CUdevice> {
    all().filter(move |peer| {
        *peer != device && output(|can| cuDeviceCanAccessPeer(can, *peer, device)) == Ok(1)
    })
}

pub const VMM_ATTRIBUTES: [u32; 3] = [
    CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
];
const POOL_ATTRIBUTES: [u32; 3] = [
    CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED,
    CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED,
];

pub fn host_vmm(device: CUdevice) -> Vec<CUmemLocation> {
    host_locations(device, VMM_ATTRIBUTES)
}

pub fn host_pools(device: CUdevice) -> Vec<CUmemLocation> {
    host_locations(device, POOL_ATTRIBUTES)
}

/// The host locations worth trying, given the attributes that tell of the feature at all, on a
/// NUMA node, and on the host at large.
fn host_locations(device: CUdevice, [feature, on_node, on_host]: [u32; 3]) -> Vec<CUmemLocation> {
    let attribute = |attribute| self::attribute(device, attribute);
    if attribute(feature) == Ok(0) {
        return Vec::new();
    }
    // Drivers had NUMA locations before they had an attribute that says so.
    let node = (attribute(on_node) != Ok(0)).then(|| CUmemLocation {
        r#type: CU_MEM_LOCATION_TYPE_HOST_NUMA,
        id: attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)
            .unwrap_or(0)
            .max(0),
    });
    let host = (attribute(on_host) == Ok(1)).then_some(CUmemLocation {
        r#type: CU_MEM_LOCATION_TYPE_HOST,
        id: 0,
    });
    node.into_iter().chain(host).collect()
}
