//! The structs of the runtime's and cuBLASLt's headers that are read or written here.

use vramcap_sim_api::{Address, Handle};

/// A struct whose size depends on the runtime's version, reached by offsets.
pub type Untyped = u8;

macro_rules! layouts {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty),* })*) => {$(
        #[doc = concat!("`", $c_name, "`")]
        #[repr(C)]
        #[derive(Clone, Copy, Default)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

layouts! {
    Dim3 = "dim3" { x: u32, y: u32, z: u32 }
    Texel = "cudaChannelFormatDesc" { bits: [i32; 4], kind: u32 }
    Launch = "cudaLaunchConfig_t" {
        grid: Dim3, block: Dim3, shared: u64, stream: Handle, attributes: Address, count: u32
    }
    KernelAttributes = "cudaFuncAttributes" {
        static_memory: [u64; 3], max_threads: i32, registers: i32, ptx_version: i32,
        binary_version: i32, cache_mode: i32, max_dynamic_shared: i32, rest: [u32; 24]
    }
    UpdateOutcome = "cudaGraphExecUpdateResultInfo" { result: u32, nodes: [Handle; 2] }
    Heuristic = "cublasLtMatmulHeuristicResult_t" {
        algorithm: [u64; 8], workspace: u64, state: u32, waves: f32, rest: [u32; 4]
    }
}
