#include "server/move/census.h"

#include <stdlib.h>

#include "base/table.h"
#include "server/core/accounting.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/handover/contexts.h"
#include "server/handover/outlet.h"
#include "server/move/variables.h"
#include "server/progress/event_times.h"
#include "server/quota/headroom.h"
#include "server/transfer/parcel.h"

/* ---- Devices ---- */

typedef struct model {
    char name[256];
    int major, minor, multiprocessors, driver_version;
} model;

static model describe(CUdevice device)
{
    model found = {0};
    ob_driver.cuDriverGetVersion(&found.driver_version);
    ob_driver.cuDeviceGetName(found.name, sizeof found.name - 1, device);
    ob_driver.cuDeviceGetAttribute(&found.major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    ob_driver.cuDeviceGetAttribute(&found.minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    ob_driver.cuDeviceGetAttribute(&found.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    return found;
}

static int count_devices(void)
{
    int count;
    return ob_driver.cuDeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
}

ob_status ob_census_send_devices(ob_error *error)
{
    ob_draft draft = {0};
    for (CUdevice device = 0; device < count_devices(); device++) {
        model found = describe(device);
        ob_draft_value(&draft, &found, sizeof found);
    }
    return ob_outlet_send(OB_RECORD_DEVICES, &draft, error);
}

/* The client remembers what the driver has said of kernels, so that must be the same too. */
void ob_census_take_devices(ob_reader *record)
{
    for (CUdevice device = 0; ob_reader_has_more(record); device++) {
        model wanted, found = describe(device);
        ob_get_value(record, &wanted, sizeof wanted);
        if (device >= count_devices())
            ob_outbox_give_up(
                "it has fewer GPUs for this key than the session has; CUDA_VISIBLE_DEVICES can hide some");
        if (wanted.driver_version != found.driver_version)
            ob_outbox_give_up("its driver is for CUDA %d.%d, and the session's for %d.%d", found.driver_version / 1000,
                              found.driver_version % 1000 / 10, wanted.driver_version / 1000,
                              wanted.driver_version % 1000 / 10);
        if (memcmp(&wanted, &found, sizeof found) != 0)
            ob_outbox_give_up("its GPU %d is another model: %s with %d multiprocessors, and not %.100s with %d", device,
                              found.name, found.multiprocessors, wanted.name, wanted.multiprocessors);
    }
}

/* ---- Handles ---- */

ob_status ob_census_check(ob_error *error)
{
    static const struct {
        ob_handle_kind kind;
        const char *what;
    } immovable[] = {{OB_HANDLE_CUmipmappedArray, "a mipmapped array"},
                     {OB_HANDLE_CUtexref, "a texture reference"},
                     {OB_HANDLE_CUsurfref, "a surface reference"},
                     {OB_HANDLE_CUgraphDeviceNode, "a graph node that kernels can update"}};
    for (size_t i = 0; i < OB_COUNT(immovable); i++)
        if (ob_handles_count(immovable[i].kind) > 0)
            return ob_error_set(error, OB_INVALID, "it has %s", immovable[i].what);
    return ob_handles_count(OB_HANDLE_CUlinkState) > 0 ? ob_error_set(error, OB_AGAIN, "it is linking code") : OB_OK;
}

static CUresult require_notes(void *real, const void *notes, void *unused)
{
    (void)real, (void)unused;
    return notes != NULL ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* A function's say where its parameters lie. */
static bool has_notes(ob_handle_kind kind, ob_handle name)
{
    return ob_handles_read_notes(kind, name, require_notes, NULL) == CUDA_SUCCESS;
}

/* A primary context keeps its name while it does not exist, and so may a node of a graph that has gone. */
static ob_status send_names(ob_record_kind kind, ob_error *error)
{
    ob_handle_list all;
    ob_draft draft = {.has_failed = !ob_handles_list(&all)};
    for (const ob_handle_facts *each = all.each; each < all.each + all.count; each++) {
        if (kind == OB_RECORD_NEEDED && (each->kind == OB_HANDLE_CUcontext || each->kind == OB_HANDLE_CUgraphNode))
            continue;
        ob_draft_word(&draft, each->name);
        ob_draft_word(&draft, each->kind);
        ob_draft_word(&draft, has_notes(each->kind, each->name));
    }
    free(all.each);
    return ob_outlet_send(kind, &draft, error);
}

ob_status ob_census_send_survivors(ob_error *error)
{
    return send_names(OB_RECORD_SURVIVORS, error);
}

void ob_census_take_needed(ob_reader *record)
{
    while (ob_reader_has_more(record)) {
        ob_handle name = ob_get_word(record);
        uint64_t kind = ob_get_word(record);
        bool needs_notes = ob_get_word(record) != 0;
        if (!ob_handles_is_live(name) || (needs_notes && !has_notes((ob_handle_kind)kind, name)))
            ob_outbox_give_up("nothing says how to rebuild one of the session's handles, of kind %u", (unsigned)kind);
    }
}

/* For what the program destroyed after it had been rebuilt here. */
static CUresult destroy(const ob_handle_facts *gone)
{
    ob_move_enter(gone->owner);
    switch (gone->kind) {
    case OB_HANDLE_CUstream:
        return ob_driver.cuStreamDestroy_v2(gone->real);
    case OB_HANDLE_CUevent:
        return ob_driver.cuEventDestroy_v2(gone->real);
    case OB_HANDLE_CUarray:
        return ob_driver.cuArrayDestroy(gone->real);
    case OB_HANDLE_CUmemoryPool:
        return ob_driver.cuMemPoolDestroy(gone->real);
    case OB_HANDLE_CUmodule:
        return ob_driver.cuModuleUnload(gone->real);
    case OB_HANDLE_CUlibrary:
        return ob_driver.cuLibraryUnload(gone->real);
    case OB_HANDLE_CUfunction:
    case OB_HANDLE_CUkernel:
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

void ob_census_take_survivors(ob_reader *record)
{
    ob_table living = {0};
    while (ob_reader_has_more(record)) {
        ob_handle name = ob_get_word(record);
        ob_get_bytes(record, (size_t)2 * OB_WORD);
        if (name == 0 || !ob_table_put(&living, name, &living))
            ob_arrival_refuse();
    }
    ob_handle_list all;
    ob_arrival_must(ob_handles_list(&all) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY, "its handles");
    for (const ob_handle_facts *each = all.each; each < all.each + all.count; each++) {
        if (ob_table_get(&living, each->name) != NULL ||
            (each->owner != 0 && ob_table_get(&living, each->owner) == NULL))
            continue;
        ob_arrival_must(destroy(each), "what the program destroyed meanwhile");
        ob_handles_remove(each->name);
        if (each->kind == OB_HANDLE_CUmodule || each->kind == OB_HANDLE_CUlibrary)
            ob_variables_note_unloaded(each->name);
    }
    free(all.each);
    ob_table_clear(&living, NULL);
}

/* ---- Counts ---- */

static uint64_t moves;

static ob_status send_counters(ob_error *error)
{
    ob_draft draft = {0};
    ob_draft_word(&draft, moves + 1);
    ob_draft_word(&draft, ob_handles_last());
    ob_draft_word(&draft, ob_parcel_taken_count());
    ob_draft_word(&draft, ob_own_account->spares);
    for (CUdevice device = 0; device < OB_MAX_GPUS; device++)
        ob_draft_word(&draft, ob_own_account->headroom[device]);
    return ob_outlet_send(OB_RECORD_COUNTERS, &draft, error);
}

ob_status ob_census_send(ob_error *error)
{
    ob_status status = send_names(OB_RECORD_NEEDED, error);
    return status == OB_OK ? send_counters(error) : status;
}

void ob_census_take_counters(ob_reader *record)
{
    moves = ob_get_word(record);
    ob_event_times_begin_era(moves);
    ob_handles_go_on_from(ob_get_word(record));
    ob_parcel_go_on_from(ob_get_word(record));
    ob_own_account->spares = ob_get_word(record);
    ob_live_contexts contexts;
    ob_contexts_list(&contexts);
    for (CUdevice device = 0; device < OB_MAX_GPUS; device++) {
        uint64_t promised = ob_get_word(record);
        if (promised > 0 && (ob_move_enter(ob_contexts_find(&contexts, device)) != CUDA_SUCCESS ||
                             !ob_headroom_promise(device, promised)))
            ob_arrival_must(CUDA_ERROR_OUT_OF_MEMORY, "the memory that is held ahead");
    }
}
