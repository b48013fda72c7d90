/* One sample: repeats a step for a while, and prints a line of JSON for each thread.
 *
 *     workload STEP SIZE LIVE THREADS PROCESSES IDLE_MEMBERS MILLISECONDS LIMIT IDLE_PROGRAM
 *
 * Afterwards each thread asks for a page more than LIMIT leaves, and says whether it was refused. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "card.h"

int cuDevicePrimaryCtxRetain(Handle *context, int device);
int cuCtxSetCurrent(Handle context);
int cuStreamCreate(Handle *stream, unsigned flags);
int cuMemAddressReserve(Handle *address, size_t size, size_t alignment, Handle at, uint64_t flags);
int cuGraphCreate(Handle *graph, unsigned flags);
int cuMemPoolCreate(Handle *pool, const void *properties);
int cuGraphAddMemAllocNode(Handle *node, Handle graph, const Handle *after, size_t count, AllocationNode *);
int cuGraphInstantiateWithFlags(Handle *launchable, Handle graph, uint64_t flags);

#define CHECK(call)                                                                               \
    do {                                                                                          \
        int code = (call);                                                                        \
        if (__builtin_expect(code, 0)) fprintf(stderr, "%s gave %d\n", #call, code), _exit(1);    \
    } while (0)

#define HELD_BY_AN_IDLE_MEMBER (1ull << 30)

/* CUmemAllocationProp or CUmemPoolProps, and CUmemAccessDesc, for device 0. */
static const _Alignas(8) int ON_DEVICE[22] = {1, 0, 1, 0}, READ_WRITE[3] = {1, 0, 3};

typedef struct {
    Handle stream, graph, address, *blocks;
    uint64_t random;
} Worker;

typedef struct {
    const char *name;
    void (*repeat)(Worker *, uint64_t times);
    void (*allocate)(Worker *, Handle *);
    /* The function that is timed, where the step is a single call. */
    void *function;
    bool hides_processes;
} Step;

static const Step *step;
static uint64_t size, live, limit, idle_members;
static double duration_ns, first_allocation_ns;
static char *idle_program;
static void *c_library;
static Handle context;
static pthread_barrier_t *barrier;

static void allocate_plain(Worker *worker, Handle *block) { CHECK(cuMemAlloc_v2(block, size)); }
static void free_plain(Worker *worker, Handle block) { CHECK(cuMemFree_v2(block)); }
static void allocate_async(Worker *worker, Handle *block) { CHECK(cuMemAllocAsync(block, size, worker->stream)); }
static void free_async(Worker *worker, Handle block) { CHECK(cuMemFreeAsync(block, worker->stream)); }
static void allocate_vmm(Worker *worker, Handle *block) { CHECK(cuMemCreate(block, size, ON_DEVICE, 0)); }
static void free_vmm(Worker *worker, Handle block) { CHECK(cuMemRelease(block)); }

static void map_and_unmap(Worker *worker, Handle block) {
    CHECK(cuMemMap(worker->address, size, 0, block, 0));
    CHECK(cuMemSetAccess(worker->address, size, READ_WRITE, 1));
    CHECK(cuMemUnmap(worker->address, size));
}

static void allocate_module(Worker *worker, Handle *module) { CHECK(cuModuleLoadData(module, "")); }
static void free_module(Worker *worker, Handle module) { CHECK(cuModuleUnload(module)); }

/* Memory that only its mapping keeps alive. The block is an address, which is reserved once. */
static void allocate_mapping(Worker *worker, Handle *address) {
    Handle memory;
    if (!*address) CHECK(cuMemAddressReserve(address, size, 0, 0, 0));
    allocate_vmm(worker, &memory);
    CHECK(cuMemMap(*address, size, 0, memory, 0));
    CHECK(cuMemSetAccess(*address, size, READ_WRITE, 1));
    free_vmm(worker, memory);
}
static void free_mapping(Worker *worker, Handle address) { CHECK(cuMemUnmap(address, size)); }

