//! Every hook: its name, the CUDA version that introduced it, its C signature and its handler.
//!
//! A row yields the export, the entry that lookups consult, and the forwarder, which the handler
//! gets as its first argument. Kernel launches and copies have no row.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_void};

use vramcap_core::units::Kind;

use super::arguments::{Argument, Untyped};
use super::entry::{Hook, Table};
use super::{array, context, graph, info, lookup, memory, pointer, state, vmm};
use crate::driver::abi::*;
use crate::driver::{CUDA, NVML, outcome};
use crate::policy::Origin;

macro_rules! hooks {
    ($($library:ident { $(
        $name:ident since $since:literal ($($argument:ident: $type:ty),*)
            => $module:ident::$handler:ident($($passed:expr),*);
    )* })*) => {
        #[allow(non_camel_case_types)]
        enum Row { $($($name,)*)* Count }

        pub static HOOKS: Table = Table(&ROWS);

        static ROWS: [Hook; Row::Count as usize] = [$($(
            Hook::new(concat!(stringify!($name), "\0"), &$library, $since, $name as *const (), Table(&ROWS)),
        )*)*];

        $($(
            #[unsafe(no_mangle)]
            pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                type Original = unsafe extern "C" fn($($type),*) -> CUresult;
                // SAFETY: `original` has this name, so this signature, and gets the caller's arguments.
                let forward = move |original| unsafe { std::mem::transmute::<usize, Original>(original)($($argument),*) };
                ROWS[Row::$name as usize].enter(forward, move |original| {
                    $(
                        #[allow(unused_variables)]
                        // SAFETY: the caller keeps to NVIDIA's API.
                        let $argument = unsafe { $argument.safe() };
                    )*
                    $module::$handler(move || outcome(forward(original)), $($passed),*)
                })
            }
        )*)*
    };
}

/// In a `_ptsz` call, stream 0 is the thread's own.
fn per_thread(stream: CUstream) -> CUstream {
    if stream == 0 {
        CU_STREAM_PER_THREAD
    } else {
        stream
    }
}

