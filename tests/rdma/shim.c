// libibverbs, with what Soft-RoCE lacks or cannot be made to do. `shim.rs` sets and reads the knobs.

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

// rxeN has been removed, if this is N. Soft-RoCE itself would wait for every process to close it.
atomic_int removed_nic = -1;
// How long the registration of a megabyte or more takes, and how many of those are going on.
atomic_int pinning_ms, pinning;
// The kernel does not copy pinned pages for a forked child.
atomic_int old_kernel;
// The longest message, if not 0. Soft-RoCE's own is longer than any request.
atomic_int message_bytes_max;

static int is_removed(struct ibv_context *context) {
    return ibv_get_device_name(context->device)[3] - '0' == removed_nic;
}

int(ibv_query_port)(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attributes) {
    int status = is_removed(context) ? EIO : REAL(ibv_query_port)(context, port, attributes);
    if (message_bytes_max) ((struct ibv_port_attr *)attributes)->max_msg_sz = (uint32_t)message_bytes_max;
    return status;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return old_kernel ? IBV_FORK_DISABLED : REAL(ibv_is_fork_initialized)();
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access) {
    if (is_removed(pd->context)) {
        errno = EIO;
        return NULL;
    }
    int slow = pinning_ms > 0 && length >= 1 << 20;
    pinning += slow;
    if (slow) usleep((useconds_t)pinning_ms * 1000);
    struct ibv_mr *region = REAL(ibv_reg_mr_iova2)(pd, address, length, iova, access);
    pinning -= slow;
    return region;
}

// It maps what the CUDA double exports, whose bytes begin at the descriptor's file offset, and registers
// that under the device's addresses.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                                 int access) {
    // The kernel insists on this too.
    if ((offset ^ iova) % (uint64_t)getpagesize() != 0) {
        errno = EINVAL;
        return NULL;
    }
    char *mapping = mmap(NULL, offset + length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, lseek(fd, 0, SEEK_CUR));
    if (mapping == MAP_FAILED) return NULL;
    struct ibv_mr *region = ibv_reg_mr_iova2(pd, mapping + offset, length, iova, (unsigned)access);
    int cause = errno;
    munmap(mapping, offset + length);
    errno = cause;
    return region;
}
