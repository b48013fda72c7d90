/* What the do-nothing driver, its NVML, the forwarder and the workload share. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define PAGE (2ull << 20)
#define CARD_BYTES (32ull << 40)
#define OUT_OF_MEMORY 2

typedef uint64_t Handle;

/* CUDA_MEM_ALLOC_NODE_PARAMS. */
typedef struct {
    int pool_properties[22];
    uint64_t access, access_count, size, address;
} AllocationNode;

/* The calls that the workload times: name, parameters, arguments. */
#define TIMED_CALLS(X)                                                                            \
    X(cuInit, (unsigned flags), (flags))                                                          \
    X(cuMemAlloc_v2, (Handle *block, size_t size), (block, size))                                 \
    X(cuMemFree_v2, (Handle block), (block))                                                      \
    X(cuMemAllocAsync, (Handle *block, size_t size, Handle stream), (block, size, stream))        \
    X(cuMemAllocFromPoolAsync, (Handle *block, size_t size, Handle pool, Handle stream),          \
      (block, size, pool, stream))                                                                \
    X(cuModuleLoadData, (Handle *module, const void *image), (module, image))                     \
    X(cuModuleUnload, (Handle module), (module))                                                  \
    X(cuMemFreeAsync, (Handle block, Handle stream), (block, stream))                             \
    X(cuMemCreate, (Handle *memory, size_t size, const void *properties, uint64_t flags),         \
      (memory, size, properties, flags))                                                          \
    X(cuMemRelease, (Handle memory), (memory))                                                    \
    X(cuMemMap, (Handle address, size_t size, size_t offset, Handle memory, uint64_t flags),      \
      (address, size, offset, memory, flags))                                                     \
    X(cuMemUnmap, (Handle address, size_t size), (address, size))                                 \
    X(cuMemSetAccess, (Handle address, size_t size, const void *access, size_t count),            \
      (address, size, access, count))                                                             \
    X(cuMemGetInfo_v2, (size_t *unused, size_t *total), (unused, total))                          \
    X(cuMemcpyDtoDAsync_v2, (Handle to, Handle from, size_t size, Handle stream),                 \
      (to, from, size, stream))                                                                   \
    X(cuStreamSynchronize, (Handle stream), (stream))                                             \
    X(cuGraphLaunch, (Handle graph, Handle stream), (graph, stream))                              \
    X(cuLaunchKernel,                                                                             \
      (Handle kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,            \
       unsigned bz, unsigned shared, Handle stream, void **parameters, void **extra),             \
      (kernel, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra))

#define DECLARE(name, parameters, arguments) int name parameters;
TIMED_CALLS(DECLARE)

/* The queries that a limiter may add to a steady path. Each is counted and timed by itself. */
#define QUERIES(X)                                                                                \
    X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuStreamGetCtx) X(cuStreamIsCapturing)                 \
    X(cuThreadExchangeStreamCaptureMode) X(cuDeviceGetMemPool) X(cuMemPoolGetAttribute)           \
    X(cuEventQuery)                                                                               \
    X(cuDeviceGetGraphMemAttribute) X(cuMemGetAllocationGranularity) X(cuMemGetInfo_v2)

#define ENUMERATE(name) QUERY_##name,
/* Every other call that the workload does not time is counted as one of the last two. */
enum { QUERIES(ENUMERATE) QUERY_other_cuda, QUERY_nvml, QUERY_KINDS };

extern __thread uint64_t bench_queries[QUERY_KINDS] __attribute__((tls_model("initial-exec")));
#define COUNT(name) (bench_queries[QUERY_##name]++)

/* What this process holds on the card, with its context. Other processes are not seen. */
uint64_t bench_held(void);

/* Set to make NVML list no process, as under WSL. */
extern int bench_hides_processes;
