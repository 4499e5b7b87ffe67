#include "server/core/gauge.h"

#include <dlfcn.h>
#include <limits.h>
#include <nvml.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "server/core/accounting.h"

#define ASK(function, ...)                                                                                             \
    (dlsym(library, #function) != NULL &&                                                                              \
     ((__typeof__(&(function)))dlsym(library, #function))(__VA_ARGS__) == NVML_SUCCESS)

#define PATIENCE (30 * OB_SECOND)
#define UNKNOWN UINT64_MAX /* NVML's own word for it too */

enum { MAX_PROCESSES = 512 };

typedef enum topic { NUMBER, FREE_MEMORY, OWN_MEMORY } topic;

typedef struct question {
    topic topic;
    char gpu[OB_GPU_NAME_SIZE];
} question;

/* ---- In the helper ---- */

static void *library;

void *ob_gauge_open_library(const char *driver_path)
{
    const char *slash = strrchr(driver_path, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*slibnvidia-ml.so.1", slash == NULL ? 0 : (int)(slash + 1 - driver_path),
             driver_path);
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static uint64_t find_parents_memory(nvmlDevice_t device)
{
    nvmlProcessInfo_t processes[MAX_PROCESSES];
    unsigned count = MAX_PROCESSES, matches = 0;
    uint64_t bytes = UNKNOWN;
    if (!ASK(nvmlDeviceGetComputeRunningProcesses_v3, device, &count, processes))
        return UNKNOWN;
    for (unsigned i = 0; i < count; i++) {
        if (processes[i].pid == (unsigned)getppid())
            bytes = ++matches == 1 ? processes[i].usedGpuMemory : UNKNOWN;
    }
    return bytes;
}

static uint64_t answer(const question *asked)
{
    nvmlDevice_t device;
    nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
    unsigned number;
    if (!ASK(nvmlDeviceGetHandleByUUID, asked->gpu, &device))
        return UNKNOWN;
    if (asked->topic == NUMBER)
        return ASK(nvmlDeviceGetIndex, device, &number) ? number : UNKNOWN;
    if (asked->topic == FREE_MEMORY)
        return ASK(nvmlDeviceGetMemoryInfo_v2, device, &memory) ? memory.free : UNKNOWN;
    return find_parents_memory(device);
}

void ob_gauge_serve(const char *driver_path)
{
    ob_fd_close_from(STDERR_FILENO + 1); /* one of the driver's would keep the parent's GPU memory */
    library = ob_gauge_open_library(driver_path);
    bool has_started = library != NULL && ASK(nvmlInit_v2);
    for (question asked; has_started && ob_fd_receive(STDIN_FILENO, &asked, sizeof asked, OB_NO_DEADLINE) == OB_OK;)
        ob_fd_send(STDIN_FILENO, &(uint64_t){answer(&asked)}, sizeof(uint64_t), OB_NO_DEADLINE);
    _exit(EXIT_SUCCESS);
}

/* ---- In the process that asks ---- */

static const char *driver;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int helper = -1;

void ob_gauge_locate(const char *driver_path)
{
    driver = driver_path;
}

static void start_helper(void)
{
    int ends[2];
    posix_spawn_file_actions_t actions;
    char *const arguments[] = {"outboard", "worker", OB_ROLE_GAUGE, (char *)driver, NULL};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return;
    posix_spawn_file_actions_init(&actions);
    if (posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO) == 0)
        posix_spawn(&(pid_t){0}, "/proc/self/exe", &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    helper = ends[0];
}

/* A helper that has failed once is not asked again. */
static bool ask(topic about, const char *gpu, uint64_t *figure)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_helper);
    question asked;
    memset(&asked, 0, sizeof asked);
    asked.topic = about;
    snprintf(asked.gpu, sizeof asked.gpu, "%s", gpu);
    uint64_t answered = UNKNOWN;
    pthread_mutex_lock(&lock);
    int64_t deadline = ob_now() + PATIENCE;
    if (helper >= 0 && (ob_fd_send(helper, &asked, sizeof asked, deadline) != OB_OK ||
                        ob_fd_receive(helper, &answered, sizeof answered, deadline) != OB_OK)) {
        close(helper);
        helper = -1;
        answered = UNKNOWN;
    }
    pthread_mutex_unlock(&lock);
    if (answered != UNKNOWN)
        *figure = answered;
    return answered != UNKNOWN;
}

bool ob_gauge_number(const char *gpu, unsigned *number)
{
    uint64_t figure;
    if (!ask(NUMBER, gpu, &figure))
        return false;
    *number = (unsigned)figure;
    return true;
}

bool ob_gauge_free_memory(const char *gpu, uint64_t *bytes)
{
    return ask(FREE_MEMORY, gpu, bytes);
}

bool ob_gauge_own_memory(const char *gpu, uint64_t *bytes)
{
    return ask(OWN_MEMORY, gpu, bytes);
}
