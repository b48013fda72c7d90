//! Every simulated function of the runtime, cuBLAS and cuBLASLt, declared once.

/// Hands the table to the macro `$generate`.
///
/// A section names the library, and its major version where CUDA 12 and 13 differ. A row lists the
/// names that share a signature, then what the handler needs first: a current `context`, a started
/// `driver`, or `nothing`. `_ptsz` and `_ptds` mark the forms that use the per-thread stream.
macro_rules! with_runtime_exports {
    ($generate:ident) => { $generate! {
    cudart {
        [cudaGetLastError] () => nothing errors::take_last;
        [cudaPeekAtLastError] () => nothing errors::last;
        [cudaGetErrorName] (code: i32) => nothing errors::name;
        [cudaGetErrorString] (code: i32) => nothing errors::text;
        [cudaDriverGetVersion] (version: Out<i32>) => nothing version::of_driver;
        [cudaGetDriverEntryPointByVersion, cudaGetDriverEntryPointByVersion_ptsz]
            (name: Text, found: Out<Address>, version: u32, flags: u64, status: Out<u32>)
             => driver version::entry_point_at;

        [cudaGetDeviceCount] (count: Out<i32>) => nothing device::count;
        [cudaGetDevice] (device: Out<Ordinal>) => driver device::get;
        [cudaSetDevice] (device: Ordinal) => driver device::set;
        [cudaGetDeviceFlags] (flags: Out<u32>) => driver device::flags;
        [cudaSetDeviceFlags] (flags: u32) => driver device::set_flags;
        [cudaDeviceReset] () => driver device::reset;
        [cudaDeviceSynchronize] () => context Driver::cuCtxSynchronize;
        [cudaDeviceGetAttribute]
            (value: Out<i32>, attribute: u32, device: Ordinal)
             => driver Driver::cuDeviceGetAttribute;
        [cudaDeviceGetPCIBusId]
            (id: Out<u8>, capacity: i32, device: Ordinal) => driver Driver::cuDeviceGetPCIBusId;
        [cudaDeviceGetLimit] (value: Out<u64>, limit: u32) => context Driver::cuCtxGetLimit;
        [cudaDeviceSetLimit] (limit: u32, value: u64) => context Driver::cuCtxSetLimit;
        [cudaDeviceCanAccessPeer]
            (can: Out<i32>, device: Ordinal, peer: Ordinal) => driver Driver::cuDeviceCanAccessPeer;
        [cudaDeviceEnablePeerAccess] (peer: Ordinal, flags: u32) => context device::enable_peer;
        [cudaDeviceDisablePeerAccess] (peer: Ordinal) => context device::disable_peer;

        [cudaMemGetInfo] (free: Out<u64>, total: Out<u64>) => context Driver::cuMemGetInfo_v2;
        [cudaMalloc] (address: Out<Address>, size: u64) => context memory::alloc;
        [cudaMallocPitch]
            (address: Out<Address>, pitch: Out<u64>, width: u64, height: u64)
             => context memory::alloc_pitch;
        [cudaMallocManaged]
            (address: Out<Address>, size: u64, flags: u32) => context memory::alloc_managed;
        [cudaMallocArray]
            (array: Out<Handle>, texel: In<Texel>, width: u64, height: u64, flags: u32)
             => context memory::alloc_array;
        [cudaFree] (address: Address) => context Driver::cuMemFree_v2;
        [cudaFreeArray] (array: Handle) => context memory::free_array;
        [cudaMallocHost] (address: Out<Address>, size: u64) => context memory::alloc_host;
        [cudaHostAlloc]
            (address: Out<Address>, size: u64, flags: u32) => context memory::alloc_host_with_flags;
        [cudaFreeHost] (address: Address) => context memory::free_host;
        [cudaHostRegister]
            (address: Address, size: u64, flags: u32) => context Driver::cuMemHostRegister_v2;
        [cudaHostUnregister] (address: Address) => context Driver::cuMemHostUnregister;
        [cudaHostGetDevicePointer]
            (device: Out<Address>, host: Address, flags: u32)
             => context Driver::cuMemHostGetDevicePointer_v2;
        [cudaPointerGetAttributes] (out: Out<Untyped>, address: Address) => driver memory::describe;
        [cudaIpcGetMemHandle]
            (shared: Out<SharedPointer>, address: Address) => context Driver::cuIpcGetMemHandle;
        [cudaIpcOpenMemHandle]
            (address: Out<Address>, shared: SharedPointer, flags: u32)
             => context Driver::cuIpcOpenMemHandle_v2;
        [cudaIpcCloseMemHandle] (address: Address) => context Driver::cuIpcCloseMemHandle;

        [cudaMallocAsync, cudaMallocAsync_ptsz]
            (address: Out<Address>, size: u64, stream: Handle) => context Driver::cuMemAllocAsync;
        [cudaMallocFromPoolAsync, cudaMallocFromPoolAsync_ptsz]
            (address: Out<Address>, size: u64, pool: Handle, stream: Handle)
             => context Driver::cuMemAllocFromPoolAsync;
        [cudaFreeAsync, cudaFreeAsync_ptsz]
            (address: Address, stream: Handle) => context Driver::cuMemFreeAsync;
        [cudaDeviceGetDefaultMemPool]
            (pool: Out<Handle>, device: Ordinal) => driver Driver::cuDeviceGetDefaultMemPool;
        [cudaDeviceGetMemPool]
            (pool: Out<Handle>, device: Ordinal) => driver Driver::cuDeviceGetMemPool;
        [cudaDeviceSetMemPool] (device: Ordinal, pool: Handle) => driver Driver::cuDeviceSetMemPool;
        [cudaMemPoolCreate]
            (pool: Out<Handle>, props: In<PoolProps>) => driver Driver::cuMemPoolCreate;
        [cudaMemPoolDestroy] (pool: Handle) => driver Driver::cuMemPoolDestroy;
        [cudaMemPoolTrimTo] (pool: Handle, keep: u64) => driver Driver::cuMemPoolTrimTo;
        [cudaMemPoolGetAttribute]
            (pool: Handle, attribute: u32, value: Out<u64>) => driver Driver::cuMemPoolGetAttribute;
        [cudaMemPoolSetAttribute]
            (pool: Handle, attribute: u32, value: Out<u64>) => driver Driver::cuMemPoolSetAttribute;
        [cudaMemPoolSetAccess]
            (pool: Handle, grants: In<AccessDesc>, count: usize)
             => driver Driver::cuMemPoolSetAccess;

        [cudaMemcpy, cudaMemcpy_ptds]
            (to: Address, from: Address, size: u64, kind: u32) => context memory::copy;
        [cudaMemcpyAsync, cudaMemcpyAsync_ptsz]
            (to: Address, from: Address, size: u64, kind: u32, stream: Handle)
             => context memory::copy_queued;
        [cudaMemcpyPeer]
            (to: Address, to_device: Ordinal, from: Address, from_device: Ordinal, size: u64)
             => context memory::copy_to_peer;
        [cudaMemcpyPeerAsync]
            (to: Address, to_device: Ordinal, from: Address, from_device: Ordinal, size: u64,
             stream: Handle) => context memory::copy_to_peer_queued;
        [cudaMemcpy2D, cudaMemcpy2D_ptds]
            (to: Address, to_pitch: u64, from: Address, from_pitch: u64, width: u64, height: u64,
             kind: u32) => context memory::copy_rows;
        [cudaMemcpy2DAsync, cudaMemcpy2DAsync_ptsz]
            (to: Address, to_pitch: u64, from: Address, from_pitch: u64, width: u64, height: u64,
             kind: u32, stream: Handle) => context memory::copy_rows_queued;
        [cudaMemset, cudaMemset_ptds] (to: Address, value: i32, size: u64) => context memory::fill;
        [cudaMemsetAsync, cudaMemsetAsync_ptsz]
            (to: Address, value: i32, size: u64, stream: Handle) => context memory::fill_queued;

        [cudaStreamCreate] (stream: Out<Handle>) => context stream::create;
        [cudaStreamCreateWithFlags]
            (stream: Out<Handle>, flags: u32) => context Driver::cuStreamCreate;
        [cudaStreamCreateWithPriority]
            (stream: Out<Handle>, flags: u32, priority: i32)
             => context Driver::cuStreamCreateWithPriority;
        [cudaDeviceGetStreamPriorityRange]
            (least: Out<i32>, greatest: Out<i32>) => context Driver::cuCtxGetStreamPriorityRange;
        [cudaStreamDestroy] (stream: Handle) => driver Driver::cuStreamDestroy_v2;
        [cudaStreamGetFlags, cudaStreamGetFlags_ptsz]
            (stream: Handle, flags: Out<u32>) => context Driver::cuStreamGetFlags;
        [cudaStreamGetPriority, cudaStreamGetPriority_ptsz]
            (stream: Handle, priority: Out<i32>) => context Driver::cuStreamGetPriority;
        [cudaStreamGetId, cudaStreamGetId_ptsz]
            (stream: Handle, id: Out<u64>) => context Driver::cuStreamGetId;
        [cudaStreamGetDevice, cudaStreamGetDevice_ptsz]
            (stream: Handle, device: Out<Ordinal>) => context Driver::cuStreamGetDevice;
        [cudaStreamQuery, cudaStreamQuery_ptsz] (stream: Handle) => context Driver::cuStreamQuery;
        [cudaStreamSynchronize, cudaStreamSynchronize_ptsz]
            (stream: Handle) => context Driver::cuStreamSynchronize;
        [cudaStreamWaitEvent, cudaStreamWaitEvent_ptsz]
            (stream: Handle, event: Handle, flags: u32) => context Driver::cuStreamWaitEvent;
        [cudaLaunchHostFunc, cudaLaunchHostFunc_ptsz]
            (stream: Handle, function: HostFunction, data: Address) => context stream::call_host;
        [cudaStreamAddCallback, cudaStreamAddCallback_ptsz]
            (stream: Handle, callback: Callback, data: Address, flags: u32)
             => context stream::call_back;
        [cudaEventCreate] (event: Out<Handle>) => context stream::create_event;
        [cudaEventCreateWithFlags]
            (event: Out<Handle>, flags: u32) => context Driver::cuEventCreate;
        [cudaEventDestroy] (event: Handle) => driver Driver::cuEventDestroy_v2;
        [cudaEventRecord, cudaEventRecord_ptsz]
            (event: Handle, stream: Handle) => context Driver::cuEventRecord;
        [cudaEventRecordWithFlags, cudaEventRecordWithFlags_ptsz]
            (event: Handle, stream: Handle, flags: u32) => context Driver::cuEventRecordWithFlags;
        [cudaEventQuery] (event: Handle) => driver Driver::cuEventQuery;
        [cudaEventSynchronize] (event: Handle) => driver Driver::cuEventSynchronize;
        [cudaEventElapsedTime]
            (milliseconds: Out<f32>, start: Handle, end: Handle)
             => driver Driver::cuEventElapsedTime;

        [cudaStreamBeginCapture, cudaStreamBeginCapture_ptsz]
            (stream: Handle, mode: u32) => context Driver::cuStreamBeginCapture_v2;
        [cudaStreamEndCapture, cudaStreamEndCapture_ptsz]
            (stream: Handle, graph: Out<Handle>) => context Driver::cuStreamEndCapture;
        [cudaStreamIsCapturing, cudaStreamIsCapturing_ptsz]
            (stream: Handle, status: Out<u32>) => context Driver::cuStreamIsCapturing;
        [cudaThreadExchangeStreamCaptureMode]
            (mode: Out<u32>) => driver Driver::cuThreadExchangeStreamCaptureMode;
        [cudaGraphCreate] (graph: Out<Handle>, flags: u32) => driver Driver::cuGraphCreate;
        [cudaGraphDestroy] (graph: Handle) => driver Driver::cuGraphDestroy;
        [cudaGraphGetNodes]
            (graph: Handle, nodes: Out<Handle>, count: Out<usize>)
             => driver Driver::cuGraphGetNodes;
        [cudaGraphNodeGetType] (node: Handle, kind: Out<u32>) => driver Driver::cuGraphNodeGetType;
        [cudaGraphInstantiate, cudaGraphInstantiateWithFlags]
            (exec: Out<Handle>, graph: Handle, flags: u64)
             => context Driver::cuGraphInstantiateWithFlags;
        [cudaGraphExecUpdate]
            (exec: Handle, graph: Handle, outcome: Out<UpdateOutcome>)
             => nothing stream::decline_update;
        [cudaGraphExecDestroy] (exec: Handle) => driver Driver::cuGraphExecDestroy;
        [cudaGraphUpload, cudaGraphUpload_ptsz]
            (exec: Handle, stream: Handle) => context Driver::cuGraphUpload;
        [cudaGraphLaunch, cudaGraphLaunch_ptsz]
            (exec: Handle, stream: Handle) => context Driver::cuGraphLaunch;
        [cudaDeviceGraphMemTrim] (device: Ordinal) => driver Driver::cuDeviceGraphMemTrim;
        [cudaDeviceGetGraphMemAttribute]
            (device: Ordinal, attribute: u32, value: Out<u64>)
             => driver Driver::cuDeviceGetGraphMemAttribute;

        [__cudaRegisterFatBinary] (image: Address) => nothing kernel::register;
        [
            __cudaRegisterFatBinaryEnd, __cudaUnregisterFatBinary, __cudaRegisterFunction,
            __cudaRegisterVar, __cudaRegisterHostVar, cudaProfilerStart, cudaProfilerStop
        ] () => nothing kernel::ignore;
        [__cudaPushCallConfiguration]
            (grid: Dim3, block: Dim3, shared: u64, stream: Handle)
             => nothing kernel::push_configuration;
        [__cudaPopCallConfiguration]
            (grid: Out<Dim3>, block: Out<Dim3>, shared: Out<u64>, stream: Out<Handle>)
             => nothing kernel::pop_configuration;
        [__cudaGetKernel, cudaGetKernel]
            (kernel: Out<Handle>, function: Address) => nothing kernel::handle_of;
        [
            cudaLaunchKernel, cudaLaunchKernel_ptsz, __cudaLaunchKernel, __cudaLaunchKernel_ptsz,
            cudaLaunchCooperativeKernel, cudaLaunchCooperativeKernel_ptsz
        ] (function: Address, grid: Dim3, block: Dim3, params: Address, shared: u64, stream: Handle)
             => context kernel::launch;
        [cudaLaunchKernelExC, cudaLaunchKernelExC_ptsz]
            (config: In<Launch>, function: Address, params: Address)
             => context kernel::launch_with_config;
        [cudaFuncGetAttributes]
            (out: Out<KernelAttributes>, function: Address) => context kernel::attributes;
        [cudaFuncSetAttribute]
            (function: Address, attribute: u32, value: i32) => nothing kernel::set_attribute;
        [cudaFuncSetCacheConfig] (function: Address, config: u32) => nothing kernel::set_cache;
        [cudaOccupancyMaxActiveBlocksPerMultiprocessor]
            (blocks: Out<i32>, function: Address, threads: i32, shared: u64)
             => context kernel::occupancy;
        [cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags]
            (blocks: Out<i32>, function: Address, threads: i32, shared: u64, flags: u32)
             => context kernel::occupancy_with_flags;
    }
    cudart_12 {
        [cudaRuntimeGetVersion] (version: Out<i32>) => nothing version::of_runtime::<12090>;
        [cudaGetDriverEntryPoint, cudaGetDriverEntryPoint_ptsz]
            (name: Text, found: Out<Address>, flags: u64, status: Out<u32>)
             => driver version::entry_point::<12090>;
        [cudaGetDeviceProperties_v2]
            (out: Out<Untyped>, device: Ordinal) => driver properties::of_cuda_12;
        [cudaThreadSynchronize] () => context Driver::cuCtxSynchronize;
        [cudaEventElapsedTime_v2]
            (milliseconds: Out<f32>, start: Handle, end: Handle)
             => driver Driver::cuEventElapsedTime_v2;
        [cudaMemAdvise]
            (address: Address, size: u64, advice: u32, device: Ordinal)
             => context Driver::cuMemAdvise;
        [cudaMemPrefetchAsync, cudaMemPrefetchAsync_ptsz]
            (address: Address, size: u64, device: Ordinal, stream: Handle)
             => context Driver::cuMemPrefetchAsync;
        [cudaStreamGetCaptureInfo_v2, cudaStreamGetCaptureInfo_v2_ptsz]
            (stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
             nodes: Out<Address>, count: Out<usize>) => context Driver::cuStreamGetCaptureInfo_v2;
    }
    cudart_13 {
        [cudaRuntimeGetVersion] (version: Out<i32>) => nothing version::of_runtime::<13000>;
        [cudaGetDriverEntryPoint, cudaGetDriverEntryPoint_ptsz]
            (name: Text, found: Out<Address>, flags: u64, status: Out<u32>)
             => driver version::entry_point::<13000>;
        [cudaGetDeviceProperties]
            (out: Out<Untyped>, device: Ordinal) => driver properties::of_cuda_13;
        [cudaMemAdvise]
            (address: Address, size: u64, advice: u32, place: Location)
             => context Driver::cuMemAdvise_v2;
        [cudaMemPrefetchAsync, cudaMemPrefetchAsync_ptsz]
            (address: Address, size: u64, place: Location, flags: u32, stream: Handle)
             => context Driver::cuMemPrefetchAsync_v2;
        [cudaStreamGetCaptureInfo, cudaStreamGetCaptureInfo_ptsz]
            (stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>,
             nodes: Out<Address>, edges: Out<Address>, count: Out<usize>)
             => context Driver::cuStreamGetCaptureInfo_v3;
    }
    cublas {
        [cublasCreate_v2] (handle: Out<Handle>) => nothing blas::create;
        [cublasDestroy_v2] (handle: Option<Box<Modes>>) => nothing blas::destroy;
        [cublasGetStatusName, cublasGetStatusString] (status: u32) => nothing blas::status_name;
        [cublasSetWorkspace_v2]
            (handle: Handle, address: Address, size: u64) => nothing blas::set_workspace;
        [cublasSetStream_v2] (handle: Option<&Modes>, stream: Handle) => nothing blas::set_stream;
        [cublasGetStream_v2] (handle: Option<&Modes>, stream: Out<Handle>) => nothing blas::stream;
        [cublasSetMathMode] (handle: Option<&Modes>, mode: u32) => nothing blas::set_mode::<MATH>;
        [cublasGetMathMode] (handle: Option<&Modes>, mode: Out<u32>) => nothing blas::mode::<MATH>;
        [cublasSetPointerMode_v2]
            (handle: Option<&Modes>, mode: u32) => nothing blas::set_mode::<POINTER>;
        [cublasGetPointerMode_v2]
            (handle: Option<&Modes>, mode: Out<u32>) => nothing blas::mode::<POINTER>;
        [cublasSetAtomicsMode]
            (handle: Option<&Modes>, mode: u32) => nothing blas::set_mode::<ATOMICS>;
        [cublasGetAtomicsMode]
            (handle: Option<&Modes>, mode: Out<u32>) => nothing blas::mode::<ATOMICS>;
    }
    cublas_12 {
        [cublasGetVersion_v2] (handle: Handle, version: Out<i32>) => nothing blas::version::<120900>;
        [cublasGetCudartVersion] () => nothing version::number::<12090>;
    }
    cublas_13 {
        [cublasGetVersion_v2] (handle: Handle, version: Out<i32>) => nothing blas::version::<130100>;
        [cublasGetCudartVersion] () => nothing version::number::<13000>;
    }
    cublasLt {
        [
            cublasLtCreate, cublasLtMatmulDescCreate, cublasLtMatmulPreferenceCreate,
            cublasLtMatrixLayoutCreate, cublasLtMatrixTransformDescCreate
        ] (handle: Out<Handle>) => nothing blas::create;
        [
            cublasLtDestroy, cublasLtMatmulDescDestroy, cublasLtMatmulPreferenceDestroy,
            cublasLtMatrixLayoutDestroy, cublasLtMatrixTransformDescDestroy
        ] (handle: Option<Box<Modes>>) => nothing blas::destroy;
        [
            cublasLtMatmulDescSetAttribute, cublasLtMatmulPreferenceSetAttribute,
            cublasLtMatrixLayoutSetAttribute, cublasLtMatrixTransformDescSetAttribute,
            cublasLtMatmul, cublasLtMatrixTransform
        ] () => nothing blas::do_nothing;
        [cublasLtGetStatusName, cublasLtGetStatusString] (status: u32) => nothing blas::status_name;
        [cublasLtMatmulAlgoGetHeuristic]
            (handle: Handle, operation: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
             preference: Handle, capacity: i32, found: Out<Heuristic>, count: Out<i32>)
             => nothing blas::heuristic;
    }
    cublasLt_12 {
        [cublasLtGetVersion] () => nothing version::number::<120900>;
        [cublasLtGetCudartVersion] () => nothing version::number::<12090>;
    }
    cublasLt_13 {
        [cublasLtGetVersion] () => nothing version::number::<130100>;
        [cublasLtGetCudartVersion] () => nothing version::number::<13000>;
    }
    } };
}
