/* An LD_PRELOAD library that counts and fails libc's file calls under one directory, so that it also reaches
 * the I/O of safetensors, tokenizers and TensorStore. The wrappers forward their arguments as words. */
#include <errno.h>

extern void *dlsym(void *, const char *);
extern long readlink(const char *, char *, unsigned long);
extern int snprintf(char *, unsigned long, const char *, ...), strncmp(const char *, const char *, unsigned long);
extern unsigned long strlen(const char *);

enum { MAX_CALLS = 8192, MAX_LENGTH = 512, CREATE_FLAG = 0100 };
static char root[MAX_LENGTH], calls[MAX_CALLS][MAX_LENGTH];
static int call_count, failing_index, error_number;

/* EIO fails the call at `index`. ENOSPC counts only calls that allocate, and fails all from `index` on. */
void start_injection(const char *directory, int index, int code) {
    call_count = 0, failing_index = index, error_number = code;
    snprintf(root, MAX_LENGTH, "%s", directory);
}

int stop_injection(void) {
    root[0] = 0;
    return call_count;
}

const char *get_call(int index) { return calls[index]; }

static int should_fail(const char *function, const char *path, int allocates) {
    if (!root[0] || !path || strncmp(path, root, strlen(root)) || (error_number == ENOSPC && !allocates))
        return 0;
    int index = __atomic_fetch_add(&call_count, 1, __ATOMIC_SEQ_CST);
    snprintf(calls[index % MAX_CALLS], MAX_LENGTH, "%s %s", function, path + strlen(root));
    if (failing_index < 0 || (error_number == ENOSPC ? index < failing_index : index != failing_index))
        return 0;
    errno = error_number;
    return 1;
}

static int should_fail_descriptor(const char *function, int descriptor, int allocates) {
    char link[32], path[MAX_LENGTH] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return root[0] && readlink(link, path, MAX_LENGTH - 1) > 0 && should_fail(function, path, allocates);
}

#define WRAP(name, condition, failure)                                  \
    long name(long a, long b, long c, long d, long e) {                 \
        static long (*original)(long, long, long, long, long);          \
        if (!original) original = dlsym((void *)-1L /* RTLD_NEXT */, #name); \
        return condition ? failure : original(a, b, c, d, e);           \
    }
#define BY_PATH(name, allocates) WRAP(name, should_fail(#name, (char *)a, allocates), -1)
#define BY_DESCRIPTOR(name, allocates) WRAP(name, should_fail_descriptor(#name, a, allocates), -1)

BY_PATH(open, b & CREATE_FLAG) BY_PATH(open64, b & CREATE_FLAG) BY_PATH(mkdir, 1) BY_PATH(rename, 1)
BY_PATH(stat, 0) BY_PATH(stat64, 0) BY_PATH(lstat, 0) BY_PATH(lstat64, 0) BY_PATH(access, 0)
BY_PATH(unlink, 0) BY_PATH(rmdir, 0) BY_PATH(truncate64, 0) BY_PATH(chmod, 0)
BY_DESCRIPTOR(read, 0) BY_DESCRIPTOR(pread, 0) BY_DESCRIPTOR(pread64, 0) BY_DESCRIPTOR(unlinkat, 0)
BY_DESCRIPTOR(write, 1) BY_DESCRIPTOR(writev, 1) BY_DESCRIPTOR(pwrite64, 1) BY_DESCRIPTOR(fsync, 1)
WRAP(opendir, should_fail("opendir", (char *)a, 0), 0)
WRAP(renameat, should_fail("renameat", (char *)b, 1), -1)
