//! The functions that we call ourselves, by their exact exported names.
//!
//! Where a signature has only references and plain numbers, the call is safe: the driver checks
//! its handles. The others are marked `unsafe`.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_void};

use once_cell::race::OnceBox;

use super::abi::*;
use super::{CUDA, Library, NVML, Outcome, outcome};

struct Functions {
    library: &'static Library,
    names: &'static [&'static str],
    addresses: OnceBox<Vec<Option<usize>>>,
}

impl Functions {
    /// All are looked up at once, so that no later call needs the loader's lock. A missing library
    /// is not remembered: the program may yet open it by a path that the loader would not search.
    fn address(&self, index: usize) -> Outcome<usize> {
        let look_up = || {
            let library = self.library.load().ok_or(self.library.lacks_function)?;
            let find =
                |name: &&str| library.symbol(CStr::from_bytes_with_nul(name.as_bytes()).ok()?);
            Outcome::Ok(Box::new(self.names.iter().map(find).collect()))
        };
        self.addresses.get_or_try_init(look_up)?[index].ok_or(self.library.lacks_function)
    }
}

macro_rules! calls {
    ($module:ident in $library:ident: $($name:ident ($($argument:ident: $type:ty),*) $($unsafe:ident)?;)*) => {
        pub mod $module {
            use super::*;

            #[allow(non_camel_case_types, clippy::enum_variant_names)]
            enum Index { $($name,)* }

            static FUNCTIONS: Functions = Functions {
                library: &$library,
                names: &[$(concat!(stringify!($name), "\0")),*],
                addresses: OnceBox::new(),
            };

            $(pub $($unsafe)? fn $name($($argument: $type),*) -> Outcome {
                let address = FUNCTIONS.address(Index::$name as usize)?;
                // SAFETY: the library exports this signature under this name.
                outcome(unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn($($type),*) -> CUresult>(address)($($argument),*)
                })
            })*
        }
    };
}

