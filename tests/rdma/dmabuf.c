// libibverbs, with dma-buf registration for Soft-RoCE, which has none. It maps what the CUDA double
// exports, whose bytes begin at the descriptor's file offset, and registers that under the device's addresses.

#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <unistd.h>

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
