/* A preload that sends `vramcap` a SIGTERM at a chosen moment of a search: as it opens the file for
 * the second try's output if $SIGNAL_AT is "between", and otherwise as it reaps that try's command. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int tries;

static void reach(const char *moment) {
    if (tries == 2 && !strcmp(program_invocation_short_name, "vramcap") &&
        !strcmp(getenv("SIGNAL_AT"), moment))
        kill(getpid(), SIGTERM);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if (!strcmp(path, getenv("TMPDIR")) && (flags & O_TMPFILE) == O_TMPFILE) {
        tries++;
        reach("between");
    }
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

pid_t waitpid(pid_t pid, int *status, int options) {
    pid_t ended = syscall(SYS_wait4, pid, status, options, NULL);
    if (ended > 0) reach("reaping");
    return ended;
}
