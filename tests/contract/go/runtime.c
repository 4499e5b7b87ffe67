/* What matters here of Go's runtime: a name that it exports, and system calls that pass the C library by. */
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) long crosscall2(long fd, const void *bytes, size_t size);

long crosscall2(long fd, const void *bytes, size_t size)
{
#ifdef __x86_64__
    long result = SYS_write;
    __asm__ volatile("syscall" : "+a"(result) : "D"(fd), "S"(bytes), "d"(size) : "rcx", "r11", "memory");
    return result;
#else
    return write((int)fd, bytes, size);
#endif
}
