/* Uses vramcap's C API where it is there, and runs all the same where it is not.
 *
 *   cc main.c -I ../../include -I /usr/local/cuda/include -lcuda -ldl -o example
 *   vramcap run --limit 4GiB -- ./example
 */
#include <cuda.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <vramcap.h>

static void check(CUresult result) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "CUDA error %d\n", (int)result);
        exit(1);
    }
}

static void try_2_gib(const char *when) {
    CUdeviceptr block;
    CUresult result = cuMemAlloc(&block, (size_t)2 << 30);
    if (result != CUDA_ERROR_OUT_OF_MEMORY) {
        check(result);
        check(cuMemFree(block));
    }
    printf("2048 MiB %s: %s\n", when, result == CUDA_SUCCESS ? "granted" : "refused");
}

int main(void) {
    CUcontext context;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&context, 0));
    check(cuCtxSetCurrent(context));
    if (vramcap_active())
        printf("under vramcap %s\n", vramcap_version());

    uint64_t token;
    vramcap_phase("tight");
    if (vramcap_lower_limit("1GiB", &token) == VRAMCAP_OK) {
        try_2_gib("under a limit of 1 GiB");
        vramcap_restore_limit(token);
    } else {
        printf("cannot lower the limit: %s\n", vramcap_last_error());
    }

    vramcap_phase("roomy");
    vramcap_reset_peak();
    try_2_gib("as started");
    vramcap_phase(NULL);

    struct vramcap_stats stats;
    if (vramcap_get_stats(0, &stats, sizeof stats) == VRAMCAP_OK)
        printf("peak %" PRIu64 " of %" PRIu64 " MiB\n", stats.peak >> 20, stats.limit >> 20);
    return 0;
}
