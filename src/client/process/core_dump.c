#include "client/process/core_dump.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/table.h"
#include "client/model/visit.h"
#include "client/process/tools.h"
#include "client/session/entry.h"
#include "generated/client_calls.h"
#include "job/environment.h"

typedef struct settings {
    char file[OB_MAX_CORE_DUMP_VALUE]; /* empty: the default */
    bool skips_abort;
} settings;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* the receiver must not wait for the session's */
static settings global_settings;
static ob_table by_context;
static _Atomic bool is_asked_for; /* a server cannot have a file written otherwise */

static CUresult refuse_trigger(void)
{
    return ob_unsupported("a GPU core dump that is triggered through a pipe");
}

bool ob_core_dump_admits(unsigned context_flags)
{
    if (context_flags & CU_CTX_COREDUMP_ENABLE)
        is_asked_for = true;
    return !ob_flags_ask_for_dump_trigger(context_flags) || refuse_trigger() == CUDA_SUCCESS;
}

/* ---- Settings. Those of context zero are the global ones, and variables overrule them all. ---- */

static bool variable_is(const char *name, bool on)
{
    const char *value = ob_environment_get(name);
    return value != NULL && (strtol(value, NULL, 10) != 0) == on;
}

static settings settings_of(ob_handle context)
{
    pthread_mutex_lock(&lock);
    const settings *own = context != 0 ? ob_table_get(&by_context, context) : NULL;
    settings found = own != NULL ? *own : global_settings;
    pthread_mutex_unlock(&lock);
    const char *file = ob_environment_get("CUDA_COREDUMP_FILE");
    const char *flags = ob_environment_get("CUDA_COREDUMP_GENERATION_FLAGS");
    if (file != NULL)
        snprintf(found.file, sizeof found.file, "%s", file);
    if (flags != NULL)
        found.skips_abort = strstr(flags, "skip_abort") != NULL;
    found.skips_abort |= variable_is("CUDA_ENABLE_CPU_COREDUMP_ON_EXCEPTION", false);
    return found;
}

static CUresult keep(ob_handle context, const settings *changed)
{
    pthread_mutex_lock(&lock);
    settings *kept = context != 0 ? ob_table_get(&by_context, context) : &global_settings;
    if (kept == NULL && (kept = malloc(sizeof *kept)) != NULL && !ob_table_put(&by_context, context, kept)) {
        free(kept);
        kept = NULL;
    }
    if (kept != NULL)
        *kept = *changed;
    pthread_mutex_unlock(&lock);
    return kept != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

/* Fills in %p, %h and %t as the driver does: the process, the host and the time. */
static void expand(const char *pattern, char *path, size_t room)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    size_t used = 0;
    for (const char *at = pattern[0] != '\0' ? pattern : "core.cuda.%h.%p"; *at != '\0' && used < room; at++) {
        bool is_field = at[0] == '%' && at[1] != '\0' && strchr("pht", at[1]) != NULL;
        at += is_field;
        if (is_field && *at == 'h')
            used += (size_t)snprintf(path + used, room - used, "%s", host);
        else if (is_field)
            used += (size_t)snprintf(path + used, room - used, "%lld", *at == 'p' ? getpid() : (long long)time(NULL));
        else
            used += (size_t)snprintf(path + used, room - used, "%c", *at);
    }
}

static CUresult file_attribute(bool sets, ob_handle context, char *value, size_t *size)
{
    settings now = settings_of(context);
    if (sets) {
        size_t length = strnlen(value, *size);
        if (length == 0 || length >= sizeof now.file)
            return CUDA_ERROR_INVALID_VALUE;
        if (ob_environment_get("CUDA_COREDUMP_FILE") != NULL)
            return CUDA_ERROR_NOT_PERMITTED;
        snprintf(now.file, sizeof now.file, "%.*s", (int)length, value);
        return keep(context, &now);
    }
    if (now.file[0] == '\0')
        expand("", now.file, sizeof now.file);
    if (strlen(now.file) >= *size)
        return CUDA_ERROR_INVALID_VALUE;
    memcpy(value, now.file, strlen(now.file) + 1);
    return CUDA_SUCCESS;
}

static CUresult trigger_host_attribute(bool sets, ob_handle context, uint8_t *value, size_t size)
{
    settings now = settings_of(context);
    if (size < sizeof(bool))
        return CUDA_ERROR_INVALID_VALUE;
    if (!sets)
        *value = !now.skips_abort;
    now.skips_abort = *value == 0;
    return sets ? keep(context, &now) : CUDA_SUCCESS;
}

