/* Serves a session's NVML calls, one at a time. None of them blocks for long: the client waits for events by polling.
 */
#include "server/nvml/worker.h"

#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "nvml_functions.h"
#include "server/core/accounting.h"
#include "server/nvml/call.h"
#include "server/nvml/handles.h"
#include "server/nvml/library.h"

static int compare_name(const void *name, const void *function)
{
    return strcmp(name, ((const ob_nvml_function *)function)->name);
}

static void track_initialization(size_t index)
{
    if (index == OB_nvmlInit || index == OB_nvmlInit_v2 || index == OB_nvmlInitWithFlags) {
        ob_nvml_library_count(+1);
    } else if (index == OB_nvmlShutdown) {
        ob_nvml_library_count(-1);
        if (!ob_nvml_library_is_initialized())
            ob_nvml_handle_forget_all();
    }
}

static nvmlReturn_t describe_error(const char *(*describe)(nvmlReturn_t), nvmlReturn_t code, ob_nvml_bytes *labels)
{
    const char *description = describe(code);
    char *copy = description == NULL ? NULL : strdup(description);
    if (copy == NULL)
        return NVML_ERROR_UNKNOWN;
    *labels = (ob_nvml_bytes){(uint8_t *)copy, strlen(copy) + 1};
    return NVML_SUCCESS;
}

static nvmlReturn_t list_sessions(ob_nvml_bytes asked, ob_nvml_bytes *reply)
{
    uint64_t pid_space;
    if (asked.size != sizeof pid_space)
        return NVML_ERROR_INVALID_ARGUMENT;
    memcpy(&pid_space, asked.data, sizeof pid_space);
    ob_nvml_session_pids *sessions = calloc(OB_MAX_SESSIONS, sizeof *sessions);
    if (sessions == NULL)
        return NVML_ERROR_MEMORY;
    const ob_accounting *accounting = ob_accounting_own();
    size_t count = 0;
    for (size_t i = ob_min(accounting->account_count, OB_MAX_SESSIONS); i-- > 0;) {
        const ob_account *account = &accounting->accounts[i];
        uint32_t worker = account->worker_pid, client = account->client_pid;
        if (worker != 0 && client != 0 && account->client_pid_space == pid_space)
            sessions[count++] = (ob_nvml_session_pids){worker, client};
    }
    *reply = (ob_nvml_bytes){(uint8_t *)sessions, count * sizeof *sessions};
    return NVML_SUCCESS;
}

static nvmlReturn_t answer(const ob_nvml_message *request, ob_nvml_bytes *reply)
{
    if (strcmp(request->name, OB_NVML_LIST_SESSIONS) == 0)
        return list_sessions(request->parts[0], &reply[0]);
    const ob_nvml_function *function =
        bsearch(request->name, ob_nvml_functions, OB_NVML_FUNCTION_COUNT, sizeof *function, compare_name);
    if (function == NULL)
        return NVML_ERROR_FUNCTION_NOT_FOUND;
    if (function->refused)
        return NVML_ERROR_NO_PERMISSION;
    if (!ob_nvml_library_is_open())
        return NVML_ERROR_LIBRARY_NOT_FOUND;
    void *entry = ob_nvml_library_find(function->name);
    if (entry == NULL)
        return NVML_ERROR_FUNCTION_NOT_FOUND;

    size_t index = function - ob_nvml_functions;
    if (index == OB_nvmlErrorString)
        return describe_error(entry, ob_nvml_count_at(request->parts, (ob_nvml_place){.exists = true}),
                              &reply[OB_NVML_LABELS]);
    nvmlReturn_t result = ob_nvml_run(index, entry, request->parts, reply);
    if (result == NVML_SUCCESS)
        track_initialization(index);
    return result;
}

_Noreturn void ob_worker_serve_nvml(ob_link *link, const char *driver_path)
{
    ob_nvml_library_open(driver_path);
    ob_nvml_message request;
    ob_status status;
    while ((status = ob_nvml_receive(link, &request)) == OB_OK) {
        ob_nvml_message reply = {0};
        reply.result = answer(&request, reply.parts);
        (void)ob_nvml_send(link, &reply); /* If the link is dead, receiving says so. */
        for (size_t i = 0; i < OB_NVML_PARTS; i++)
            free(reply.parts[i].data);
        free(request.storage);
    }
    if (status == OB_INVALID)
        ob_log("a client sent a malformed NVML request; its session is closed");
    ob_link_close(link);
    exit(status == OB_INVALID ? EXIT_FAILURE : EXIT_SUCCESS);
}