static Handle block_from(Worker *worker, Handle pool) {
    Handle block;
    CHECK(cuMemAllocFromPoolAsync(&block, size, pool, worker->stream));
    return block;
}

static void allocate_pool(Worker *worker, Handle *pool) {
    CHECK(cuMemPoolCreate(pool, ON_DEVICE));
    block_from(worker, *pool);
}

static void allocate_graph(Worker *worker, Handle *launchable) {
    Handle graph, node;
    AllocationNode parameters = {.size = size};
    memcpy(parameters.pool_properties, ON_DEVICE, sizeof ON_DEVICE);
    CHECK(cuGraphCreate(&graph, 0));
    CHECK(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &parameters));
    CHECK(cuGraphInstantiateWithFlags(launchable, graph, 0));
}

/* The stream is busy throughout, so every free is still waiting when the next one comes. */
static void queue_every_free(Worker *worker) {
    for (uint64_t index = 0; index < live; index++) free_async(worker, worker->blocks[index]);
    CHECK(cuStreamSynchronize(worker->stream));
    for (uint64_t index = 0; index < live; index++) allocate_plain(worker, &worker->blocks[index]);
}

static bool is_refused(uint64_t bytes) {
    Handle block;
    int result = cuMemAlloc_v2(&block, bytes);
    if (!result) CHECK(cuMemFree_v2(block));
    return result == OUT_OF_MEMORY;
}

/* In a group it would fit but for the other members, so the limiter must see whether they live. */
static void ask_for_too_much(void) {
    if (idle_members) CHECK(!is_refused(limit - HELD_BY_AN_IDLE_MEMBER));
    else is_refused(limit + PAGE);
}

static Handle *random_block(Worker *worker) {
    worker->random = worker->random * 6364136223846793005 + 1442695040888963407;
    return &worker->blocks[(worker->random >> 32) * live >> 32];
}

static void start_idle_program(void) {
    pid_t child;
    int status;
    CHECK(posix_spawn(&child, idle_program, NULL, NULL, (char *[]){idle_program, NULL}, environ));
    CHECK(waitpid(child, &status, 0) != child || status);
}

#define LOOP(name, ...)                                                                           \
    static void name(Worker *worker, uint64_t times) {                                            \
        while (times--) { __VA_ARGS__; }                                                          \
    }
