// A bounce buffer is registered with both CUDA and io_uring. What an ordinary (not O_DIRECT) fixed-buffer read puts
// there reaches the GPU, by a copy and by a kernel that reads it in place.
#include "check.h"
#include <errno.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

const size_t N = 1 << 16, SIZE = N * 4;
static io_uring_params params;
static int ring;
static char *queues;
static io_uring_sqe *entry;

static void read_fixed(int file, void *into, size_t offset)
{
    *entry = {};
    entry->opcode = IORING_OP_READ_FIXED, entry->fd = file, entry->off = offset;
    entry->addr = (uintptr_t)into, entry->len = SIZE;
    __atomic_fetch_add((unsigned *)(queues + params.sq_off.tail), 1, __ATOMIC_RELEASE);
    REQUIRE(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1, "enter: %s",
            strerror(errno));
    unsigned head = __atomic_fetch_add((unsigned *)(queues + params.cq_off.head), 1, __ATOMIC_ACQ_REL);
    int got = ((io_uring_cqe *)(queues + params.cq_off.cqes))[head % params.cq_entries].res;
    REQUIRE(got == (int)SIZE, "the read gave %d", got);
}

int main()
{
    static uint32_t back[N];
    FILE *file = tmpfile();
    for (uint32_t block = 0; block < 6; block++)
        host_fill(back, N, block), fwrite(back, 1, SIZE, file);
    fflush(file);
    REQUIRE((ring = syscall(SYS_io_uring_setup, 1, &params)) >= 0, "no io_uring here: %s", strerror(errno));
    queues = (char *)mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    entry = (io_uring_sqe *)mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    uint32_t *dev, *buffer = (uint32_t *)mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(cudaMalloc(&dev, SIZE));
    OK(cudaHostRegister(buffer, SIZE, cudaHostRegisterMapped));
    iovec span = {buffer, SIZE};
    REQUIRE(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &span, 1) == 0, "register: %s",
            strerror(errno));
    const char *ways[] = {"first copy", "second copy", "first kernel", "third copy", "second kernel", "third kernel"};
    for (uint32_t block = 0; block < 6; block++) {
        read_fixed(fileno(file), buffer, block * SIZE);
        EXPECT_PATTERN(buffer, N, block, 0, "the host's view");
        if (strstr(ways[block], "copy"))
            OK(cudaMemcpyAsync(dev, buffer, SIZE, cudaMemcpyHostToDevice));
        else
            add<<<16, 256>>>(dev, buffer, N, 0);
        OK(cudaMemcpy(back, dev, SIZE, cudaMemcpyDeviceToHost));
        EXPECT_PATTERN(back, N, block, 0, ways[block]);
    }
    return pass();
}
