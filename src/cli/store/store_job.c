#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/progress_bar.h"
#include "base/quantity.h"
#include "cli/options/options.h"
#include "cli/options/settings.h"
#include "cli/store/store.h"
#include "cli/store/store_file.h"
#include "job/environment.h"

enum { PROGRESS_MS = 100 };

void ob_store_job_fail(int status, const char *format, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    ob_log("%s", message);
    ob_draft_discard();
    _exit(status); /* the link's threads are still running */
}

void ob_store_job_check(ob_store_result result)
{
    if (result != OB_STORE_OK)
        ob_store_job_fail(result == OB_STORE_INVALID ? OB_EXIT_USAGE : EXIT_FAILURE, "%s", ob_last_error());
}

void *ob_store_job_allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (memory == NULL)
        ob_store_job_fail(EXIT_FAILURE, "out of memory; raise this process's limit");
    return memory;
}

void ob_store_job_connect(ob_store_job *job)
{
    /* As in the library, the store's own variable wins over the GPU's server. */
    bool defers = ob_environment_get("OUTBOARD_STORE") != NULL && ob_settings_source("--server") != OB_SOURCE_FLAG;
    ob_store_options options = {.struct_size = sizeof options,
                                .servers = defers ? NULL : ob_flags.server,
                                .key_file = ob_flags.key_file,
                                .space = ob_flags.space,
                                .owner = ob_flags.owner};
    ob_store_job_check(ob_store_open(&options, &job->store));
}

static uint64_t watch(ob_store_call *call, const char *label)
{
    ob_progress_bar bar;
    ob_progress_bar_start(&bar, label);
    while (ob_store_operation_wait(call->operation, PROGRESS_MS) != OB_STORE_OK) {
        uint64_t done, total;
        ob_store_operation_progress(call->operation, &done, &total);
        ob_progress_bar_update(&bar, done, total);
    }
    ob_progress_bar_finish(&bar);
    ob_store_job_check(ob_store_operation_finish(call->operation));
    return call->version;
}

uint64_t ob_store_job_put(ob_store_job *job, const ob_tensor *tensors, size_t count)
{
    ob_store_call call = {.struct_size = sizeof call, .flags = OB_CALL_ASYNCHRONOUS};
    ob_store_job_check(ob_store_put(job->store, tensors, count, &call));
    return watch(&call, "sending tensors");
}

uint64_t ob_store_job_get(ob_store_job *job, ob_tensor *tensors, size_t count, const ob_store_pin *pin)
{
    ob_store_call call = {.struct_size = sizeof call, .pin = pin, .flags = OB_CALL_ASYNCHRONOUS};
    ob_store_job_check(ob_store_get(job->store, tensors, count, &call));
    return watch(&call, "fetching tensors");
}

void ob_store_job_print_json(const ob_store_job *job, ob_json *json, yyjson_mut_val *object)
{
    if (ob_store_loss(job->store) != NULL)
        ob_json_add_text(json, object, "loss", ob_store_loss(job->store));
    ob_json_print(json, object, 0);
}

/* `is_saved` is null for a read. */
static void report(const ob_store_job *job, const char *verb, const ob_tensor *tensors, size_t count, uint64_t version,
                   const bool *is_saved)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += ob_tensor_size(&tensors[i]);
    if (ob_flags.json == NULL) {
        ob_log("%s %zu tensor%s, %s; version %" PRIu64 "%s", verb, count, count == 1 ? "" : "s",
               ob_format_decimal_size((double)bytes).text, version,
               is_saved == NULL ? ""
               : *is_saved      ? " is on the server's disk"
                                : " is in memory only, until the server stops: it has no --store-dir");
        return;
    }
    ob_json json;
    ob_json_begin(&json);
    yyjson_mut_val *object = yyjson_mut_obj(json.doc);
    yyjson_mut_obj_add_uint(json.doc, object, "version", version);
    yyjson_mut_obj_add_uint(json.doc, object, "count", count);
    yyjson_mut_obj_add_uint(json.doc, object, "bytes", bytes);
    if (is_saved != NULL)
        yyjson_mut_obj_add_bool(json.doc, object, "saved", *is_saved);
    ob_store_job_print_json(job, &json, object);
}

void ob_store_job_report(const ob_store_job *job, const char *verb, const ob_tensor *tensors, size_t count,
                         uint64_t version)
{
    report(job, verb, tensors, count, version, NULL);
}

void ob_store_job_report_write(const ob_store_job *job, const char *verb, const ob_tensor *tensors, size_t count,
                               uint64_t version)
{
    ob_store_result result = ob_store_sync(job->store, NULL);
    if (result != OB_STORE_OK && result != OB_STORE_UNSUPPORTED)
        ob_store_job_fail(EXIT_FAILURE, "the server took the write, but may not have saved it: %s", ob_last_error());
    report(job, verb, tensors, count, version, &(bool){result == OB_STORE_OK});
}