static CUresult attribute(ob_thread *thread, bool sets, bool global, CUcoredumpSettings which, void *value,
                          size_t *size)
{
    ob_context *current = NULL;
    CUresult result = global ? CUDA_SUCCESS : ob_context_usable(thread, &current);
    if (result != CUDA_SUCCESS || size == NULL)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_INVALID_VALUE;
    ob_handle context = global ? 0 : current->node.id;
    if (value != NULL && which == CU_COREDUMP_FILE)
        return file_attribute(sets, context, value, size);
    if (value != NULL && which == CU_COREDUMP_TRIGGER_HOST)
        return trigger_host_attribute(sets, context, value, *size);

    uint8_t bytes[OB_MAX_CORE_DUMP_VALUE] = {0};
    size_t room = value != NULL ? ob_min(*size, sizeof bytes) : 0;
    if (room > 0)
        memcpy(bytes, value, room);
    uint8_t first = bytes[0];
    if (sets && value != NULL && (which == CU_COREDUMP_PIPE || (which == CU_COREDUMP_ENABLE_USER_TRIGGER && first)))
        return refuse_trigger();
    if (sets && which == CU_COREDUMP_ENABLE_ON_EXCEPTION && first != 0)
        is_asked_for = true;
    result = ob_call_obCoreDumpAttribute(thread, sets, global, which, value != NULL ? bytes : NULL, size);
    if (result != CUDA_SUCCESS || room == 0)
        return result;
    settings now = settings_of(context);
    if (which == CU_COREDUMP_GENERATION_FLAGS && sets) {
        now.skips_abort = first & CU_COREDUMP_SKIP_ABORT;
        return keep(context, &now);
    }
    if (which == CU_COREDUMP_GENERATION_FLAGS)
        bytes[0] = (uint8_t)((bytes[0] & ~CU_COREDUMP_SKIP_ABORT) | (now.skips_abort ? CU_COREDUMP_SKIP_ABORT : 0));
    if (!sets)
        memcpy(value, bytes, room);
    return CUDA_SUCCESS;
}

CUresult ob_cuCoredumpGetAttribute(ob_thread *thread, CUcoredumpSettings attrib, void *value, size_t *size)
{
    return attribute(thread, false, false, attrib, value, size);
}

CUresult ob_cuCoredumpSetAttribute(ob_thread *thread, CUcoredumpSettings attrib, void *value, size_t *size)
{
    return attribute(thread, true, false, attrib, value, size);
}

CUresult ob_cuCoredumpGetAttributeGlobal(ob_thread *thread, CUcoredumpSettings attrib, void *value, size_t *size)
{
    CUresult result = ob_tool_begin(thread);
    return result == CUDA_SUCCESS ? ob_tool_finish(attribute(thread, false, true, attrib, value, size)) : result;
}

CUresult ob_cuCoredumpSetAttributeGlobal(ob_thread *thread, CUcoredumpSettings attrib, void *value, size_t *size)
{
    CUresult result = ob_tool_begin(thread);
    if (result != CUDA_SUCCESS)
        return result;
    OB_EACH_SESSION (session) {
        ob_visit before = ob_visit_begin(thread, session);
        CUresult own = ob_visit_end(thread, before, attribute(thread, true, true, attrib, value, size));
        result = result != CUDA_SUCCESS ? result : own;
    }
    return ob_tool_finish(result);
}

/* ---- Receiving ---- */

typedef struct ob_arriving_dump {
    char path[PATH_MAX], bytes[64 << 10];
    FILE *file;
    const char *failure;
} ob_arriving_dump;

static void begin_file(ob_arriving_dump *arriving, ob_handle context)
{
    if (arriving->file != NULL)
        fclose(arriving->file);
    expand(settings_of(context).file, arriving->path, sizeof arriving->path);
    bool is_command = arriving->path[0] == '|';
    arriving->file = is_command ? NULL : fopen(arriving->path, "we");
    arriving->failure = arriving->file != NULL ? NULL : is_command ? "name a file, not a command" : strerror(errno);
}

static void end_file(ob_arriving_dump *arriving, const ob_notice *notice)
{
    if (arriving->file != NULL && fclose(arriving->file) != 0 && arriving->failure == NULL)
        arriving->failure = strerror(errno);
    arriving->file = NULL;
    if (arriving->failure != NULL)
        ob_log("cannot write the GPU core dump to %s: %s", arriving->path, arriving->failure);
    else if (notice->code != OB_CORE_DUMP_END)
        ob_log("the GPU core dump in %s is incomplete: the server got only part of it from its driver", arriving->path);
    else
        ob_log("wrote a GPU core dump to %s", arriving->path);
    if (!settings_of(notice->subject).skips_abort)
        abort();
}

ob_status ob_core_dump_receive(ob_session *session, const ob_notice *notice)
{
    if (!is_asked_for && !variable_is("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", true))
        return OB_INVALID;
    if (session->model->arriving_dump == NULL)
        session->model->arriving_dump = calloc(1, sizeof(ob_arriving_dump));
    ob_arriving_dump *arriving = session->model->arriving_dump;
    if (arriving == NULL)
        return OB_NO_MEMORY;
    if (notice->detail == 0)
        begin_file(arriving, notice->subject);
    for (size_t left = notice->size, size; left > 0; left -= size) {
        size = ob_min(left, sizeof arriving->bytes);
        ob_status status = ob_link_read(session->connection.link, arriving->bytes, size);
        if (status != OB_OK)
            return status;
        if (arriving->file != NULL && arriving->failure == NULL &&
            fwrite(arriving->bytes, 1, size, arriving->file) != size)
            arriving->failure = strerror(errno);
    }
    if (notice->code != OB_CORE_DUMP_DATA)
        end_file(arriving, notice);
    return OB_OK;
}
