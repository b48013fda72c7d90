//! The structs of `cuda.h` that the simulated driver reads or writes.

use crate::{Address, Handle};

macro_rules! layouts {
    ($($name:ident = $c_name:literal, $size:literal { $($field:ident: $type:ty),* })*) => {$(
        #[doc = concat!("`", $c_name, "`")]
        #[repr(C)]
        #[derive(Clone, Copy, Default)]
        pub struct $name { $(pub $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

layouts! {
    Location = "CUmemLocation", 8 { kind: u32, id: i32 }
    AccessDesc = "CUmemAccessDesc", 12 { location: Location, flags: u32 }
    AllocationProps = "CUmemAllocationProp", 32 {
        kind: u32, handle_types: u32, location: Location, win32: u64, flags: u64
    }
    PoolProps = "CUmemPoolProps", 88 {
        kind: u32, handle_types: u32, location: Location, win32: u64, max_size: u64, rest: [u64; 7]
    }
    AllocNodeParams = "CUDA_MEM_ALLOC_NODE_PARAMS", 120 {
        props: PoolProps, access: Address, access_count: u64, size: u64, address: Address
    }
    ChildNodeParams = "CUDA_CHILD_GRAPH_NODE_PARAMS", 16 { graph: Handle, moved: u32 }
    NodeParams = "CUgraphNodeParams", 256 { kind: u32, padding: [u32; 3], body: [u64; 30] }
    InstantiateParams = "CUDA_GRAPH_INSTANTIATE_PARAMS", 32 {
        flags: u64, upload_stream: Handle, failed_node: Handle, result: u32
    }
    ArrayDesc = "CUDA_ARRAY_DESCRIPTOR", 24 { width: u64, height: u64, format: u32, channels: u32 }
    Array3dDesc = "CUDA_ARRAY3D_DESCRIPTOR", 40 {
        width: u64, height: u64, depth: u64, format: u32, channels: u32, flags: u32
    }
    ArrayRequirements = "CUDA_ARRAY_MEMORY_REQUIREMENTS", 32 {
        size: u64, alignment: u64, reserved: [u32; 4]
    }
    ArrayMapInfo = "CUarrayMapInfo", 96 {
        resource_kind: u32, array: Handle, part_kind: u32, part: [u64; 4], operation: u32,
        handle_kind: u32, handle: Handle, offset: u64, devices: u32, rest: [u32; 3]
    }
    SharedPointer = "CUipcMemHandle", 64 { words: [u64; 8] }
    LaunchConfig = "CUlaunchConfig", 56 {
        shape: [u32; 7], stream: Handle, attributes: Address, attribute_count: u32
    }
    Copy2dSide = "CUDA_MEMCPY2D, one side", 56 {
        x: u64, y: u64, kind: u32, host: Address, device: Address, array: Handle, pitch: u64
    }
    Copy2d = "CUDA_MEMCPY2D", 128 { from: Copy2dSide, to: Copy2dSide, width: u64, height: u64 }
}
