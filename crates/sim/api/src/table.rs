//! Every export of the simulated driver, declared once.

/// Hands the table of exports to the macro `$generate`.
///
/// A row lists the exported names that share a signature and a handler, each with the version from
/// which `cuGetProcAddress` serves it. The lookup name is the export less its suffixes, and
/// `_ptsz` or `_ptds` marks the per-thread form. `stateless` rows work before `cuInit`; `control`
/// rows are the simulator's own. The `missing` functions are not simulated, but some clients do not
/// start unless they exist.
#[macro_export]
macro_rules! with_exports {
    ($generate:ident) => { $generate! {
    stateless {
        [cuInit 2000] (flags: u32) => entry::init;
        [cuDriverGetVersion 2020] (version: Out<i32>) => lookup::driver_version;
        [cuGetErrorName 6000] (code: i32, name: Out<Address>) => lookup::error_name;
        [cuGetErrorString 6000] (code: i32, text: Out<Address>) => lookup::error_string;
        [cuGetExportTable 3000] (table: Out<Address>, id: In<[u8; 16]>) => lookup::export_table;
        [cuGetProcAddress 11030]
            (name: Text, found: Out<Address>, version: i32, flags: u64) => lookup::find_v1;
        [cuGetProcAddress_v2 12000]
            (name: Text, found: Out<Address>, version: i32, flags: u64, status: Out<u32>)
             => lookup::find;
    }
    stateful {
        [cuDeviceGet 2000] (device: Out<Ordinal>, index: i32) => device::get;
        [cuDeviceGetCount 2000] (count: Out<i32>) => device::count;
        [cuDeviceGetName 2000] (name: Out<u8>, capacity: i32, device: Ordinal) => device::name;
        [cuDeviceGetUuid 9020, cuDeviceGetUuid_v2 11040]
            (uuid: Out<[u8; 16]>, device: Ordinal) => device::uuid;
        [cuDeviceGetPCIBusId 4010] (id: Out<u8>, capacity: i32, device: Ordinal) => device::bus_id;
        [cuDeviceGetAttribute 2000]
            (value: Out<i32>, attribute: u32, device: Ordinal) => device::attribute;
        [cuDeviceCanAccessPeer 4000]
            (can: Out<i32>, device: Ordinal, peer: Ordinal) => device::can_access_peer;
        [cuDeviceTotalMem 2000] (total: Out<u32>, device: Ordinal) => legacy::total;
        [cuDeviceTotalMem_v2 3020] (total: Out<u64>, device: Ordinal) => device::total;
        [cuMemGetInfo 2000] (free: Out<u32>, total: Out<u32>) => legacy::memory_info;
        [cuMemGetInfo_v2 3020] (free: Out<u64>, total: Out<u64>) => device::memory_info;

        [cuCtxCreate 2000, cuCtxCreate_v2 3020]
            (context: Out<Handle>, flags: u32, device: Ordinal) => context::create;
        [cuCtxCreate_v3 11040]
            (context: Out<Handle>, affinity: Address, count: i32, flags: u32, device: Ordinal)
             => context::create_v3;
        [cuCtxCreate_v4 12050]
            (context: Out<Handle>, params: Address, flags: u32, device: Ordinal)
             => context::create_v4;
        [cuCtxDestroy 2000, cuCtxDestroy_v2 4000] (context: Handle) => context::destroy;
        [cuCtxAttach 2000] (context: Out<Handle>, flags: u32) => context::attach;
        [cuCtxDetach 2000] (context: Handle) => context::detach;
        [cuCtxPushCurrent 2000, cuCtxPushCurrent_v2 4000] (context: Handle) => context::push;
        [cuCtxPopCurrent 2000, cuCtxPopCurrent_v2 4000] (context: Out<Handle>) => context::pop;
        [cuCtxSetCurrent 4000] (context: Handle) => context::set_current;
        [cuCtxGetCurrent 4000] (context: Out<Handle>) => context::get_current;
        [cuCtxGetDevice 2000] (device: Out<Ordinal>) => context::current_device;
        [cuCtxGetDevice_v2 13000] (device: Out<Ordinal>, context: Handle) => context::device;
        [cuCtxGetId 12000] (context: Handle, id: Out<u64>) => context::id;
        [cuCtxGetApiVersion 3020] (context: Handle, version: Out<u32>) => context::api_version;
        [cuCtxGetFlags 7000] (flags: Out<u32>) => context::flags;
        [cuCtxSetFlags 12010] (flags: u32) => context::set_flags;
        [cuCtxGetLimit 3010] (value: Out<u64>, limit: u32) => context::limit;
        [cuCtxSetLimit 3010] (limit: u32, value: u64) => context::set_limit;
        [cuCtxEnablePeerAccess 4000] (peer: Handle, flags: u32) => context::enable_peer;
        [cuCtxDisablePeerAccess 4000] (peer: Handle) => context::disable_peer;
        [cuCtxGetStreamPriorityRange 5050]
            (least: Out<i32>, greatest: Out<i32>) => stream::priority_range;
        [cuCtxSynchronize 2000] () => stream::synchronize_current_context;
        [cuCtxSynchronize_v2 13000] (context: Handle) => stream::synchronize_context;
        [cuDevicePrimaryCtxRetain 7000] (context: Out<Handle>, device: Ordinal) => primary::retain;
        [cuDevicePrimaryCtxRelease 7000, cuDevicePrimaryCtxRelease_v2 11000]
            (device: Ordinal) => primary::release;
        [cuDevicePrimaryCtxReset 7000, cuDevicePrimaryCtxReset_v2 11000]
            (device: Ordinal) => primary::reset;
        [cuDevicePrimaryCtxSetFlags 7000, cuDevicePrimaryCtxSetFlags_v2 11000]
            (device: Ordinal, flags: u32) => primary::set_flags;
        [cuDevicePrimaryCtxGetState 7000]
            (device: Ordinal, flags: Out<u32>, active: Out<i32>) => primary::state;
        [cuDeviceGetDevResource 12040]
            (device: Ordinal, resource: Out<u32>, kind: u32) => primary::resource;
        [cuDevResourceGenerateDesc 12040]
            (description: Out<Handle>, resources: In<u32>, count: u32)
             => primary::describe_resources;
        [cuGreenCtxCreate 12040]
            (green: Out<Handle>, description: Handle, device: Ordinal, flags: u32)
             => primary::create_green;
        [cuGreenCtxDestroy 12040] (green: Handle) => primary::destroy_green;
        [cuCtxFromGreenCtx 12040] (context: Out<Handle>, green: Handle) => primary::from_green;

        [cuStreamCreate 2000] (stream: Out<Handle>, flags: u32) => stream::create;
        [cuStreamCreateWithPriority 5050]
            (stream: Out<Handle>, flags: u32, priority: i32) => stream::create_with_priority;
        [cuStreamDestroy 2000, cuStreamDestroy_v2 4000] (stream: Handle) => stream::destroy;
        [cuStreamGetCtx 9020, cuStreamGetCtx_ptsz 9020]
            (stream: Handle, context: Out<Handle>) => stream::context;
        [cuStreamGetCtx_v2 12050, cuStreamGetCtx_v2_ptsz 12050]
            (stream: Handle, context: Out<Handle>, green: Out<Handle>) => stream::context_v2;
        [cuStreamGetDevice 12080, cuStreamGetDevice_ptsz 12080]
            (stream: Handle, device: Out<Ordinal>) => stream::device;
        [cuStreamGetId 12000, cuStreamGetId_ptsz 12000]
            (stream: Handle, id: Out<u64>) => stream::id;
        [cuStreamGetFlags 5050, cuStreamGetFlags_ptsz 7000]
            (stream: Handle, flags: Out<u32>) => stream::flags;
        [cuStreamGetPriority 5050, cuStreamGetPriority_ptsz 7000]
            (stream: Handle, priority: Out<i32>) => stream::priority;
        [cuStreamQuery 2000, cuStreamQuery_ptsz 7000] (stream: Handle) => stream::query;
        [cuStreamSynchronize 2000, cuStreamSynchronize_ptsz 7000]
            (stream: Handle) => stream::synchronize;
        [cuStreamWaitEvent 3020, cuStreamWaitEvent_ptsz 7000]
            (stream: Handle, event: Handle, flags: u32) => event::wait;
        [cuEventCreate 2000] (event: Out<Handle>, flags: u32) => event::create;
        [cuEventDestroy 2000, cuEventDestroy_v2 4000] (event: Handle) => event::destroy;
        [cuEventRecord 2000, cuEventRecord_ptsz 7000]
            (event: Handle, stream: Handle) => event::record;
        [cuEventRecordWithFlags 11010, cuEventRecordWithFlags_ptsz 11010]
            (event: Handle, stream: Handle, flags: u32) => event::record_with_flags;
        [cuEventQuery 2000] (event: Handle) => event::query;
        [cuEventSynchronize 2000] (event: Handle) => event::synchronize;
        [cuEventElapsedTime 2000, cuEventElapsedTime_v2 12080]
            (milliseconds: Out<f32>, start: Handle, end: Handle) => event::elapsed;
        [cuStreamBeginCapture 10000, cuStreamBeginCapture_ptsz 10000]
            (stream: Handle) => capture::begin_global;
        [cuStreamBeginCapture_v2 10010, cuStreamBeginCapture_v2_ptsz 10010]
            (stream: Handle, mode: u32) => capture::begin;
        [cuStreamBeginRecaptureToGraph 13030, cuStreamBeginRecaptureToGraph_ptsz 13030]
            (stream: Handle, mode: u32, graph: Handle, callback: Address, data: Address)
             => capture::begin_again;
        [cuStreamEndCapture 10000, cuStreamEndCapture_ptsz 10000]
            (stream: Handle, graph: Out<Handle>) => capture::end;
        [cuStreamIsCapturing 10000, cuStreamIsCapturing_ptsz 10000]
            (stream: Handle, status: Out<u32>) => capture::status;
        [cuStreamGetCaptureInfo 10010, cuStreamGetCaptureInfo_ptsz 10010]
            (stream: Handle, status: Out<u32>, id: Out<u64>) => capture::info;
        [cuStreamGetCaptureInfo_v2 11030, cuStreamGetCaptureInfo_v2_ptsz 11030]
            (stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
             nodes: Out<Address>, count: Out<usize>) => capture::info_v2;
        [cuStreamGetCaptureInfo_v3 12030, cuStreamGetCaptureInfo_v3_ptsz 12030]
            (stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
             nodes: Out<Address>, edges: Out<Address>, count: Out<usize>) => capture::info_v3;
        [cuThreadExchangeStreamCaptureMode 10010] (mode: Out<u32>) => capture::exchange_mode;

        [cuMemAlloc 2000] (address: Out<u32>, size: u32) => legacy::alloc;
        [cuMemAlloc_v2 3020] (address: Out<Address>, size: u64) => plain::alloc;
        [cuMemAllocPitch 2000]
            (address: Out<u32>, pitch: Out<u32>, width: u32, height: u32, element: u32)
             => legacy::alloc_pitch;
        [cuMemAllocPitch_v2 3020]
            (address: Out<Address>, pitch: Out<u64>, width: u64, height: u64, element: u32)
             => plain::alloc_pitch;
        [cuMemAllocManaged 6000]
            (address: Out<Address>, size: u64, flags: u32) => plain::alloc_managed;
        [cuMemFree 2000] (address: u32) => legacy::free;
        [cuMemFree_v2 3020] (address: Address) => plain::free;
        [cuMemAdvise 8000]
            (address: Address, size: u64, advice: u32, device: Ordinal) => plain::advise;
        [cuMemAdvise_v2 12020]
            (address: Address, size: u64, advice: u32, place: Location) => plain::advise;
        [cuMemPrefetchAsync 8000, cuMemPrefetchAsync_ptsz 8000]
            (address: Address, size: u64, device: Ordinal, stream: Handle) => plain::prefetch;
        [cuMemPrefetchAsync_v2 12020, cuMemPrefetchAsync_v2_ptsz 12020]
            (address: Address, size: u64, place: Location, flags: u32, stream: Handle)
             => plain::prefetch_v2;
        [cuMemAllocHost 2000] (address: Out<Address>, size: u32) => legacy::alloc_host;
        [cuMemAllocHost_v2 3020] (address: Out<Address>, size: u64) => pinned::alloc;
        [cuMemHostAlloc 2020]
            (address: Out<Address>, size: u64, flags: u32) => pinned::alloc_with_flags;
        [cuMemFreeHost 2000] (address: Address) => pinned::free;
        [cuMemHostRegister 4000, cuMemHostRegister_v2 6050]
            (address: Address, size: u64, flags: u32) => pinned::register;
        [cuMemHostUnregister 4000] (address: Address) => pinned::unregister;
        [cuMemHostGetDevicePointer_v2 3020]
            (device: Out<Address>, host: Address, flags: u32) => pinned::device_pointer;
        [cuMemHostGetFlags 2030] (flags: Out<u32>, host: Address) => pinned::flags;
        [cuMemGetAddressRange 2000]
            (base: Out<u32>, size: Out<u32>, address: u32) => legacy::address_range;
        [cuMemGetAddressRange_v2 3020]
            (base: Out<Address>, size: Out<u64>, address: Address) => pointer::range;
        [cuPointerGetAttribute 4000]
            (value: Out<u8>, attribute: u32, address: Address) => pointer::attribute;
        [cuPointerGetAttributes 7000]
            (count: u32, attributes: In<u32>, values: In<Out<u8>>, address: Address)
             => pointer::attributes;
        [cuIpcGetMemHandle 4010] (shared: Out<SharedPointer>, address: Address) => ipc::export;
        [cuIpcOpenMemHandle 4010, cuIpcOpenMemHandle_v2 11000]
            (address: Out<Address>, shared: SharedPointer, flags: u32) => ipc::open;
        [cuIpcCloseMemHandle 4010] (address: Address) => ipc::close;

        [cuMemAllocAsync 11020, cuMemAllocAsync_ptsz 11020]
            (address: Out<Address>, size: u64, stream: Handle) => pool_calls::alloc;
        [cuMemAllocFromPoolAsync 11020, cuMemAllocFromPoolAsync_ptsz 11020]
            (address: Out<Address>, size: u64, pool: Handle, stream: Handle)
             => pool_calls::alloc_from;
        [cuMemFreeAsync 11020, cuMemFreeAsync_ptsz 11020]
            (address: Address, stream: Handle) => pool_calls::free;
        [cuMemPoolCreate 11020] (pool: Out<Handle>, props: In<PoolProps>) => pool_calls::create;
        [cuMemPoolDestroy 11020] (pool: Handle) => pool_calls::destroy;
        [cuMemPoolTrimTo 11020] (pool: Handle, keep: u64) => pool_calls::trim;
        [cuMemPoolGetAttribute 11020]
            (pool: Handle, attribute: u32, value: Out<u64>) => pool_calls::attribute;
        [cuMemPoolSetAttribute 11020]
            (pool: Handle, attribute: u32, value: Out<u64>) => pool_calls::set_attribute;
        [cuMemPoolGetAccess 11020]
            (flags: Out<u32>, pool: Handle, place: In<Location>) => pool_calls::access;
        [cuMemPoolSetAccess 11020]
            (pool: Handle, grants: In<AccessDesc>, count: usize) => pool_calls::set_access;
        [cuDeviceGetDefaultMemPool 11020]
            (pool: Out<Handle>, device: Ordinal) => pool_calls::device_default;
        [cuDeviceGetMemPool 11020]
            (pool: Out<Handle>, device: Ordinal) => pool_calls::device_current;
        [cuDeviceSetMemPool 11020]
            (device: Ordinal, pool: Handle) => pool_calls::set_device_current;
        [cuMemGetDefaultMemPool 13000]
            (pool: Out<Handle>, place: In<Location>, kind: u32) => pool_calls::default;
        [cuMemGetMemPool 13000]
            (pool: Out<Handle>, place: In<Location>, kind: u32) => pool_calls::current;
        [cuMemSetMemPool 13000]
            (place: In<Location>, kind: u32, pool: Handle) => pool_calls::set_current;
        [cuMemPoolExportToShareableHandle 11020]
            (fd: Out<i32>, pool: Handle, kind: u32, flags: u64) => ipc::export_pool;
        [cuMemPoolImportFromShareableHandle 11020]
            (pool: Out<Handle>, fd: u64, kind: u32, flags: u64) => ipc::import_pool;
        [cuMemPoolExportPointer 11020]
            (shared: Out<SharedPointer>, address: Address) => ipc::export_pool_pointer;
        [cuMemPoolImportPointer 11020]
            (address: Out<Address>, pool: Handle, shared: In<SharedPointer>)
             => ipc::import_pool_pointer;

        [cuMemGetAllocationGranularity 10020]
            (size: Out<u64>, props: In<AllocationProps>, option: u32) => physical::granularity;
        [cuMemCreate 10020]
            (handle: Out<Handle>, size: u64, props: In<AllocationProps>, flags: u64)
             => physical::create;
        [cuMemRelease 10020] (handle: Handle) => physical::release;
        [cuMemRetainAllocationHandle 11000]
            (handle: Out<Handle>, address: Address) => physical::retain;
        [cuMemGetAllocationPropertiesFromHandle 10020]
            (props: Out<AllocationProps>, handle: Handle) => physical::properties;
        [cuMemExportToShareableHandle 10020]
            (fd: Out<i32>, handle: Handle, kind: u32, flags: u64) => physical::export;
        [cuMemImportFromShareableHandle 10020]
            (handle: Out<Handle>, fd: u64, kind: u32) => physical::import;
        [cuMemAddressReserve 10020]
            (address: Out<Address>, size: u64, alignment: u64, hint: Address, flags: u64)
             => mapping::reserve;
        [cuMemAddressFree 10020] (address: Address, size: u64) => mapping::unreserve;
        [cuMemMap 10020]
            (address: Address, size: u64, offset: u64, handle: Handle, flags: u64) => mapping::map;
        [cuMemUnmap 10020] (address: Address, size: u64) => mapping::unmap;
        [cuMemSetAccess 10020]
            (address: Address, size: u64, grants: In<AccessDesc>, count: usize)
             => mapping::set_access;
        [cuMemGetAccess 10020]
            (flags: Out<u64>, place: In<Location>, address: Address) => mapping::access;

        [cuArrayCreate 2000] (array: Out<Handle>, desc: In<[u32; 4]>) => legacy::create_array;
        [cuArrayCreate_v2 3020] (array: Out<Handle>, desc: In<ArrayDesc>) => array::create_2d;
        [cuArray3DCreate 2000] (array: Out<Handle>, desc: In<[u32; 6]>) => legacy::create_array_3d;
        [cuArray3DCreate_v2 3020] (array: Out<Handle>, desc: In<Array3dDesc>) => array::create_3d;
        [cuArray3DGetDescriptor_v2 3020]
            (desc: Out<Array3dDesc>, array: Handle) => array::descriptor;
        [cuMipmappedArrayCreate 5000]
            (array: Out<Handle>, desc: In<Array3dDesc>, levels: u32) => array::create_mipmap;
        [cuArrayDestroy 2000] (array: Handle) => array::destroy::<false>;
        [cuMipmappedArrayDestroy 5000] (array: Handle) => array::destroy::<true>;
        [cuArrayGetMemoryRequirements 11060]
            (needs: Out<ArrayRequirements>, array: Handle, device: Ordinal)
             => array::requirements::<false>;
        [cuMipmappedArrayGetMemoryRequirements 11060]
            (needs: Out<ArrayRequirements>, array: Handle, device: Ordinal)
             => array::requirements::<true>;
        [cuMemMapArrayAsync 11010, cuMemMapArrayAsync_ptsz 11010]
            (changes: In<ArrayMapInfo>, count: u32, stream: Handle) => array::map;

        [cuGraphCreate 10000] (graph: Out<Handle>, flags: u32) => graph::create;
        [cuGraphDestroy 10000] (graph: Handle) => graph::destroy;
        [cuGraphAddEmptyNode 10000]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize) => graph::add_empty;
        [cuGraphAddKernelNode 10000, cuGraphAddKernelNode_v2 12000]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, params: In<Handle>)
             => graph::add_kernel;
        [cuGraphAddChildGraphNode 10000]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, child: Handle)
             => graph::add_child;
        [cuGraphAddMemAllocNode 11040]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize,
             params: Out<AllocNodeParams>) => graph::add_alloc;
        [cuGraphAddMemFreeNode 11040]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, address: Address)
             => graph::add_free;
        [cuGraphAddNode 12020]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize,
             params: Out<NodeParams>) => graph::add;
        [cuGraphAddNode_v2 12030]
            (node: Out<Handle>, graph: Handle, after: In<Handle>, edges: Address, count: usize,
             params: Out<NodeParams>) => graph::add_v2;
        [cuGraphGetNodes 10000]
            (graph: Handle, nodes: Out<Handle>, count: Out<usize>) => graph::nodes;
        [cuGraphNodeGetType 10000] (node: Handle, kind: Out<u32>) => graph::node_type;
        [cuGraphNodeSetParams 12020] (node: Handle, params: In<NodeParams>) => graph::set_params;
        [cuGraphMemAllocNodeGetParams 11040]
            (node: Handle, params: Out<AllocNodeParams>) => graph::alloc_params;
        [cuGraphMemFreeNodeGetParams 11040]
            (node: Handle, address: Out<Address>) => graph::free_params;
        [cuGraphChildGraphNodeGetGraph 10000] (node: Handle, graph: Out<Handle>) => graph::child;
        [cuGraphInstantiate 10000, cuGraphInstantiate_v2 11000]
            (exec: Out<Handle>, graph: Handle, failed: Out<Handle>, log: Out<u8>, capacity: usize)
             => graph_exec::instantiate_with_log;
        [cuGraphInstantiateWithFlags 11040]
            (exec: Out<Handle>, graph: Handle, flags: u64) => graph_exec::instantiate;
        [cuGraphInstantiateWithParams 12000, cuGraphInstantiateWithParams_ptsz 12000]
            (exec: Out<Handle>, graph: Handle, params: Out<InstantiateParams>)
             => graph_exec::instantiate_with_params;
        [cuGraphExecDestroy 10000] (exec: Handle) => graph_exec::destroy;
        [cuGraphUpload 11010, cuGraphUpload_ptsz 11010]
            (exec: Handle, stream: Handle) => graph_exec::upload;
        [cuGraphLaunch 10000, cuGraphLaunch_ptsz 10000]
            (exec: Handle, stream: Handle) => graph_exec::launch;
        [cuDeviceGraphMemTrim 11040] (device: Ordinal) => graph_memory::trim;
        [cuDeviceGetGraphMemAttribute 11040]
            (device: Ordinal, attribute: u32, value: Out<u64>) => graph_memory::attribute;
        [cuDeviceSetGraphMemAttribute 11040]
            (device: Ordinal, attribute: u32, value: Out<u64>) => graph_memory::set_attribute;

        [cuModuleLoad 2000] (module: Out<Handle>, path: Text) => module::load_file;
        [cuModuleLoadData 2000, cuModuleLoadFatBinary 2000]
            (module: Out<Handle>, image: In<u8>) => module::load;
        [cuModuleLoadDataEx 2010]
            (module: Out<Handle>, image: In<u8>, count: u32, options: Address, values: Address)
             => module::load_with_options;
        [cuModuleUnload 2000] (module: Handle) => module::unload;
        [cuModuleGetFunction 2000]
            (function: Out<Handle>, module: Handle, name: Text) => module::function;
        [cuLibraryLoadData 12000]
            (library: Out<Handle>, image: In<u8>, jit: Address, jit_values: Address, jit_count: u32,
             options: Address, values: Address, count: u32) => module::load_library;
        [cuLibraryLoadFromFile 12000]
            (library: Out<Handle>, path: Text, jit: Address, jit_values: Address, jit_count: u32,
             options: Address, values: Address, count: u32) => module::load_library_file;
        [cuLibraryUnload 12000] (library: Handle) => module::unload;
        [cuLibraryGetKernel 12000]
            (kernel: Out<Handle>, library: Handle, name: Text) => module::function;
        [cuLibraryGetModule 12000, cuKernelGetFunction 12000]
            (loaded: Out<Handle>, code: Handle) => module::in_current_context;
        [cuFuncLoad 12040] (function: Handle) => module::load_function;
        [cuFuncGetAttribute 2020]
            (value: Out<i32>, attribute: u32, function: Handle) => function::attribute;
        [cuFuncSetAttribute 9000]
            (function: Handle, attribute: u32, value: i32) => function::set_attribute;
        [cuFuncSetCacheConfig 3000] (function: Handle, config: u32) => function::set_cache_config;
        [cuTensorMapEncodeTiled 12000]
            (map: Out<[u64; 16]>, data_type: u32, rank: u32, tensor: Address, sizes: In<u64>,
             strides: In<u64>, box_sizes: In<u32>, steps: In<u32>, interleave: u32, swizzle: u32,
             promotion: u32, fill: u32) => tensor_map::encode_tiled;
        [cuLaunchKernel 4000, cuLaunchKernel_ptsz 7000]
            (function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
             block_z: u32, shared: u32, stream: Handle, params: Address, extra: Address)
             => module::launch;
        [cuLaunchKernelEx 11060, cuLaunchKernelEx_ptsz 11060]
            (config: In<LaunchConfig>, function: Handle, params: Address, extra: Address)
             => module::launch_with_config;

        [cuMemcpy 4000, cuMemcpy_ptds 7000]
            (to: Address, from: Address, size: u64) => copy::now::<ANY, ANY>;
        [cuMemcpyHtoD_v2 3020, cuMemcpyHtoD_v2_ptds 7000]
            (to: Address, from: Address, size: u64) => copy::now::<DEVICE, ANY>;
        [cuMemcpyDtoH_v2 3020, cuMemcpyDtoH_v2_ptds 7000]
            (to: Address, from: Address, size: u64) => copy::now::<ANY, DEVICE>;
        [cuMemcpyDtoD_v2 3020, cuMemcpyDtoD_v2_ptds 7000]
            (to: Address, from: Address, size: u64) => copy::now::<DEVICE, DEVICE>;
        [cuMemcpyAsync 4000, cuMemcpyAsync_ptsz 7000]
            (to: Address, from: Address, size: u64, stream: Handle) => copy::queued::<ANY, ANY>;
        [cuMemcpyHtoDAsync_v2 3020, cuMemcpyHtoDAsync_v2_ptsz 7000]
            (to: Address, from: Address, size: u64, stream: Handle) => copy::queued::<DEVICE, ANY>;
        [cuMemcpyDtoHAsync_v2 3020, cuMemcpyDtoHAsync_v2_ptsz 7000]
            (to: Address, from: Address, size: u64, stream: Handle) => copy::queued::<ANY, DEVICE>;
        [cuMemcpyDtoDAsync_v2 3020, cuMemcpyDtoDAsync_v2_ptsz 7000]
            (to: Address, from: Address, size: u64, stream: Handle)
             => copy::queued::<DEVICE, DEVICE>;
        [cuMemcpyPeer 4000, cuMemcpyPeer_ptds 7000]
            (to: Address, to_context: Handle, from: Address, from_context: Handle, size: u64)
             => copy::peer_now;
        [cuMemcpyPeerAsync 4000, cuMemcpyPeerAsync_ptsz 7000]
            (to: Address, to_context: Handle, from: Address, from_context: Handle, size: u64,
             stream: Handle) => copy::peer_queued;
        [cuMemcpy2D_v2 3020, cuMemcpy2D_v2_ptds 7000] (shape: In<Copy2d>) => copy::rows_now;
        [cuMemcpy2DAsync_v2 3020, cuMemcpy2DAsync_v2_ptsz 7000]
            (shape: In<Copy2d>, stream: Handle) => copy::rows_queued;
        [cuMemsetD8_v2 3020, cuMemsetD8_v2_ptds 7000]
            (to: Address, value: u8, count: u64) => copy::fill_now;
        [cuMemsetD16_v2 3020, cuMemsetD16_v2_ptds 7000]
            (to: Address, value: u16, count: u64) => copy::fill_now;
        [cuMemsetD32_v2 3020, cuMemsetD32_v2_ptds 7000]
            (to: Address, value: u32, count: u64) => copy::fill_now;
        [cuMemsetD8Async 3020, cuMemsetD8Async_ptsz 7000]
            (to: Address, value: u8, count: u64, stream: Handle) => copy::fill_queued;
        [cuMemsetD16Async 3020, cuMemsetD16Async_ptsz 7000]
            (to: Address, value: u16, count: u64, stream: Handle) => copy::fill_queued;
        [cuMemsetD32Async 3020, cuMemsetD32Async_ptsz 7000]
            (to: Address, value: u32, count: u64, stream: Handle) => copy::fill_queued;
        [cuStreamWriteValue32 8000, cuStreamWriteValue32_ptsz 8000,
         cuStreamWriteValue32_v2 11070, cuStreamWriteValue32_v2_ptsz 11070]
            (stream: Handle, to: Address, value: u32, flags: u32) => copy::write_value;
    }
    missing {
        cuGreenCtxStreamCreate 12050, cuIpcGetEventHandle 4010, cuIpcOpenEventHandle 4010,
        cuGraphExecUpdate 10020, cuGraphExecUpdate_v2 12000, cuGraphNodeFindInClone 10000,
        cuUserObjectCreate 11030, cuUserObjectRelease 11030, cuGraphRetainUserObject 11030,
        cuGraphReleaseUserObject 11030, cuLinkDestroy 5050, cuMipmappedArrayGetLevel 5000,
        cuGraphicsUnmapResources 3000, cuGraphicsUnmapResources_ptsz 7000,
        cuGraphicsUnregisterResource 3000, cuTexObjectCreate 5000, cuTexObjectDestroy 5000,
        cuSurfObjectCreate 5000, cuSurfObjectDestroy 5000, cuLaunchHostFunc 10000,
        cuLaunchHostFunc_ptsz 10000, cuModuleGetGlobal 2000, cuModuleGetGlobal_v2 3020,
        cuLibraryGetGlobal 12000, cuLibraryGetManaged 12000, cuOccupancyMaxActiveClusters 11070
    }
    control {
        vramcapSimRead (card: i32, figure: Text) -> u64 => control::read;
        vramcapSimSetDesktop (card: i32, bytes: u64) -> () => control::set_desktop;
        vramcapSimResetPeak () -> () => control::reset_peak;
        vramcapSimFail (name: Text, skip: u64, times: u64, code: i32) -> () => faults::inject;
        vramcapSimCalls (name: Text) -> u64 => faults::calls_of;
        vramcapSimHold (name: Text) -> () => faults::hold;
        vramcapSimHeld (name: Text) -> u64 => faults::is_held;
        vramcapSimLetGo (name: Text) -> () => faults::let_go;
        vramcapSimPrivateState () -> Address => control::private_state;
    }
    } };
}

/// Whether an export is the form of its function in which stream 0 is the calling thread's own.
pub const fn is_per_thread(name: &str) -> bool {
    matches!(
        name.as_bytes(),
        [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's']
    )
}
