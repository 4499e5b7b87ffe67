/* The userfaultfd calls that this folder shares. A range can belong to one descriptor only. */
#pragma once

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OB_FAULTS_OF_USER_MODE = 1 << 0 }; /* needs no privilege; older headers lack the name */

enum { OB_REMAP_KEEP_SOURCE = 4 }; /* MREMAP_DONTUNMAP, likewise */

/* Returns the descriptor, or -1 if the kernel refuses it or a feature. */
static inline int ob_faults_open(int scope, uint64_t features)
{
    int faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | scope);
    struct uffdio_api api = {.api = UFFD_API, .features = features};
    if (faults >= 0 && ioctl(faults, UFFDIO_API, &api) != 0) {
        close(faults);
        return -1;
    }
    return faults;
}

/* Protects nothing by itself. True also if the range was this descriptor's already; false if it is another's. */
static inline bool ob_faults_claim(int faults, uintptr_t start, uintptr_t end)
{
    struct uffdio_register request = {.range = {start, end - start}, .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(faults, UFFDIO_REGISTER, &request) == 0;
}

/* From now on a touch of an absent page there sleeps. True also if the range was this descriptor's already. */
static inline bool ob_faults_catch_absent(int faults, uintptr_t start, size_t size)
{
    struct uffdio_register request = {.range = {start, size}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    return ioctl(faults, UFFDIO_REGISTER, &request) == 0;
}