calls! { cuda in CUDA:
    cuGetProcAddress (name: *const c_char, function: &mut usize, version: i32, flags: u64) unsafe;
    cuGetProcAddress_v2 (name: *const c_char, function: &mut usize, version: i32, flags: u64, status: &mut u32) unsafe;

    cuDeviceGetCount (count: &mut i32);
    cuDeviceGetUuid (uuid: &mut CUuuid, device: CUdevice);
    cuDeviceGetUuid_v2 (uuid: &mut CUuuid, device: CUdevice);
    cuDeviceGetName (name: *mut c_char, length: i32, device: CUdevice) unsafe;
    cuDeviceGetAttribute (value: &mut i32, attribute: u32, device: CUdevice);
    cuDeviceTotalMem_v2 (bytes: &mut usize, device: CUdevice);
    cuDeviceCanAccessPeer (can: &mut i32, device: CUdevice, peer: CUdevice);

    cuCtxGetCurrent (context: &mut CUcontext);
    cuCtxGetDevice (device: &mut CUdevice);
    cuCtxPushCurrent_v2 (context: CUcontext);
    cuCtxPopCurrent_v2 (context: &mut CUcontext);
    cuCtxSynchronize ();
    cuCtxGetLimit (value: &mut usize, limit: u32);
    cuCtxCreate_v2 (context: &mut CUcontext, flags: u32, device: CUdevice);
    cuCtxDestroy_v2 (context: CUcontext);
    cuDevicePrimaryCtxGetState (device: CUdevice, flags: &mut u32, active: &mut i32);
    cuDevicePrimaryCtxRetain (context: &mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2 (device: CUdevice);

    cuStreamGetCtx (stream: CUstream, context: &mut CUcontext);
    cuStreamQuery (stream: CUstream);
    cuStreamIsCapturing (stream: CUstream, status: &mut u32);
    cuThreadExchangeStreamCaptureMode (mode: &mut u32);
    cuEventCreate (event: &mut CUevent, flags: u32);
    cuEventRecord (event: CUevent, stream: CUstream);
    cuEventQuery (event: CUevent);
    cuEventDestroy_v2 (event: CUevent);

    cuMemGetInfo_v2 (free: &mut usize, total: &mut usize);
    cuMemAlloc_v2 (pointer: &mut CUdeviceptr, size: usize);
    cuMemFree_v2 (pointer: CUdeviceptr);
    cuMemHostAlloc (pointer: &mut usize, size: usize, flags: u32);
    cuMemFreeHost (pointer: usize);
    cuPointerGetAttribute (value: *mut c_void, attribute: u32, pointer: CUdeviceptr) unsafe;

    cuMemGetAllocationGranularity (granularity: &mut usize, properties: &CUmemAllocationProp, option: u32);
    cuMemCreate (handle: &mut CUmemGenericAllocationHandle, size: usize, properties: &CUmemAllocationProp, flags: u64);
    cuMemRelease (handle: CUmemGenericAllocationHandle);
    cuMemAddressReserve (address: &mut CUdeviceptr, size: usize, alignment: usize, wanted: CUdeviceptr, flags: u64);
    cuMemAddressFree (address: CUdeviceptr, size: usize);
    cuMemMap (address: CUdeviceptr, size: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64);
    cuMemUnmap (address: CUdeviceptr, size: usize);
    cuMemSetAccess (address: CUdeviceptr, size: usize, access: *const CUmemAccessDesc, count: usize) unsafe;

    cuDeviceGetMemPool (pool: &mut CUmemoryPool, device: CUdevice);
    cuDeviceGetDefaultMemPool (pool: &mut CUmemoryPool, device: CUdevice);
    cuMemGetDefaultMemPool (pool: &mut CUmemoryPool, location: &mut CUmemLocation, kind: u32);
    cuMemPoolCreate (pool: &mut CUmemoryPool, properties: &CUmemPoolProps);
    cuMemPoolDestroy (pool: CUmemoryPool);
    cuMemPoolSetAccess (pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize) unsafe;
    cuMemPoolGetAttribute (pool: CUmemoryPool, attribute: u32, value: *mut c_void) unsafe;
    cuMemPoolTrimTo (pool: CUmemoryPool, keep: usize);
    cuMemAllocFromPoolAsync (pointer: &mut CUdeviceptr, size: usize, pool: CUmemoryPool, stream: CUstream);
    cuMemFreeAsync (pointer: CUdeviceptr, stream: CUstream);

    cuArray3DCreate_v2 (array: &mut CUarray, shape: &CUDA_ARRAY3D_DESCRIPTOR);
    cuArrayGetMemoryRequirements (needs: &mut CUDA_ARRAY_MEMORY_REQUIREMENTS, array: CUarray, device: CUdevice);
    cuArrayDestroy (array: CUarray);
    cuMipmappedArrayCreate (array: &mut CUmipmappedArray, shape: &CUDA_ARRAY3D_DESCRIPTOR, levels: u32);
    cuMipmappedArrayGetMemoryRequirements (needs: &mut CUDA_ARRAY_MEMORY_REQUIREMENTS, array: CUmipmappedArray, device: CUdevice);
    cuMipmappedArrayDestroy (array: CUmipmappedArray);

    cuGraphGetNodes (graph: CUgraph, nodes: *mut CUgraphNode, count: &mut usize) unsafe;
    cuGraphNodeGetType (node: CUgraphNode, kind: &mut u32);
    cuGraphChildGraphNodeGetGraph (node: CUgraphNode, graph: &mut CUgraph);
    cuGraphMemAllocNodeGetParams (node: CUgraphNode, parameters: &mut CUDA_MEM_ALLOC_NODE_PARAMS);
    cuGraphMemFreeNodeGetParams (node: CUgraphNode, address: &mut CUdeviceptr);
    cuDeviceGetGraphMemAttribute (device: CUdevice, attribute: u32, value: *mut c_void) unsafe;
    cuDeviceGraphMemTrim (device: CUdevice);
}

calls! { nvml in NVML:
    nvmlInit_v2 ();
    nvmlDeviceGetCount_v2 (count: &mut u32);
    nvmlDeviceGetHandleByIndex_v2 (index: u32, device: &mut nvmlDevice_t);
    nvmlDeviceGetHandleByUUID (uuid: *const c_char, device: &mut nvmlDevice_t) unsafe;
    nvmlDeviceGetDeviceHandleFromMigDeviceHandle (instance: nvmlDevice_t, device: &mut nvmlDevice_t);
    nvmlDeviceGetIndex (device: nvmlDevice_t, index: &mut u32);
    nvmlDeviceGetUUID (device: nvmlDevice_t, uuid: *mut c_char, length: u32) unsafe;
    nvmlDeviceGetName (device: nvmlDevice_t, name: *mut c_char, length: u32) unsafe;
    nvmlDeviceGetMemoryInfo (device: nvmlDevice_t, memory: &mut nvmlMemory_t);
    nvmlDeviceGetMemoryInfo_v2 (device: nvmlDevice_t, memory: &mut nvmlMemory_v2_t);
    nvmlDeviceGetComputeRunningProcesses_v2 (device: nvmlDevice_t, count: &mut u32, processes: *mut nvmlProcessInfo_v2_t) unsafe;
}
