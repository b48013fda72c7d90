/* A libcuda.so.1 that does next to no work: it hands out addresses, and counts queries.
 *
 * Threads share nothing on the steady path, so any contention is the limiter's. A block must be
 * freed by the thread that made it. Its address tells its size, so there is no table to miss in. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define CONTEXT_BYTES (256ull << 20)
#define POOL_CHUNK (32ull << 20)
#define MAX_THREADS 64
#define MAX_RECYCLED 16384
#define MODULE_BYTES (64 << 10)

enum { CONTEXT = 0x5600001000, STREAM = 0x5600002000, POOL = 0x5600003000, GRAPH = 0x5600004000 };
enum { NOT_READY = 600, ALLOCATION_NODE = 10, GRAPH_RESERVED = 2 };

/* Set in the handle of an executable graph that has an allocation node. */
#define ALLOCATES 8

/* The address space is cut into regions: one for each power of two from 512 B to a page, the same
 * again for pools, one for reserved addresses and one for a single larger block. */
enum { REGION_BITS = 42, FIRST_POOLED = 16, RESERVED = 30, LARGE = 31, REGIONS };

typedef struct {
    Handle next, *recycled;
    unsigned recycled_count;
    _Atomic uint64_t live;
} Bin;

typedef struct {
    _Alignas(128) Bin bins[REGIONS];
} Arena;

static Arena arenas[MAX_THREADS];
static atomic_uint arena_count, context_references, regions_in_use;
static _Atomic uint64_t pages_taken[REGIONS], pool_pages, created_pool_bytes, graph_bytes, large_bytes;
static _Atomic Handle last_executable = 0x5700000000;
static AllocationNode allocation_node;
int bench_hides_processes;

__thread uint64_t bench_queries[QUERY_KINDS];
static __thread Arena *arena;
static __thread Handle current;
static __thread unsigned capture_mode;
/* A thread's stream is busy until it is synchronised. An event holds this count, when recorded. */
static __thread uint64_t synchronisations;

static uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) & -unit; }
static unsigned region_for(size_t size) { return size <= 512 ? 1 : 56 - __builtin_clzll(size - 1); }
static uint64_t block_size(unsigned region) { return 256ull << region % FIRST_POOLED; }
static uint64_t pool_reserve(void) { return round_up(pool_pages * PAGE, POOL_CHUNK); }

static void add_live(Bin *bin, int blocks) {
    uint64_t live = atomic_load_explicit(&bin->live, memory_order_relaxed);
    atomic_store_explicit(&bin->live, live + blocks, memory_order_relaxed);
}

static Handle new_page(unsigned region) {
    regions_in_use |= 1u << region;
    return ((Handle)region << REGION_BITS) + pages_taken[region]++ * PAGE;
}

static int take(Handle *block, unsigned region) {
    if (!arena) {
        unsigned index = arena_count++;
        if (index >= MAX_THREADS) __builtin_trap();
        arena = &arenas[index];
    }
    Bin *bin = &arena->bins[region];
    add_live(bin, 1);
    if (bin->recycled_count) {
        *block = bin->recycled[--bin->recycled_count];
        return 0;
    }
    if (!bin->recycled) bin->recycled = malloc(MAX_RECYCLED * sizeof(Handle));
    if (bin->next % PAGE == 0) {
        bin->next = new_page(region);
        pool_pages += region > FIRST_POOLED;
    }
    *block = bin->next;
    bin->next += block_size(region);
    return 0;
}

static int take_large(Handle *block, size_t size) {
    uint64_t none = 0;
    if (size > CARD_BYTES - bench_held() || !atomic_compare_exchange_strong(&large_bytes, &none, size))
        return OUT_OF_MEMORY;
    *block = (Handle)LARGE << REGION_BITS;
    return 0;
}

static int give_back(Handle block) {
    unsigned region = block >> REGION_BITS;
    if (region == LARGE) {
        large_bytes = 0;
        return 0;
    }
    Bin *bin = &arena->bins[region];
    add_live(bin, -1);
    if (bin->recycled_count < MAX_RECYCLED) bin->recycled[bin->recycled_count++] = block;
    return 0;
}