hooks! {
    CUDA {
        // Starting, and finding the rest
        cuInit since 2000 (flags: u32) => state::init();
        cuGetProcAddress since 11030 (name: *const c_char, function: *mut usize, version: i32, flags: u64)
            => lookup::get_proc_address(HOOKS, name, function, version, flags);
        cuGetProcAddress_v2 since 12000 (name: *const c_char, function: *mut usize, version: i32, flags: u64, status: *mut u32)
            => lookup::get_proc_address(HOOKS, name, function, version, flags);

        // What is shown
        cuMemGetInfo since 2000 (free: *mut u32, total: *mut u32) => info::memory(free, total);
        cuMemGetInfo_v2 since 3020 (free: *mut usize, total: *mut usize)
            => info::memory(free, total);
        cuDeviceTotalMem since 2000 (bytes: *mut u32, device: CUdevice)
            => info::total(bytes, device);
        cuDeviceTotalMem_v2 since 3020 (bytes: *mut usize, device: CUdevice)
            => info::total(bytes, device);
        cuDeviceGetAttribute since 2000 (value: *mut i32, attribute: u32, device: CUdevice)
            => info::attribute(value, attribute);

        // Blocks
        cuMemAlloc since 2000 (pointer: *mut CUdeviceptr_v1, size: u32)
            => memory::allocate(pointer, size, Kind::Plain);
        cuMemAllocPitch since 2000 (pointer: *mut CUdeviceptr_v1, pitch: *mut u32, width: u32, height: u32, element_size: u32)
            => memory::allocate_pitched(pointer, pitch, width, height, element_size);
        cuMemFree since 2000 (pointer: CUdeviceptr_v1) => memory::free(pointer, None);
        cuMemAlloc_v2 since 3020 (pointer: *mut CUdeviceptr, size: usize)
            => memory::allocate(pointer, size, Kind::Plain);
        cuMemAllocPitch_v2 since 3020 (pointer: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element_size: u32)
            => memory::allocate_pitched(pointer, pitch, width, height, element_size);
        cuMemFree_v2 since 3020 (pointer: CUdeviceptr) => memory::free(pointer, None);
        cuMemAllocManaged since 6000 (pointer: *mut CUdeviceptr, size: usize, flags: u32)
            => memory::allocate(pointer, size, Kind::Managed);

        // Pools
        cuMemAllocAsync since 11020 (pointer: *mut CUdeviceptr, size: usize, stream: CUstream)
            => memory::allocate_async(pointer, size, None, stream);
        cuMemAllocAsync_ptsz since 11020 (pointer: *mut CUdeviceptr, size: usize, stream: CUstream)
            => memory::allocate_async(pointer, size, None, per_thread(stream));
        cuMemAllocFromPoolAsync since 11020 (pointer: *mut CUdeviceptr, size: usize, pool: CUmemoryPool, stream: CUstream)
            => memory::allocate_async(pointer, size, Some(pool), stream);
        cuMemAllocFromPoolAsync_ptsz since 11020 (pointer: *mut CUdeviceptr, size: usize, pool: CUmemoryPool, stream: CUstream)
            => memory::allocate_async(pointer, size, Some(pool), per_thread(stream));
        cuMemFreeAsync since 11020 (pointer: CUdeviceptr, stream: CUstream)
            => memory::free(pointer, Some(stream));
        cuMemFreeAsync_ptsz since 11020 (pointer: CUdeviceptr, stream: CUstream)
            => memory::free(pointer, Some(per_thread(stream)));
        cuMemPoolCreate since 11020 (pool: *mut CUmemoryPool, properties: *const CUmemPoolProps)
            => memory::create_pool(pool, properties);
        cuMemPoolDestroy since 11020 (pool: CUmemoryPool) => memory::destroy_pool(pool);
        cuMemPoolTrimTo since 11020 (pool: CUmemoryPool, keep: usize) => memory::trim(pool);
        cuStreamSynchronize since 2000 (stream: CUstream) => memory::synchronise();
        cuStreamSynchronize_ptsz since 7000 (stream: CUstream) => memory::synchronise();
        cuEventSynchronize since 2000 (event: CUevent) => memory::synchronise();
        cuCtxSynchronize since 2000 () => memory::synchronise();
        cuCtxSynchronize_v2 since 13000 (handle: CUcontext) => memory::synchronise();

        // Virtual memory
        cuMemAddressReserve since 10020 (address: *mut CUdeviceptr, size: usize, alignment: usize, wanted: CUdeviceptr, flags: u64)
            => vmm::reserve_addresses(size);
        cuMemCreate since 10020 (handle: *mut CUmemGenericAllocationHandle, size: usize, properties: *const CUmemAllocationProp, flags: u64)
            => vmm::create(handle, size, properties);
        cuMemRelease since 10020 (handle: CUmemGenericAllocationHandle) => vmm::release(handle);
        cuMemRetainAllocationHandle since 11000 (handle: *mut CUmemGenericAllocationHandle, address: usize)
            => vmm::retain(handle, address);
        cuMemMap since 10020 (address: CUdeviceptr, size: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64)
            => vmm::map(address, size, offset, handle);
        cuMemUnmap since 10020 (address: CUdeviceptr, size: usize) => vmm::unmap(address, size);
        cuMemMapArrayAsync since 11010 (operations: *mut CUarrayMapInfo, count: u32, stream: CUstream)
            => vmm::map_tiles(operations, count);
        cuMemMapArrayAsync_ptsz since 11010 (operations: *mut CUarrayMapInfo, count: u32, stream: CUstream)
            => vmm::map_tiles(operations, count);

        // Arrays
        cuArrayCreate since 2000 (handle: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR_v1)
            => array::create(handle, shape, None);
        cuArrayCreate_v2 since 3020 (handle: *mut CUarray, shape: *const CUDA_ARRAY_DESCRIPTOR)
            => array::create(handle, shape, None);
        cuArray3DCreate since 2000 (handle: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR_v1)
            => array::create(handle, shape, None);
        cuArray3DCreate_v2 since 3020 (handle: *mut CUarray, shape: *const CUDA_ARRAY3D_DESCRIPTOR)
            => array::create(handle, shape, None);
        cuMipmappedArrayCreate since 5000 (handle: *mut CUmipmappedArray, shape: *const CUDA_ARRAY3D_DESCRIPTOR, levels: u32)
            => array::create(handle, shape, Some(levels));
        cuArrayDestroy since 2000 (handle: CUarray) => array::destroy(handle);
        cuMipmappedArrayDestroy since 5000 (handle: CUmipmappedArray) => array::destroy(handle);

        // Graphs
        cuGraphInstantiate since 10000 (executable: *mut CUgraphExec, source: CUgraph, failed: *mut CUgraphNode, log: *mut c_char, log_size: usize)
            => graph::instantiate(executable, source, None);
        cuGraphInstantiate_v2 since 11000 (executable: *mut CUgraphExec, source: CUgraph, failed: *mut CUgraphNode, log: *mut c_char, log_size: usize)
            => graph::instantiate(executable, source, None);
        cuGraphInstantiateWithFlags since 11040 (executable: *mut CUgraphExec, source: CUgraph, flags: u64)
            => graph::instantiate(executable, source, None);
        cuGraphInstantiateWithParams since 12000 (executable: *mut CUgraphExec, source: CUgraph, parameters: *mut CUDA_GRAPH_INSTANTIATE_PARAMS)
            => graph::instantiate_with(executable, source, parameters);
        cuGraphInstantiateWithParams_ptsz since 12000 (executable: *mut CUgraphExec, source: CUgraph, parameters: *mut CUDA_GRAPH_INSTANTIATE_PARAMS)
            => graph::instantiate_with(executable, source, parameters);
        cuGraphUpload since 11010 (executable: CUgraphExec, stream: CUstream)
            => graph::launch(executable, stream, true);
        cuGraphUpload_ptsz since 11010 (executable: CUgraphExec, stream: CUstream)
            => graph::launch(executable, per_thread(stream), true);
        cuGraphLaunch since 10000 (executable: CUgraphExec, stream: CUstream)
            => graph::launch(executable, stream, false);
        cuGraphLaunch_ptsz since 10000 (executable: CUgraphExec, stream: CUstream)
            => graph::launch(executable, per_thread(stream), false);
        cuGraphExecUpdate since 10020 (executable: CUgraphExec, source: CUgraph, failed: *mut CUgraphNode, result: *mut u32)
            => graph::update(executable, source);
        cuGraphExecUpdate_v2 since 12000 (executable: CUgraphExec, source: CUgraph, result: *mut c_void)
            => graph::update(executable, source);
        cuGraphExecDestroy since 10000 (executable: CUgraphExec) => graph::destroy(executable);
        cuDeviceGraphMemTrim since 11040 (device: CUdevice) => graph::trim(device);
        cuStreamBeginCapture since 10000 (stream: CUstream) => graph::capture(stream);
        cuStreamBeginCapture_ptsz since 10000 (stream: CUstream) => graph::capture(per_thread(stream));
        cuStreamBeginCapture_v2 since 10010 (stream: CUstream, mode: u32) => graph::capture(stream);
        cuStreamBeginCapture_v2_ptsz since 10010 (stream: CUstream, mode: u32)
            => graph::capture(per_thread(stream));
        cuStreamBeginCaptureToGraph since 12030 (stream: CUstream, target: CUgraph, after: *const CUgraphNode, edges: *const c_void, count: usize, mode: u32)
            => graph::capture(stream);
        cuStreamBeginCaptureToGraph_ptsz since 12030 (stream: CUstream, target: CUgraph, after: *const CUgraphNode, edges: *const c_void, count: usize, mode: u32)
            => graph::capture(per_thread(stream));
        cuStreamBeginRecaptureToGraph since 13030 (stream: CUstream, mode: u32, target: CUgraph, callback: *mut c_void, data: *mut c_void)
            => graph::capture(stream);
        cuStreamBeginRecaptureToGraph_ptsz since 13030 (stream: CUstream, mode: u32, target: CUgraph, callback: *mut c_void, data: *mut c_void)
            => graph::capture(per_thread(stream));
        cuStreamDestroy since 2000 (stream: CUstream) => graph::destroy_stream(stream);
        cuStreamDestroy_v2 since 4000 (stream: CUstream) => graph::destroy_stream(stream);
        cuStreamEndCapture since 10000 (stream: CUstream, captured: *mut CUgraph)
            => graph::capture(stream);
        cuStreamEndCapture_ptsz since 10000 (stream: CUstream, captured: *mut CUgraph)
            => graph::capture(per_thread(stream));

        // Contexts and modules
        cuCtxCreate since 2000 (handle: *mut CUcontext, flags: u32, device: CUdevice)
            => context::start(handle, device, Origin::Created);
        cuCtxCreate_v2 since 3020 (handle: *mut CUcontext, flags: u32, device: CUdevice)
            => context::start(handle, device, Origin::Created);
        cuGLCtxCreate since 2000 (handle: *mut CUcontext, flags: u32, device: CUdevice)
            => context::start(handle, device, Origin::Created);
        cuGLCtxCreate_v2 since 3020 (handle: *mut CUcontext, flags: u32, device: CUdevice)
            => context::start(handle, device, Origin::Created);
        cuCtxCreate_v3 since 11040 (handle: *mut CUcontext, affinities: *mut c_void, count: i32, flags: u32, device: CUdevice)
            => context::start(handle, device, Origin::Created);
        cuCtxCreate_v4 since 12050 (handle: *mut CUcontext, parameters: *mut c_void, flags: u32, device: CUdevice)
            => context::start(handle, device, Origin::Created);
        cuVDPAUCtxCreate since 3010 (handle: *mut CUcontext, flags: u32, device: CUdevice, video_device: u32, video_lookup: *mut c_void)
            => context::start(handle, device, Origin::Created);
        cuVDPAUCtxCreate_v2 since 3020 (handle: *mut CUcontext, flags: u32, device: CUdevice, video_device: u32, video_lookup: *mut c_void)
            => context::start(handle, device, Origin::Created);
        cuDevicePrimaryCtxRetain since 7000 (handle: *mut CUcontext, device: CUdevice)
            => context::start(handle, device, Origin::Primary);
        cuGreenCtxCreate since 12040 (handle: *mut CUgreenCtx, resources: usize, device: CUdevice, flags: u32)
            => context::start_green(device);
        cuGreenCtxDestroy since 12040 (handle: CUgreenCtx) => context::destroy_green();
        cuCtxDestroy since 2000 (handle: CUcontext) => context::destroy(handle);
        cuCtxDestroy_v2 since 4000 (handle: CUcontext) => context::destroy(handle);
        cuCtxDetach since 2000 (handle: CUcontext) => context::detach(handle);
        cuDevicePrimaryCtxRelease since 7000 (device: CUdevice)
            => context::let_go(device, false);
        cuDevicePrimaryCtxRelease_v2 since 11000 (device: CUdevice)
            => context::let_go(device, false);
        cuDevicePrimaryCtxReset since 7000 (device: CUdevice) => context::let_go(device, true);
        cuDevicePrimaryCtxReset_v2 since 11000 (device: CUdevice) => context::let_go(device, true);
        cuCtxSetLimit since 3010 (limit: u32, value: usize) => context::set_limit(limit, value);
        cuModuleLoad since 2000 (module: *mut CUmodule, path: *const c_char)
            => context::load(module);
        cuModuleLoadData since 2000 (module: *mut CUmodule, image: *const c_void)
            => context::load(module);
        cuModuleLoadFatBinary since 2000 (module: *mut CUmodule, image: *const c_void)
            => context::load(module);
        cuModuleLoadDataEx since 2010 (module: *mut CUmodule, image: *const c_void, count: u32, options: *mut u32, values: *mut usize)
            => context::load(module);
        cuLibraryLoadData since 12000 (module: *mut CUlibrary, image: *const c_void, jit_options: *mut u32, jit_values: *mut usize, jit_count: u32, options: *mut u32, values: *mut usize, count: u32)
            => context::load(module);
        cuLibraryLoadFromFile since 12000 (module: *mut CUlibrary, path: *const c_char, jit_options: *mut u32, jit_values: *mut usize, jit_count: u32, options: *mut u32, values: *mut usize, count: u32)
            => context::load(module);
        cuModuleGetFunction since 2000 (function: *mut CUfunction, module: CUmodule, name: *const c_char)
            => context::use_code(module, Some(name));
        cuModuleGetGlobal since 2000 (address: *mut CUdeviceptr_v1, size: *mut u32, module: CUmodule, name: *const c_char)
            => context::use_code(module, Some(name));
        cuModuleGetGlobal_v2 since 3020 (address: *mut CUdeviceptr, size: *mut usize, module: CUmodule, name: *const c_char)
            => context::use_code(module, Some(name));
        cuLibraryGetModule since 12000 (module: *mut CUmodule, library: CUlibrary)
            => context::use_code(library, None);
        cuLibraryGetGlobal since 12000 (address: *mut CUdeviceptr, size: *mut usize, library: CUlibrary, name: *const c_char)
            => context::use_code(library, Some(name));
        cuLibraryGetManaged since 12000 (address: *mut CUdeviceptr, size: *mut usize, library: CUlibrary, name: *const c_char)
            => context::use_code(library, Some(name));
        cuKernelGetFunction since 12000 (function: *mut CUfunction, kernel: CUkernel)
            => context::use_code(kernel, None);
        cuFuncLoad since 12040 (function: CUfunction) => context::use_code(function, None);
        cuModuleUnload since 2000 (module: CUmodule) => context::unload(module);
        cuLibraryUnload since 12000 (module: CUlibrary) => context::unload(module);

        // Pinned host memory, which is charged where the card shares the machine's
        cuMemAllocHost since 2000 (pointer: *mut usize, size: u32)
            => memory::allocate_pinned(pointer, size);
        cuMemAllocHost_v2 since 3020 (pointer: *mut usize, size: usize)
            => memory::allocate_pinned(pointer, size);
        cuMemHostAlloc since 2020 (pointer: *mut usize, size: usize, flags: u32)
            => memory::allocate_pinned(pointer, size);
        cuMemFreeHost since 2000 (address: usize) => memory::unpin(address);
        cuMemHostRegister since 4000 (address: usize, size: usize, flags: u32)
            => memory::pin(address, size);
        cuMemHostRegister_v2 since 6050 (address: usize, size: usize, flags: u32)
            => memory::pin(address, size);
        cuMemHostUnregister since 4000 (address: usize) => memory::unpin(address);

        // Calls that ask for no block and can still run out of memory, only to record that
        cuStreamCreate since 2000 (stream: *mut CUstream, flags: u32) => state::watch();
        cuStreamCreateWithPriority since 5050 (stream: *mut CUstream, flags: u32, priority: i32)
            => state::watch();
        cuGreenCtxStreamCreate since 12050 (stream: *mut CUstream, green: CUgreenCtx, flags: u32, priority: i32)
            => state::watch();
        cuEventCreate since 2000 (event: *mut CUevent, flags: u32) => state::watch();
        cuCtxEnablePeerAccess since 4000 (peer: CUcontext, flags: u32) => state::watch();
        cuKernelSetAttribute since 12000 (attribute: u32, value: i32, kernel: CUkernel, device: CUdevice)
            => state::watch();
        cuKernelSetCacheConfig since 12000 (kernel: CUkernel, choice: u32, device: CUdevice)
            => state::watch();
        cuIpcGetEventHandle since 4010 (handle: *mut c_void, event: CUevent) => state::watch();
        cuIpcOpenMemHandle since 4010 (address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: u32)
            => state::watch();
        cuIpcOpenMemHandle_v2 since 11000 (address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: u32)
            => state::watch();
        cuMemImportFromShareableHandle since 10020 (handle: *mut CUmemGenericAllocationHandle, shareable: *mut c_void, handle_type: u32)
            => state::watch();
        cuMemPoolSetAccess since 11020 (pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize)
            => state::watch();
        cuMemPoolExportToShareableHandle since 11020 (shareable: *mut c_void, pool: CUmemoryPool, handle_type: u32, flags: u64)
            => state::watch();
        cuMemPoolImportFromShareableHandle since 11020 (pool: *mut CUmemoryPool, shareable: *mut c_void, handle_type: u32, flags: u64)
            => state::watch();
        cuMemPoolImportPointer since 11020 (address: *mut CUdeviceptr, pool: CUmemoryPool, data: *mut c_void)
            => state::watch();
        cuMulticastCreate since 12010 (team: *mut CUmemGenericAllocationHandle, properties: *const c_void)
            => state::watch();
        cuMulticastAddDevice since 12010 (team: CUmemGenericAllocationHandle, device: CUdevice)
            => state::watch();
        cuMulticastBindMem since 12010 (team: CUmemGenericAllocationHandle, at: usize, handle: CUmemGenericAllocationHandle, offset: usize, size: usize, flags: u64)
            => state::watch();
        cuMulticastBindMem_v2 since 13010 (team: CUmemGenericAllocationHandle, device: CUdevice, at: usize, handle: CUmemGenericAllocationHandle, offset: usize, size: usize, flags: u64)
            => state::watch();
        cuMulticastBindAddr since 12010 (team: CUmemGenericAllocationHandle, at: usize, address: CUdeviceptr, size: usize, flags: u64)
            => state::watch();
        cuMulticastBindAddr_v2 since 13010 (team: CUmemGenericAllocationHandle, device: CUdevice, at: usize, address: CUdeviceptr, size: usize, flags: u64)
            => state::watch();

        // What a spilled block must answer as one block of device memory
        cuPointerGetAttribute since 4000 (value: *mut c_void, attribute: u32, address: CUdeviceptr)
            => pointer::attribute(value, attribute, address);
        cuPointerGetAttributes since 7000 (count: u32, attributes: *mut u32, values: *mut Untyped, address: CUdeviceptr)
            => pointer::attributes(count, attributes, values, address);
        cuMemGetAddressRange_v2 since 3020 (start: *mut CUdeviceptr, size: *mut usize, address: CUdeviceptr)
            => pointer::address_range(start, size, address);
        cuIpcGetMemHandle since 4010 (handle: *mut c_void, address: CUdeviceptr)
            => pointer::share(address);
        cuMemGetHandleForAddressRange since 11070 (handle: *mut c_void, address: CUdeviceptr, size: usize, handle_type: u32, flags: u64)
            => pointer::share(address);
        cuMemPoolExportPointer since 11020 (data: *mut c_void, address: CUdeviceptr)
            => pointer::share(address);
        cuMemSetAccess since 10020 (address: CUdeviceptr, size: usize, access: *const CUmemAccessDesc, count: usize)
            => vmm::set_access(address, size, access, count);
        cuMemGetAllocationPropertiesFromHandle since 10020 (properties: *mut CUmemAllocationProp, handle: CUmemGenericAllocationHandle)
            => vmm::properties(properties, handle);
        cuMemExportToShareableHandle since 10020 (shareable: *mut c_void, handle: CUmemGenericAllocationHandle, handle_type: u32, flags: u64)
            => vmm::export(handle);
    }

    NVML {
        nvmlDeviceGetMemoryInfo since 0 (device: nvmlDevice_t, figures: *mut nvmlMemory_t)
            => info::nvml_memory(device, figures);
        nvmlDeviceGetMemoryInfo_v2 since 0 (device: nvmlDevice_t, figures: *mut nvmlMemory_v2_t)
            => info::nvml_memory_v2(device, figures);
    }
}
