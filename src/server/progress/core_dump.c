#include "server/progress/core_dump.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/thread.h"
#include "server/core/driver.h"
#include "server/core/environment.h"
#include "server/core/outbox.h"
#include "server/core/worker_config.h"
#include "server/progress/core_dump_file.h"

enum { PIECE = 1 << 20, POLL_MICROSECONDS = 50000, POLLS_AFTER_FAULT = 10 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int file = -1;
static char path[64];
static bool is_set_by_variables, is_watched;
static _Atomic ob_handle latest_context; /* to fault or synchronize: a dump is taken for its */
static _Atomic bool has_seen_dump_or_fault;

/* The driver may write a dump and report no fault, and the program may make no further call. */
static void *watch_file(void *unused)
{
    for (;;) {
        usleep(POLL_MICROSECONDS);
        ob_core_dump_send_if_begun(0);
    }
    return unused;
}

/* In a folder of this key's, or failing that in memory. With no name, it is gone when the worker is. */
static bool open_file(void)
{
    pthread_mutex_lock(&lock);
    if (file < 0) {
        for (const char *own = ob_worker_config_get()->own.paths; file < 0 && *own != '\0'; own += strlen(own) + 1)
            file = open(own, O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
        if (file < 0)
            file = memfd_create("core.cuda", MFD_CLOEXEC);
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), file);
    }
    if (file >= 0 && !is_watched)
        is_watched = ob_thread_start("ob-dumps", watch_file, NULL);
    bool is_open = is_watched;
    pthread_mutex_unlock(&lock);
    return is_open;
}

bool ob_core_dump_take_variables(const char *enable, const char *flags)
{
    char all_flags[OB_MAX_CORE_DUMP_VALUE];
    if (enable == NULL || strtol(enable, NULL, 10) == 0)
        return true;
    bool has_flags = flags != NULL && flags[0] != '\0';
    snprintf(all_flags, sizeof all_flags, "skip_abort%s%s", has_flags ? "," : "", has_flags ? flags : "");
    is_set_by_variables = open_file() && ob_environment_set("CUDA_COREDUMP_FILE", path) &&
                          ob_environment_set("CUDA_COREDUMP_GENERATION_FLAGS", all_flags) &&
                          ob_environment_set("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", "1");
    return is_set_by_variables;
}

static CUresult get(bool global, CUcoredumpSettings attribute, void *value, size_t *size)
{
    return (global ? ob_driver.cuCoredumpGetAttributeGlobal : ob_driver.cuCoredumpGetAttribute)(attribute, value, size);
}

static CUresult set(bool global, CUcoredumpSettings attribute, void *value, size_t *size)
{
    return (global ? ob_driver.cuCoredumpSetAttributeGlobal : ob_driver.cuCoredumpSetAttribute)(attribute, value, size);
}

/* No dump is turned on until this has succeeded. */
static CUresult redirect(bool global)
{
    if (is_set_by_variables)
        return CUDA_SUCCESS;
    if (!open_file())
        return CUDA_ERROR_OPERATING_SYSTEM;
    unsigned flags = 0;
    CUresult result = set(global, CU_COREDUMP_FILE, path, &(size_t){strlen(path) + 1});
    if (result == CUDA_SUCCESS)
        result = get(global, CU_COREDUMP_GENERATION_FLAGS, &flags, &(size_t){sizeof flags});
    flags |= CU_COREDUMP_SKIP_ABORT;
    return result == CUDA_SUCCESS ? set(global, CU_COREDUMP_GENERATION_FLAGS, &flags, &(size_t){sizeof flags}) : result;
}

CUresult ob_core_dump_prepare_for(unsigned context_flags, bool of_current_context)
{
    if (ob_flags_ask_for_dump_trigger(context_flags))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!(context_flags & CU_CTX_COREDUMP_ENABLE))
        return CUDA_SUCCESS;
    CUresult result = redirect(true);
    return result == CUDA_SUCCESS && of_current_context ? redirect(false) : result;
}

