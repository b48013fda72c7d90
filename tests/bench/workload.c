/* One sample: repeats a step for a while, and prints a line of JSON for each thread.
 *
 *     workload STEP SIZE LIVE THREADS PROCESSES MILLISECONDS LIMIT IDLE_PROGRAM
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
int cuGraphInstantiateWithFlags(Handle *launchable, Handle graph, uint64_t flags);

#define CHECK(call)                                                                               \
    do {                                                                                          \
        int code = (call);                                                                        \
        if (__builtin_expect(code, 0)) fprintf(stderr, "%s gave %d\n", #call, code), _exit(1);    \
    } while (0)

/* CUmemAllocationProp and CUmemAccessDesc, for device 0. */
static const _Alignas(8) int ON_DEVICE[8] = {1, 0, 1, 0}, READ_WRITE[3] = {1, 0, 3};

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
} Step;

static const Step *step;
static uint64_t size, live, limit;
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
#define BLOCK_LOOPS(kind)                                                                         \
    LOOP(churn_##kind, Handle block; allocate_##kind(worker, &block); free_##kind(worker, block)) \
    LOOP(replace_##kind, Handle *block = random_block(worker); free_##kind(worker, *block);       \
         allocate_##kind(worker, block))

BLOCK_LOOPS(plain)
BLOCK_LOOPS(async)
BLOCK_LOOPS(vmm)
LOOP(churn_mapped, Handle block; allocate_vmm(worker, &block); map_and_unmap(worker, block);
     free_vmm(worker, block))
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
    STEP(synchronise),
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
    Handle block;
    size_t unused, total;
    CHECK(cuMemGetInfo_v2(&unused, &total));
    int result = cuMemAlloc_v2(&block, limit - live * size + PAGE);
    if (!result) CHECK(cuMemFree_v2(block));
    return result == OUT_OF_MEMORY && total == limit;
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

static void run_process(unsigned threads) {
    Handle block;
    double start = now(CLOCK_MONOTONIC);
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAlloc_v2(&block, PAGE));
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
    CHECK(count != 9);
    for (size_t index = 0; index < sizeof STEPS / sizeof *STEPS; index++)
        if (!strcmp(STEPS[index].name, arguments[1])) step = &STEPS[index];
    CHECK(!step);
    size = atoll(arguments[2]), live = atoll(arguments[3]), limit = atoll(arguments[7]);
    unsigned threads = atoi(arguments[4]), processes = atoi(arguments[5]);
    duration_ns = atof(arguments[6]) * 1e6;
    idle_program = arguments[8];
    CHECK(!(c_library = dlopen("libc.so.6", RTLD_NOW)));
    make_barrier(threads * processes);

    if (processes == 1) return run_process(threads), 0;
    for (unsigned index = 0; index < processes; index++) {
        pid_t child = fork();
        CHECK(child < 0);
        /* If one fails, the others must not wait at the barrier for ever. */
        if (!child) return prctl(PR_SET_PDEATHSIG, SIGKILL), run_process(threads), 0;
    }
    for (int status; wait(&status) > 0;) CHECK(status);
}