uint64_t bench_held(void) {
    uint64_t held = (context_references ? CONTEXT_BYTES : 0) + pool_reserve() + large_bytes;
    held += created_pool_bytes + graph_bytes;
    for (unsigned left = regions_in_use % (1u << FIRST_POOLED); left; left &= left - 1) {
        unsigned region = __builtin_ctz(left);
        for (unsigned index = 0; index < arena_count; index++)
            held += round_up(arenas[index].bins[region].live * block_size(region), PAGE);
    }
    return held;
}

int cuMemAlloc_v2(Handle *block, size_t size) {
    return size > PAGE ? take_large(block, size) : take(block, region_for(size));
}
int cuMemAllocAsync(Handle *block, size_t size, Handle stream) {
    return size > PAGE ? OUT_OF_MEMORY : take(block, FIRST_POOLED + region_for(size));
}
/* A created pool's handle points to its reserve: one chunk, from its first block on. */
int cuMemAllocFromPoolAsync(Handle *block, size_t size, Handle pool, Handle stream) {
    if (pool == POOL || size != block_size(FIRST_POOLED)) return OUT_OF_MEMORY;
    if (!*(uint64_t *)pool) created_pool_bytes += *(uint64_t *)pool = POOL_CHUNK;
    return take(block, FIRST_POOLED);
}
int cuModuleLoadData(Handle *module, const void *image) { return take(module, region_for(MODULE_BYTES)); }
int cuModuleUnload(Handle module) { return give_back(module); }
int cuMemCreate(Handle *memory, size_t size, const void *properties, uint64_t flags) {
    return size != PAGE ? OUT_OF_MEMORY : take(memory, region_for(size));
}
int cuMemFree_v2(Handle block) { return give_back(block); }
int cuMemFreeAsync(Handle block, Handle stream) { return give_back(block); }
int cuMemRelease(Handle memory) { return give_back(memory); }

int cuInit(unsigned flags) { return 0; }
int cuMemMap(Handle address, size_t size, size_t offset, Handle memory, uint64_t flags) { return 0; }
int cuMemUnmap(Handle address, size_t size) { return 0; }
int cuMemSetAccess(Handle address, size_t size, const void *access, size_t count) { return 0; }
int cuMemcpyDtoDAsync_v2(Handle to, Handle from, size_t size, Handle stream) { return 0; }
int cuStreamSynchronize(Handle stream) { return synchronisations++, 0; }
int cuGraphLaunch(Handle graph, Handle stream) {
    if (graph & ALLOCATES && !graph_bytes) graph_bytes = allocation_node.size;
    return 0;
}
int cuLaunchKernel(Handle kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Handle stream, void **parameters, void **extra) {
    return 0;
}

enum { INVALID_VALUE = 1, LAST_POOL_ATTRIBUTE = 8 };

/* A function that is counted, has an effect, and succeeds. */
#define ANSWER(counter, name, parameters, ...)                                                    \
    int name parameters {                                                                         \
        COUNT(counter);                                                                           \
        __VA_ARGS__;                                                                              \
        return 0;                                                                                 \
    }
#define QUERY(name, ...) ANSWER(name, name, __VA_ARGS__)
#define OTHER(...) ANSWER(other_cuda, __VA_ARGS__)

QUERY(cuCtxGetCurrent, (Handle *context), *context = current)
QUERY(cuCtxGetDevice, (int *device), *device = 0)
QUERY(cuStreamGetCtx, (Handle stream, Handle *context), *context = CONTEXT)
QUERY(cuStreamIsCapturing, (Handle stream, unsigned *status), *status = 0)
QUERY(cuThreadExchangeStreamCaptureMode, (unsigned *mode), unsigned old = capture_mode;
      capture_mode = *mode; *mode = old)
QUERY(cuDeviceGetMemPool, (Handle *pool, int device), *pool = POOL)
QUERY(cuMemPoolGetAttribute, (Handle pool, int attribute, uint64_t *value),
      if (attribute > LAST_POOL_ATTRIBUTE) return INVALID_VALUE;
      *value = pool == POOL ? pool_reserve() : *(uint64_t *)pool)