#define REPLACE_LOOP(kind)                                                                        \
    LOOP(replace_##kind, Handle *block = random_block(worker); free_##kind(worker, *block);       \
         allocate_##kind(worker, block))
#define BLOCK_LOOPS(kind)                                                                         \
    LOOP(churn_##kind, Handle block; allocate_##kind(worker, &block); free_##kind(worker, block)) \
    REPLACE_LOOP(kind)

BLOCK_LOOPS(plain)
BLOCK_LOOPS(async)
BLOCK_LOOPS(vmm)
LOOP(churn_mapped, Handle block; allocate_vmm(worker, &block); map_and_unmap(worker, block);
     free_vmm(worker, block))
REPLACE_LOOP(mapping)
REPLACE_LOOP(module)
LOOP(queue_frees, queue_every_free(worker))
LOOP(churn_in_pools, free_async(worker, block_from(worker, *random_block(worker))))
LOOP(launch_graphs, CHECK(cuGraphLaunch(*random_block(worker), worker->stream)))
LOOP(refuse, ask_for_too_much())
LOOP(get_info, size_t unused, total; CHECK(cuMemGetInfo_v2(&unused, &total)))
LOOP(launch_kernel, CHECK(cuLaunchKernel(1, 1, 1, 1, 32, 1, 1, 0, worker->stream, NULL, NULL)))
LOOP(launch_graph, CHECK(cuGraphLaunch(worker->graph, worker->stream)))
LOOP(synchronise, CHECK(cuStreamSynchronize(worker->stream)))
LOOP(copy, CHECK(cuMemcpyDtoDAsync_v2(worker->address, worker->address + 8, 8, worker->stream)))
LOOP(look_up, CHECK(!dlsym(c_library, "getpid")))
LOOP(look_up_default, CHECK(!dlsym(RTLD_DEFAULT, "getpid")))
LOOP(start_process, start_idle_program())

#define STEP(name, ...) {#name, name, __VA_ARGS__}
#define BLOCK_STEPS(kind) STEP(churn_##kind, allocate_##kind), STEP(replace_##kind, allocate_##kind)
static const Step STEPS[] = {
    BLOCK_STEPS(plain), BLOCK_STEPS(async), BLOCK_STEPS(vmm), STEP(churn_mapped, allocate_vmm),
    STEP(get_info), STEP(launch_graph), STEP(look_up), STEP(look_up_default), STEP(start_process),
    STEP(synchronise, allocate_pool), STEP(churn_in_pools, allocate_pool), STEP(refuse),
    STEP(replace_mapping, allocate_mapping), STEP(queue_frees, allocate_plain),
    STEP(replace_module, allocate_module, .hides_processes = true), STEP(launch_graphs, allocate_graph),
    STEP(launch_kernel, .function = cuLaunchKernel), STEP(copy, .function = cuMemcpyDtoDAsync_v2),
};

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static double cpu_time(void) {
    struct rusage children;
    getrusage(RUSAGE_CHILDREN, &children);
    struct timeval user = children.ru_utime, system = children.ru_stime;
    return now(CLOCK_THREAD_CPUTIME_ID) + (user.tv_sec + system.tv_sec) * 1e9 +
           (user.tv_usec + system.tv_usec) * 1e3;
}

static long resident_bytes(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(!file || fscanf(file, "%*d %ld", &pages) != 1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE);
}

/* Batches grow until reading the clock between them costs nothing to speak of. */
static uint64_t repeat_for(Worker *worker, double nanoseconds) {
    uint64_t done = 0, batch = 1;
    for (double time = now(CLOCK_MONOTONIC), end = time + nanoseconds; time < end;) {
        double before = time;
        step->repeat(worker, batch);
        done += batch;
        time = now(CLOCK_MONOTONIC);
        if (time - before < 200e3) batch *= 2;
    }
    return done;
}

/* Makes the live blocks, and returns by how much the process grew. */
static long fill(Worker *worker) {
    if (!live) return 0;
    worker->blocks = mmap(NULL, live * sizeof(Handle), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    CHECK(worker->blocks == MAP_FAILED);
    step->allocate(worker, &worker->blocks[0]);
    /* The first reading pages in the code that reads. */
    resident_bytes();
    long before = resident_bytes();
    for (uint64_t index = 1; index < live; index++) step->allocate(worker, &worker->blocks[index]);
    return resident_bytes() - before;
}

static bool is_capped(void) {
    size_t unused, total;
    CHECK(cuMemGetInfo_v2(&unused, &total));
    bool idle_members_count = total - unused >= idle_members * HELD_BY_AN_IDLE_MEMBER;
    /* Graphs share their memory. */
    uint64_t held = step->allocate == allocate_graph ? size : live * size;
    return is_refused(limit - held + PAGE) && total == limit && idle_members_count;
}

static bool is_in_driver(void *function) {
    Dl_info found;
    return function && dladdr(function, &found) && strstr(found.dli_fname, "/libcuda.so");
}

static void *work(void *unused) {
    Worker worker = {.random = 1};
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&worker.stream, 1));
    CHECK(cuMemAddressReserve(&worker.address, PAGE, 0, 0, 0));
    CHECK(cuGraphCreate(&worker.graph, 0));
    CHECK(cuGraphInstantiateWithFlags(&worker.graph, worker.graph, 0));
    long grown = fill(&worker);
    repeat_for(&worker, duration_ns / 20);

    pthread_barrier_wait(barrier);
    uint64_t queries[QUERY_KINDS];
    memset(bench_queries, 0, sizeof queries);
    double cpu = cpu_time(), wall = now(CLOCK_MONOTONIC);
    uint64_t steps = repeat_for(&worker, duration_ns);
    wall = now(CLOCK_MONOTONIC) - wall, cpu = cpu_time() - cpu;
    memcpy(queries, bench_queries, sizeof queries);
    pthread_barrier_wait(barrier);

    flockfile(stdout);
    printf("{\"steps\": %lu, \"wall_ns\": %.0f, \"cpu_ns\": %.0f, \"first_allocation_ns\": %.0f, "
           "\"grown_bytes\": %ld, \"capped\": %d, \"direct\": %d, \"queries\": {",
           steps, wall, cpu, first_allocation_ns, grown, is_capped(), is_in_driver(step->function));
#define PRINT(name) printf("\"%s\": %lu, ", #name, queries[QUERY_##name]);
    QUERIES(PRINT)
    printf("\"other CUDA\": %lu, \"NVML\": %lu}}\n", queries[QUERY_other_cuda], queries[QUERY_nvml]);
    fflush(stdout);
    funlockfile(stdout);
    return NULL;
}

static Handle first_block(uint64_t bytes) {
    Handle block;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAlloc_v2(&block, bytes));
    return block;
}

