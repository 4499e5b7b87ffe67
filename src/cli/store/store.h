/* What the commands of `outboard store` share. A failure is logged and ends the process. */
#pragma once

#include <outboard/store.h>
#include <stdbool.h>

#include "base/compiler.h"
#include "base/json.h"
#include "cli/options/flags.h"

typedef struct ob_store_job {
    char **operands;
    ob_store *store;
} ob_store_job;

_Noreturn void ob_store_job_fail(int status, const char *format, ...) OB_PRINTF(2, 3);
void ob_store_job_check(ob_store_result result);
void *ob_store_job_allocate(size_t count, size_t size);
void ob_store_job_connect(ob_store_job *job);

/* Puts or gets, with a progress bar. Returns the version. */
uint64_t ob_store_job_put(ob_store_job *job, const ob_tensor *tensors, size_t count);
uint64_t ob_store_job_get(ob_store_job *job, ob_tensor *tensors, size_t count, const ob_store_pin *pin);

/* As in "stored 3 tensors, 1.5 GB, version 7", on stderr; or as JSON on stdout. */
void ob_store_job_report(const ob_store_job *job, const char *verb, const ob_tensor *tensors, size_t count,
                         uint64_t version);

/* The same, once the write is on the server's disk, if it has one. */
void ob_store_job_report_write(const ob_store_job *job, const char *verb, const ob_tensor *tensors, size_t count,
                               uint64_t version);

/* Adds `loss` to `object`, and ends `json`. */
void ob_store_job_print_json(const ob_store_job *job, ob_json *json, yyjson_mut_val *object);

/* The commands that read or write files. */
void ob_store_put_file(ob_store_job *job);
void ob_store_get_file(ob_store_job *job);
void ob_store_import_file(ob_store_job *job);
void ob_store_export_file(ob_store_job *job);
