/* Programs for test_interrupts.py to press Ctrl-C at. */
#include <signal.h>
#include <unistd.h>

#include "contract.h"

enum { SMALL = 1 << 18 };

static void say_pressed(int number, siginfo_t *info, void *context)
{
    bool is_right = number == SIGINT && info->si_signo == SIGINT && context != NULL;
    if (is_right && write(STDOUT_FILENO, "pressed\n", 8) < 0)
        abort();
}

static CUresult transfer(const char *way, CUdeviceptr device, uint32_t *host, size_t size, CUstream side)
{
    bool is_up = strstr(way, "up") != NULL;
    if (strstr(way, "async") == NULL)
        return is_up ? cuMemcpyHtoD(device, host, size) : cuMemcpyDtoH(host, device, size);
    MUST(is_up ? cuMemcpyHtoDAsync(device, host, size, side) : cuMemcpyDtoHAsync(host, device, size, side));
    return cuStreamSynchronize(side);
}

/* Makes the transfer that WAY names, of MIB mebibytes, prints its result, and goes on. */
SUBJECT(transfer_until_interrupted)
{
    const char *way = getenv("WAY"), *mib = getenv("MIB");
    if (way == NULL || mib == NULL)
        exit(EXIT_FAILURE);
    size_t count = strtoul(mib, NULL, 10) << 18;
    struct sigaction own = {.sa_sigaction = say_pressed, .sa_flags = SA_SIGINFO | SA_RESTART}, before, after;
    if (strstr(way, "unhandled") == NULL)
        sigaction(SIGINT, &own, NULL);
    sigaction(SIGINT, NULL, &before);
    bool is_pinned = strstr(way, "pinned") != NULL;
    uint32_t *host = is_pinned ? pinned_words(count) : malloc(count * sizeof *host);
    CUdeviceptr device, early = device_words(SMALL);
    CUstream side = new_stream(CU_STREAM_NON_BLOCKING);
    MUST(cuMemAlloc(&device, count * sizeof *host));
    if (strstr(way, "down") != NULL)
        MUST(launch_fill(side, device, count, 1));
    MUST(cuCtxSynchronize());
    host_fill(host, count, 2);
    MUST(cuMemcpyHtoD(early, host + 1, SMALL * sizeof *host)); /* has succeeded, and may not have left yet */
    if (strstr(way, "held") != NULL)
        close_gate(new_stream(CU_STREAM_NON_BLOCKING));

    printf("%d\n", getpid());
    fflush(stdout);
    const char *name;
    cuGetErrorName(transfer(way, device, host, count * sizeof *host, side), &name);
    printf("%s\n", name);
    open_gate();

    sigaction(SIGINT, NULL, &after);
    HOLDS(after.sa_sigaction == before.sa_sigaction && after.sa_flags == before.sa_flags);
    OK(cuCtxSynchronize());
    EQUAL(read_word(early + (SMALL - 1) * sizeof *host, NULL), pattern(2, SMALL));
    host_fill(host, SMALL, 3);
    OK(cuMemcpyHtoDAsync(device, host, SMALL * sizeof *host, side));
    OK(launch_add(side, device, device, SMALL, 1));
    OK(cuMemcpyDtoHAsync(host, device, SMALL * sizeof *host, side));
    OK(cuStreamSynchronize(side));
    PATTERN(host, SMALL, 3, 1);
    if (!is_pinned)
        free(host);
}