/* Returns once it holds its block, which it does until we end. */
static void start_idle_member(void) {
    int ready[2];
    CHECK(pipe(ready));
    pid_t child = fork();
    CHECK(child < 0);
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        first_block(HELD_BY_AN_IDLE_MEMBER);
        CHECK(write(ready[1], "", 1) != 1);
        for (;;) pause();
    }
    close(ready[1]);
    CHECK(read(ready[0], &(char){0}, 1) != 1);
    close(ready[0]);
}

static void run_process(unsigned threads) {
    double start = now(CLOCK_MONOTONIC);
    Handle block = first_block(PAGE);
    first_allocation_ns = now(CLOCK_MONOTONIC) - start;
    CHECK(cuMemFree_v2(block));

    /* Even one worker gets a thread: CUDA programs have several, and glibc's locks know it. */
    pthread_t workers[threads];
    for (unsigned index = 0; index < threads; index++) CHECK(pthread_create(&workers[index], NULL, work, NULL));
    for (unsigned index = 0; index < threads; index++) CHECK(pthread_join(workers[index], NULL));
}

static void make_barrier(unsigned workers) {
    pthread_barrierattr_t shared;
    barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(barrier == MAP_FAILED);
    CHECK(pthread_barrierattr_init(&shared));
    CHECK(pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED));
    CHECK(pthread_barrier_init(barrier, &shared, workers));
}

int main(int count, char **arguments) {
    CHECK(count != 10);
    for (size_t index = 0; index < sizeof STEPS / sizeof *STEPS; index++)
        if (!strcmp(STEPS[index].name, arguments[1])) step = &STEPS[index];
    CHECK(!step);
    size = atoll(arguments[2]), live = atoll(arguments[3]), limit = atoll(arguments[8]);
    unsigned threads = atoi(arguments[4]), processes = atoi(arguments[5]);
    duration_ns = atof(arguments[7]) * 1e6;
    idle_program = arguments[9], idle_members = atoll(arguments[6]);
    bench_hides_processes = step->hides_processes;
    CHECK(!(c_library = dlopen("libc.so.6", RTLD_NOW)));
    make_barrier(threads * processes);
    for (uint64_t index = 0; index < idle_members; index++) start_idle_member();

    if (processes == 1) return run_process(threads), 0;
    for (unsigned index = 0; index < processes; index++) {
        pid_t child = fork();
        CHECK(child < 0);
        /* If one fails, the others must not wait at the barrier for ever. */
        if (!child) return prctl(PR_SET_PDEATHSIG, SIGKILL), run_process(threads), 0;
    }
    for (int status; wait(&status) > 0;) CHECK(status);
}
