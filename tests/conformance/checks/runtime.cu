// A CUDA runtime program: asks each allocator for more than the limit, fills the card, resets it,
// and allocates again. Apart from its kernel it is plain C, so it can be built without nvcc too.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                          \
    do {                                                     \
        cudaError_t code = (call);                           \
        if (code != cudaSuccess) {                           \
            fprintf(stderr, "%s gave %d\n", #call, code);    \
            exit(1);                                         \
        }                                                    \
    } while (0)

#ifdef __CUDACC__
__global__ void mark(int *word) { *word = 42; }

static void run_kernel(void) {
    int *word, found = 0;
    CHECK(cudaMalloc((void **)&word, sizeof found));
    mark<<<1, 1>>>(word);
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(&found, word, sizeof found, cudaMemcpyDeviceToHost));
    CHECK(found == 42 ? cudaSuccess : cudaErrorUnknown);
}
#else
static void run_kernel(void) {}
#endif

// The runtime must also have noted the refusal as its last error.
static int refused(cudaError_t code) {
    return cudaGetLastError() == code && code == cudaErrorMemoryAllocation;
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    size_t block = strtoull(arguments[1], NULL, 10), most = strtoull(arguments[2], NULL, 10);
    size_t too_much = block * most, free_bytes, total, pitch, blocks = 0, row = 1 << 17;
    struct cudaDeviceProp properties;
    struct cudaChannelFormatDesc texel = {32, 32, 32, 32, cudaChannelFormatKindFloat};
    cudaArray_t array;
    void *pointer;

    CHECK(cudaSetDevice(0));
    run_kernel();
    CHECK(cudaGetDeviceProperties(&properties, 0));
    int plain = refused(cudaMalloc(&pointer, too_much));
    int pitched = refused(cudaMallocPitch(&pointer, &pitch, row, too_much / row));
    int pooled = refused(cudaMallocAsync(&pointer, too_much, 0));
    int arrays = refused(cudaMallocArray(&array, &texel, row / 16, too_much / row, 0));

    size_t before;
    CHECK(cudaMemGetInfo(&before, &total));
    CHECK(cudaMallocManaged(&pointer, before / 4, cudaMemAttachGlobal));
    CHECK(cudaMemGetInfo(&free_bytes, &total));
    int managed = free_bytes <= before - before / 4;
    CHECK(cudaFree(pointer));

    while (blocks < most && cudaMalloc(&pointer, block) == cudaSuccess) blocks++;
    puts("@hold");
    fflush(stdout);
    getchar();

    CHECK(cudaDeviceReset());
    int reset = cudaMalloc(&pointer, blocks / 2 * block) == cudaSuccess;
    printf("@result {\"blocks\": %zu, \"total\": %zu, \"totalGlobalMem\": %zu, \"seen\": {"
           "\"cudaMalloc\": %d, \"cudaMallocPitch\": %d, \"cudaMallocAsync\": %d, "
           "\"cudaMallocArray\": %d, \"cudaMallocManaged\": %d, \"cudaDeviceReset\": %d}}\n",
           blocks, total, properties.totalGlobalMem, plain, pitched, pooled, arrays, managed, reset);
    return 0;
}
