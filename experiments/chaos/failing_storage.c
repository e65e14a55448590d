/* Makes calls on the files under one folder fail. It is loaded with LD_PRELOAD, so it reaches tensorstore's C++ too. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static char folder[PATH_MAX];
static int error_number, only_writes, calls_to_skip, calls_to_fail, calls, report;

/* After `skip` calls, the next `fail` ones give `number`. Each failure adds a byte to the open file `report_to`. */
void arm(const char *path, int number, int writes, int skip, int fail, int report_to) {
    error_number = number, only_writes = writes, calls_to_skip = skip, calls_to_fail = fail, report = report_to;
    snprintf(folder, sizeof folder, "%s", path);
}

static int path_fails(const char *path, int writes) {
    if (!folder[0] || !path || writes != only_writes || strncmp(path, folder, strlen(folder))) return 0;
    int call = __atomic_fetch_add(&calls, 1, __ATOMIC_SEQ_CST) - calls_to_skip;
    if (call < 0 || call >= calls_to_fail) return 0;
    syscall(SYS_write, report, "!", 1);
    errno = error_number;
    return 1;
}

static int descriptor_fails(int descriptor, int writes) {
    if (!folder[0] || writes != only_writes) return 0;
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && path_fails(path, writes);
}

/* Each of these functions takes at most four arguments, all passed in registers, so one signature serves for all. */
#define WRAP(name, fails, failure)                               \
    long wrapped_##name(long, long, long, long) __asm__(#name);  \
    long wrapped_##name(long a, long b, long c, long d) {        \
        static long (*real)(long, long, long, long);             \
        if (!real) real = dlsym(RTLD_NEXT, #name);               \
        return (fails) ? failure : real(a, b, c, d);             \
    }
#define OPENS_TO_WRITE(flags) (((flags) & O_ACCMODE) != O_RDONLY)

WRAP(open, path_fails((char *)a, OPENS_TO_WRITE(b)), -1)
WRAP(open64, path_fails((char *)a, OPENS_TO_WRITE(b)), -1)
WRAP(opendir, path_fails((char *)a, 0), 0)
WRAP(stat, path_fails((char *)a, 0), -1)
WRAP(stat64, path_fails((char *)a, 0), -1)
WRAP(read, descriptor_fails(a, 0), -1)
WRAP(pread, descriptor_fails(a, 0), -1)
WRAP(pread64, descriptor_fails(a, 0), -1)
WRAP(mkdir, path_fails((char *)a, 1), -1)
WRAP(rename, path_fails((char *)a, 1), -1)
WRAP(write, descriptor_fails(a, 1), -1)
WRAP(writev, descriptor_fails(a, 1), -1)
WRAP(fsync, descriptor_fails(a, 1), -1)