QUERY(cuDeviceGetGraphMemAttribute, (int device, int attribute, uint64_t *value),
      *value = attribute == GRAPH_RESERVED ? graph_bytes : 0)
QUERY(cuMemGetAllocationGranularity, (size_t *bytes, const void *properties, int option),
      *bytes = PAGE)
QUERY(cuMemGetInfo_v2, (size_t *unused, size_t *total), *unused = CARD_BYTES - bench_held();
      *total = CARD_BYTES)

int cuEventQuery(uint64_t *event) {
    COUNT(cuEventQuery);
    return *event == synchronisations ? NOT_READY : 0;
}

OTHER(cuDriverGetVersion, (int *version), *version = 12090)
OTHER(cuDeviceGetCount, (int *count), *count = 1)
OTHER(cuDeviceGet, (int *device, int ordinal), *device = ordinal)
OTHER(cuDeviceGetUuid, (char *uuid, int device), memset(uuid, 0xbe, 16))
OTHER(cuDeviceGetUuid_v2, (char *uuid, int device), memset(uuid, 0xbe, 16))
OTHER(cuDeviceGetName, (char *name, int length, int device), snprintf(name, length, "Do-nothing"))
OTHER(cuDeviceGetAttribute, (int *value, int attribute, int device), *value = 1)
OTHER(cuDeviceTotalMem_v2, (size_t *bytes, int device), *bytes = CARD_BYTES)
OTHER(cuDevicePrimaryCtxRetain, (Handle *context, int device), context_references++;
      *context = CONTEXT)
OTHER(cuDevicePrimaryCtxRelease_v2, (int device), context_references--)
OTHER(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), *flags = 0;
      *active = context_references > 0)
OTHER(cuCtxSetCurrent, (Handle context), current = context)
OTHER(cuCtxPushCurrent_v2, (Handle context), current = context)
OTHER(cuCtxPopCurrent_v2, (Handle *context), *context = current; current = 0)
OTHER(cuCtxSynchronize, (void), synchronisations++)
OTHER(cuStreamQuery, (Handle stream), )
OTHER(cuStreamCreate, (Handle *stream, unsigned flags), *stream = STREAM)
OTHER(cuDeviceGetDefaultMemPool, (Handle *pool, int device), *pool = POOL)
OTHER(cuEventCreate, (uint64_t **event, unsigned flags), *event = malloc(sizeof **event))
OTHER(cuEventRecord, (uint64_t *event, Handle stream), *event = synchronisations)
OTHER(cuEventDestroy_v2, (uint64_t *event), free(event))
OTHER(cuMemPoolCreate, (uint64_t **pool, const void *properties), *pool = calloc(1, sizeof **pool))
OTHER(cuMemPoolTrimTo, (Handle pool, size_t keep), )
OTHER(cuMemAddressReserve, (Handle *address, size_t size, size_t alignment, Handle at, uint64_t flags),
      *address = new_page(RESERVED))
/* There is one graph, with at most one node. */
OTHER(cuGraphCreate, (Handle *graph, unsigned flags), *graph = GRAPH)
OTHER(cuGraphAddMemAllocNode,
      (Handle *node, Handle graph, const Handle *after, size_t count, AllocationNode *parameters),
      *node = graph + 64; allocation_node = *parameters)
OTHER(cuGraphInstantiateWithFlags, (Handle *launchable, Handle graph, uint64_t flags),
      *launchable = (last_executable += 64) | (allocation_node.size ? ALLOCATES : 0))
OTHER(cuGraphGetNodes, (Handle graph, Handle *nodes, size_t *count), *count = allocation_node.size > 0;
      if (nodes && *count) *nodes = graph + 64)
OTHER(cuGraphNodeGetType, (Handle node, unsigned *type), *type = ALLOCATION_NODE)
OTHER(cuGraphMemAllocNodeGetParams, (Handle node, AllocationNode *parameters),
      *parameters = allocation_node)
OTHER(cuDeviceGraphMemTrim, (int device), )
