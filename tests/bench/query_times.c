/* Prints, as JSON, the nanoseconds that each query takes in the do-nothing driver. */
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

#include "card.h"

enum { BATCHES = 50, CALLS = 10000 };

/* The fastest batch, so that no more is taken off a limiter's cost than the query needs. */
static double nanoseconds(void *driver, const char *name) {
    /* Whichever arguments are outputs get room, and the driver looks at none of the others. */
    int (*query)(void *, void *, void *) = dlsym(driver, name);
    uint64_t room[3] = {0};
    double best = 1e18;
    for (int batch = 0; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int call = 0; call < CALLS; call++) query(&room[0], &room[1], &room[2]);
        clock_gettime(CLOCK_MONOTONIC, &end);
        double taken = (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
        if (taken < best) best = taken;
    }
    return best / CALLS;
}

int main(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return fprintf(stderr, "%s\n", dlerror()), 1;
    char separator = '{';
#define PRINT(name) printf("%c\"%s\": %f", separator, #name, nanoseconds(driver, #name)), separator = ',';
    QUERIES(PRINT)
    puts("}");
}
