// System calls work directly on pinned and managed memory that a kernel has just written: write(2)
// stores the kernel's bytes, and read(2) and fread bring in bytes that the next kernel sees.
#include "check.h"

int main()
{
    const size_t N = 500003, BYTES = N * 4;
    const char *kind[] = {"pinned", "mapped", "managed"};
    uint32_t *buf[3], *dev, *plain = (uint32_t *)malloc(BYTES);
    OK(cudaMallocHost(&buf[0], BYTES));
    OK(cudaHostAlloc(&buf[1], BYTES, cudaHostAllocMapped));
    OK(cudaMallocManaged(&buf[2], BYTES));
    OK(cudaMalloc(&dev, BYTES));
    for (int k = 0; k < 3; k++) {
        for (int use_fread = 0; use_fread < 2; use_fread++) {
            uint32_t seed = 1 + k * 2 + use_fread;
            FILE *f = tmpfile();
            REQUIRE(f, "tmpfile: %m");
            int fd = fileno(f);
            fill<<<64, 256>>>(buf[k], N, seed);
            OK(cudaDeviceSynchronize());
            ssize_t n = write(fd, buf[k], BYTES);
            REQUIRE(n == (ssize_t)BYTES, "write from %s memory returned %zd: %m", kind[k], n);
            REQUIRE(pread(fd, plain, BYTES, 0) == (ssize_t)BYTES, "pread: %m");
            EXPECT_PATTERN(plain, N, seed, 0, kind[k]);

            fill<<<64, 256>>>(buf[k], N, 1000);
            OK(cudaDeviceSynchronize());
            REQUIRE(lseek(fd, 0, SEEK_SET) == 0, "lseek: %m");
            n = use_fread ? (ssize_t)fread(buf[k], 1, BYTES, f) : read(fd, buf[k], BYTES);
            REQUIRE(n == (ssize_t)BYTES, "%s into %s memory returned %zd: %m", use_fread ? "fread" : "read", kind[k],
                    n);
            add<<<64, 256>>>(dev, buf[k], N, 9);
            OK(cudaMemcpy(plain, dev, BYTES, cudaMemcpyDeviceToHost));
            EXPECT_PATTERN(plain, N, seed, 9, kind[k]);
            fclose(f);
        }
    }
    return pass();
}
