#include "client/profile/trace.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/table.h"
#include "client/session/timeline.h"
#include "job/environment.h"
#include "protocol/wire.h"

static char *(*demangle)(const char *name, char *buffer, size_t *size, int *status);

/* A C++ kernel comes with a C++ program, and so with its library. Looking when the shim is loaded keeps the thread that
 * reads out of the loader, whose lock a waiting call may hold. */
__attribute__((constructor)) static void find_demangler(void)
{
    bool is_traced = ob_environment_get(OB_ENV_TRACE_SPOOL) != NULL;
    void *library = is_traced ? dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_LOCAL) : NULL;
    demangle = library != NULL ? dlsym(library, "__cxa_demangle") : NULL;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table readable_names; /* by the address of the name */

static const char *readable(const char *name)
{
    if (demangle == NULL || strncmp(name, "_Z", 2) != 0)
        return name;
    pthread_mutex_lock(&lock);
    char *found = ob_table_get(&readable_names, ob_handle_of(name));
    if (found == NULL && (found = demangle(name, NULL, NULL, NULL)) != NULL &&
        !ob_table_put(&readable_names, ob_handle_of(name), found)) {
        free(found);
        found = NULL;
    }
    pthread_mutex_unlock(&lock);
    return found != NULL ? found : name;
}

void ob_trace_add_work(const ob_work *work)
{
    static const char letters[OB_WORK_MEMORIES] = {'D', 'H', 'A', 'P'};
    const ob_work_record *record = &work->record;
    char copy[16], details[128];
    snprintf(copy, sizeof copy, "Memcpy %cto%c", letters[record->from], letters[record->to]);
    ob_gpu_slice slice = {record->device, record->stream, record->start, record->end, copy, "memcpy", details};
    if (record->kind == OB_WORK_KERNEL) {
        slice.name = readable(work->name);
        slice.category = "kernel";
        snprintf(details, sizeof details, "\"grid\":[%u,%u,%u],\"block\":[%u,%u,%u]", record->grid[0], record->grid[1],
                 record->grid[2], record->block[0], record->block[1], record->block[2]);
    } else {
        if (record->kind == OB_WORK_MEMSET) {
            slice.name = "Memset";
            slice.category = "memset";
        }
        snprintf(details, sizeof details, "\"bytes\":%" PRIu64, record->bytes);
    }
    ob_timeline_add_gpu_slice(&slice);
}
