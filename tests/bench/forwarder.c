/* The floor for any preload: it intercepts each timed call and only passes it on. */
#include <dlfcn.h>

#include "card.h"

#ifdef __aarch64__
#define FIRST_GLIBC "GLIBC_2.17"
#else
#define FIRST_GLIBC "GLIBC_2.2.5"
#endif

static __typeof__(dlsym) *real_dlsym(void) {
    static __typeof__(dlsym) *real;
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
    return real;
}

void *dlsym(void *handle, const char *name) { return real_dlsym()(handle, name); }

#define FORWARD(name, parameters, arguments)                                                      \
    int name parameters {                                                                         \
        static __typeof__(name) *real;                                                            \
        if (__builtin_expect(!real, 0)) real = real_dlsym()(RTLD_NEXT, #name);                    \
        return real arguments;                                                                    \
    }
TIMED_CALLS(FORWARD)