/* The client keeps the file's name, and whether to abort. */
CUresult ob_serve_obCoreDumpAttribute(int sets, int global, CUcoredumpSettings attribute, void *value, size_t *size)
{
    if (size == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    uint8_t *bytes = value;
    if (value != NULL)
        *size = ob_min(*size, OB_MAX_CORE_DUMP_VALUE);
    if (!sets || value == NULL)
        return (sets ? set : get)(global, attribute, value, size);
    CUresult result = CUDA_SUCCESS;
    switch (attribute) {
    case CU_COREDUMP_ENABLE_ON_EXCEPTION:
        result = bytes[0] != 0 ? redirect(global) : CUDA_SUCCESS;
        break;
    case CU_COREDUMP_ENABLE_USER_TRIGGER:
        result = bytes[0] != 0 ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
        break;
    case CU_COREDUMP_GENERATION_FLAGS:
        bytes[0] |= CU_COREDUMP_SKIP_ABORT;
        break;
    case CU_COREDUMP_LIGHTWEIGHT:
        result = set(global, attribute, value, size); /* which may reset the flags */
        return result == CUDA_SUCCESS && file >= 0 ? redirect(global) : result;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
    return result == CUDA_SUCCESS ? set(global, attribute, value, size) : result;
}

CUresult ob_serve_cuCtxSetFlags(unsigned int flags)
{
    CUresult result = ob_core_dump_prepare_for(flags, true);
    return result == CUDA_SUCCESS ? ob_driver.cuCtxSetFlags(flags) : result;
}

/* An active primary context already has settings of its own. */
static CUresult prepare_primary(CUdevice device, unsigned flags)
{
    int active = 0;
    CUcontext context;
    CUresult result = ob_core_dump_prepare_for(flags, false);
    if (result == CUDA_SUCCESS && (flags & CU_CTX_COREDUMP_ENABLE))
        result = ob_driver.cuDevicePrimaryCtxGetState(device, &(unsigned){0}, &active);
    if (result != CUDA_SUCCESS || !active ||
        (result = ob_driver.cuDevicePrimaryCtxRetain(&context, device)) != CUDA_SUCCESS)
        return result;
    if ((result = ob_driver.cuCtxPushCurrent_v2(context)) == CUDA_SUCCESS) {
        result = redirect(false);
        ob_driver.cuCtxPopCurrent_v2(&context);
    }
    ob_driver.cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

CUresult ob_serve_cuDevicePrimaryCtxSetFlags(CUdevice dev, unsigned int flags)
{
    CUresult result = prepare_primary(dev, flags);
    return result == CUDA_SUCCESS ? ob_driver.cuDevicePrimaryCtxSetFlags(dev, flags) : result;
}

CUresult ob_serve_cuDevicePrimaryCtxSetFlags_v2(CUdevice dev, unsigned int flags)
{
    CUresult result = prepare_primary(dev, flags);
    return result == CUDA_SUCCESS ? ob_driver.cuDevicePrimaryCtxSetFlags_v2(dev, flags) : result;
}

static void send_and_discard(ob_handle context, bool is_whole)
{
    static uint8_t piece[PIECE];
    ob_notice notice = {.type = OB_NOTICE_CORE_DUMP, .code = OB_CORE_DUMP_DATA, .subject = context};
    ssize_t got;
    while ((got = pread(file, piece, sizeof piece, (off_t)notice.detail)) > 0) {
        notice.size = (size_t)got;
        ob_outbox_send(notice, piece);
        notice.detail += notice.size;
    }
    notice.code = is_whole && got == 0 ? OB_CORE_DUMP_END : OB_CORE_DUMP_CUT;
    notice.size = 0;
    ob_outbox_send(notice, NULL);
    if (ftruncate(file, 0) != 0)
        ob_outbox_give_up("the server cannot discard a GPU core dump that it has sent");
}

/* The lock keeps other threads' reports behind the dump. */
void ob_core_dump_send_if_begun(ob_handle context)
{
    if (file < 0)
        return;
    if (context != 0)
        latest_context = context;
    pthread_mutex_lock(&lock);
    if (ob_core_dump_file_is_begun(file)) {
        has_seen_dump_or_fault = true;
        bool is_whole = ob_core_dump_file_await_end(file);
        send_and_discard(latest_context, is_whole);
    }
    pthread_mutex_unlock(&lock);
}

/* The first report of a fault may come before the dump's first byte. */
void ob_core_dump_send(ob_handle context)
{
    latest_context = context;
    for (int i = 0; i < POLLS_AFTER_FAULT && file >= 0 && !has_seen_dump_or_fault; i++)
        usleep(POLL_MICROSECONDS);
    has_seen_dump_or_fault = true;
    ob_core_dump_send_if_begun(context);
}
