/* A libcuda.so.1 that does next to no work: it hands out addresses, for one thread.
 *
 * A block's address tells its size, so there is no table to miss in. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "card.h"

#define CONTEXT_BYTES (256ull << 20)
#define POOL_CHUNK (32ull << 20)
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
    uint64_t live;
} Bin;

static Bin bins[REGIONS];
static unsigned context_references, regions_in_use;
static uint64_t pages_taken[REGIONS], pool_pages, created_pool_bytes, graph_bytes, large_bytes;
static Handle last_executable = 0x5700000000;
static AllocationNode allocation_node;
int bench_hides_processes;

static Handle current;
static unsigned capture_mode;
/* The stream is busy until it is synchronised. An event holds this count, when recorded. */
static uint64_t synchronisations;

static uint64_t round_up(uint64_t bytes, uint64_t unit) { return (bytes + unit - 1) & -unit; }
static unsigned region_for(size_t size) { return size <= 512 ? 1 : 56 - __builtin_clzll(size - 1); }
static uint64_t block_size(unsigned region) { return 256ull << region % FIRST_POOLED; }
static uint64_t pool_reserve(void) { return round_up(pool_pages * PAGE, POOL_CHUNK); }

static Handle new_page(unsigned region) {
    regions_in_use |= 1u << region;
    return ((Handle)region << REGION_BITS) + pages_taken[region]++ * PAGE;
}

static int take(Handle *block, unsigned region) {
    Bin *bin = &bins[region];
    bin->live++;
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
    if (size > CARD_BYTES - bench_held() || large_bytes) return OUT_OF_MEMORY;
    large_bytes = size;
    *block = (Handle)LARGE << REGION_BITS;
    return 0;
}

static int give_back(Handle block) {
    unsigned region = block >> REGION_BITS;
    if (region == LARGE) {
        large_bytes = 0;
        return 0;
    }
    Bin *bin = &bins[region];
    bin->live--;
    if (bin->recycled_count < MAX_RECYCLED) bin->recycled[bin->recycled_count++] = block;
    return 0;
}

uint64_t bench_held(void) {
    uint64_t held = (context_references ? CONTEXT_BYTES : 0) + pool_reserve() + large_bytes;
    held += created_pool_bytes + graph_bytes;
    for (unsigned left = regions_in_use % (1u << FIRST_POOLED); left; left &= left - 1) {
        unsigned region = __builtin_ctz(left);
        held += round_up(bins[region].live * block_size(region), PAGE);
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

/* A function that has an effect, and succeeds. */
#define ANSWER(name, parameters, ...)                                                             \
    int name parameters {                                                                         \
        __VA_ARGS__;                                                                              \
        return 0;                                                                                 \
    }

ANSWER(cuCtxGetCurrent, (Handle *context), *context = current)
ANSWER(cuCtxGetDevice, (int *device), *device = 0)
ANSWER(cuStreamGetCtx, (Handle stream, Handle *context), *context = CONTEXT)
ANSWER(cuStreamIsCapturing, (Handle stream, unsigned *status), *status = 0)
ANSWER(cuThreadExchangeStreamCaptureMode, (unsigned *mode), unsigned old = capture_mode;
      capture_mode = *mode; *mode = old)
ANSWER(cuDeviceGetMemPool, (Handle *pool, int device), *pool = POOL)
ANSWER(cuMemPoolGetAttribute, (Handle pool, int attribute, uint64_t *value),
      if (attribute > LAST_POOL_ATTRIBUTE) return INVALID_VALUE;
      *value = pool == POOL ? pool_reserve() : *(uint64_t *)pool)
ANSWER(cuDeviceGetGraphMemAttribute, (int device, int attribute, uint64_t *value),
      *value = attribute == GRAPH_RESERVED ? graph_bytes : 0)
ANSWER(cuMemGetAllocationGranularity, (size_t *bytes, const void *properties, int option),
      *bytes = PAGE)
ANSWER(cuMemGetInfo_v2, (size_t *unused, size_t *total), *unused = CARD_BYTES - bench_held();
      *total = CARD_BYTES)

int cuEventQuery(uint64_t *event) {
    return *event == synchronisations ? NOT_READY : 0;
}

ANSWER(cuDriverGetVersion, (int *version), *version = 12090)
ANSWER(cuDeviceGetCount, (int *count), *count = 1)
ANSWER(cuDeviceGet, (int *device, int ordinal), *device = ordinal)
ANSWER(cuDeviceGetUuid, (char *uuid, int device), memset(uuid, 0xbe, 16))
ANSWER(cuDeviceGetUuid_v2, (char *uuid, int device), memset(uuid, 0xbe, 16))
ANSWER(cuDeviceGetName, (char *name, int length, int device), snprintf(name, length, "Do-nothing"))
/* It can do everything, but attribute 18 would make it a card that shares the machine's memory. */
ANSWER(cuDeviceGetAttribute, (int *value, int attribute, int device), *value = attribute != 18)
ANSWER(cuDeviceTotalMem_v2, (size_t *bytes, int device), *bytes = CARD_BYTES)
ANSWER(cuDevicePrimaryCtxRetain, (Handle *context, int device), context_references++;
      *context = CONTEXT)
ANSWER(cuDevicePrimaryCtxRelease_v2, (int device), context_references--)
ANSWER(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active), *flags = 0;
      *active = context_references > 0)
ANSWER(cuCtxSetCurrent, (Handle context), current = context)
ANSWER(cuCtxPushCurrent_v2, (Handle context), current = context)
ANSWER(cuCtxPopCurrent_v2, (Handle *context), *context = current; current = 0)
ANSWER(cuCtxSynchronize, (void), synchronisations++)
ANSWER(cuStreamQuery, (Handle stream), )
ANSWER(cuStreamCreate, (Handle *stream, unsigned flags), *stream = STREAM)
ANSWER(cuDeviceGetDefaultMemPool, (Handle *pool, int device), *pool = POOL)
ANSWER(cuEventCreate, (uint64_t **event, unsigned flags), *event = malloc(sizeof **event))
ANSWER(cuEventRecord, (uint64_t *event, Handle stream), *event = synchronisations)
ANSWER(cuEventDestroy_v2, (uint64_t *event), free(event))
ANSWER(cuMemPoolCreate, (uint64_t **pool, const void *properties), *pool = calloc(1, sizeof **pool))
ANSWER(cuMemPoolTrimTo, (Handle pool, size_t keep), )
ANSWER(cuMemAddressReserve, (Handle *address, size_t size, size_t alignment, Handle at, uint64_t flags),
      *address = new_page(RESERVED))
/* There is one graph, with at most one node. */
ANSWER(cuGraphCreate, (Handle *graph, unsigned flags), *graph = GRAPH)
ANSWER(cuGraphAddMemAllocNode,
      (Handle *node, Handle graph, const Handle *after, size_t count, AllocationNode *parameters),
      *node = graph + 64; allocation_node = *parameters)
ANSWER(cuGraphInstantiateWithFlags, (Handle *launchable, Handle graph, uint64_t flags),
      *launchable = (last_executable += 64) | (allocation_node.size ? ALLOCATES : 0))
ANSWER(cuGraphGetNodes, (Handle graph, Handle *nodes, size_t *count), *count = allocation_node.size > 0;
      if (nodes && *count) *nodes = graph + 64)
ANSWER(cuGraphNodeGetType, (Handle node, unsigned *type), *type = ALLOCATION_NODE)
ANSWER(cuGraphMemAllocNodeGetParams, (Handle node, AllocationNode *parameters),
      *parameters = allocation_node)
ANSWER(cuDeviceGraphMemTrim, (int device), )
