#include "server/move/variables.h"

#include <stdlib.h>

#include "base/table.h"
#include "protocol/cuda/module.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/handover/outlet.h"
#include "server/memory/memory.h"
#include "server/placement/managed_placement.h"
#include "server/placement/placement.h"

/* The variables of one module, or of one library in one context. A library also has one with no context, for its
 * __managed__ variables. */
typedef struct instance {
    ob_handle name, context;
    ob_draft places, managed; /* of ob_wanted_place */
} instance;

static ob_table instances; /* that were sent, or have arrived */

static uint64_t key_for(ob_handle name, ob_handle context)
{
    return ob_hash(name, &context, sizeof context);
}

static void free_instance(void *gone)
{
    ob_buffer_free(&((instance *)gone)->places.buffer);
    ob_buffer_free(&((instance *)gone)->managed.buffer);
    free(gone);
}

static instance *add_instance(ob_handle name, ob_handle context)
{
    instance *added = malloc(sizeof *added);
    if (added != NULL && ob_table_put(&instances, key_for(name, context), added))
        return memcpy(added, &(instance){.name = name, .context = context}, sizeof *added);
    free(added);
    return NULL;
}

static ob_wanted_place *places_in(const ob_draft *list, size_t *count)
{
    *count = list->buffer.size / sizeof(ob_wanted_place);
    return (ob_wanted_place *)list->buffer.bytes;
}

void ob_variables_forget(void)
{
    ob_table_clear(&instances, free_instance);
}

/* Asking for a library's variable in a context loads them all into that, unless they are there. */
static CUresult locate(void *code, bool is_module, const instance *within, const char *name, ob_wanted_place *place)
{
    CUdeviceptr address = 0;
    size_t size = 0;
    CUresult result = is_module              ? ob_driver.cuModuleGetGlobal_v2(&address, &size, code, name)
                      : within->context != 0 ? ob_driver.cuLibraryGetGlobal(&address, &size, code, name)
                                             : ob_driver.cuLibraryGetManaged(&address, &size, code, name);
    *place = (ob_wanted_place){address, size, result == CUDA_SUCCESS ? ob_memory_buffer_id(address) : 0};
    return result;
}

/* ---- Leaving ---- */

static bool is_managed(uint64_t address)
{
    unsigned managed = 0;
    ob_driver.cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, address);
    return managed != 0;
}

/* The caller holds the contexts. A library may have nothing for this context's device. */
static ob_status list_variables(const ob_code *code, instance *into, ob_draft *draft, ob_error *error)
{
    ob_table seen = {0};
    ob_status status = ob_move_check(ob_move_enter(ob_contexts_or_any(into->context)), "find its variables", error);
    const ob_buffer *names = &code->symbols.variables.buffer;
    for (ob_reader rest = ob_reader_over(names->bytes, names->size); status == OB_OK && ob_reader_has_more(&rest);) {
        const char *name = ob_get_string(&rest);
        ob_wanted_place place;
        CUresult result = locate(code->real, code->context != 0, into, name, &place);
        if (result == CUDA_ERROR_NO_BINARY_FOR_GPU)
            break;
        if (result != CUDA_ERROR_NOT_FOUND)
            status = ob_move_check(result, "find its variables", error);
        if (result != CUDA_SUCCESS || place.size == 0 || ob_table_get(&seen, place.address) != NULL)
            continue;
        ob_draft *list = is_managed(place.address) ? &into->managed : &into->places;
        if (list == &into->managed && !code->symbols.has_managed)
            status = ob_error_set(error, OB_INVALID, "it has __managed__ variables that its code does not declare");
        if (list == &into->managed && into->context != code->context)
            continue;
        ob_draft_block(draft, name, strlen(name) + 1);
        ob_draft_value(draft, &place, sizeof place);
        ob_draft_word(draft, list == &into->managed);
        ob_draft_value(list, &place, sizeof place);
        draft->has_failed |= list->has_failed || !ob_table_put(&seen, place.address, &seen);
    }
    ob_table_clear(&seen, NULL);
    return status;
}

/* An instance that is yet to be sent. */
typedef struct novelty {
    const ob_code *code;
    ob_handle context;
    uint64_t turn; /* of its first variable, or zero */
    ob_draft variables;
} novelty;

/* The earliest, with `turn` among them unless that is zero. */
static uint64_t first_turn(const ob_draft *list, uint64_t turn)
{
    size_t count;
    const ob_wanted_place *places = places_in(list, &count);
    for (size_t i = 0; i < count; i++)
        turn = turn == 0 ? places[i].turn : ob_min(turn, places[i].turn);
    return turn;
}

static ob_status note_if_new(const ob_code *code, ob_handle context, ob_draft *novelties, ob_error *error)
{
    if (ob_table_get(&instances, key_for(code->name, context)) != NULL)
        return OB_OK;
    instance *added = add_instance(code->name, context);
    ob_status status = added != NULL ? ob_contexts_hold(error) : ob_error_no_memory(error);
    if (status != OB_OK)
        return status;
    novelty found = {.code = code, .context = context};
    bool is_there = !code->is_unloaded;
    if (is_there && (context != 0 || code->symbols.has_managed))
        status = list_variables(code, added, &found.variables, error);
    ob_contexts_release();
    const instance *load = ob_table_get(&instances, key_for(code->name, code->context));
    found.turn = ob_max(first_turn(&added->places, first_turn(&added->managed, 0)),
                        load != added ? first_turn(&load->managed, 0) : 0);
    bool counts = status == OB_OK && is_there && (context == code->context || added->places.buffer.size > 0);
    if (counts)
        ob_draft_value(novelties, &found, sizeof found);
    if (!counts || novelties->has_failed)
        ob_buffer_free(&found.variables.buffer);
    return status == OB_OK && novelties->has_failed ? ob_error_no_memory(error) : status;
}

/* A library's load comes before its variables. */
static int compare_turns(const void *a, const void *b)
{
    const novelty *first = a, *second = b;
    if (first->turn != second->turn)
        return first->turn > second->turn ? 1 : -1;
    if (first->code != second->code)
        return first->code->serial > second->code->serial ? 1 : -1;
    return (first->context > second->context) - (first->context < second->context);
}

/* Each image goes by itself, since the cache may have its pieces. */
static ob_status send_load(const ob_buffer *load, ob_error *error)
{
    ob_status status = OB_OK;
    const uint8_t *sent = load->bytes;
    ob_reader images = ob_reader_over(load->bytes, load->size);
    ob_get_bytes(&images, sizeof(ob_jit_options));
    while (status == OB_OK && ob_reader_has_more(&images)) {
        size_t size;
        const uint8_t *image = ob_get_block(&images, &size);
        if ((status = ob_outlet_send_start(OB_RECORD_CODE, sent, (size_t)(image - sent), false, error)) == OB_OK)
            status = ob_outlet_send_start(OB_RECORD_CODE, image, size, true, error);
        sent = image + size;
    }
    size_t padding = (size_t)(load->bytes + load->size - sent);
    return status == OB_OK ? ob_outlet_send_start(OB_RECORD_CODE, sent, padding, false, error) : status;
}

static ob_status send_novelty(novelty *sent, ob_error *error)
{
    const ob_buffer *load = &sent->code->load.buffer;
    bool loads = sent->context == sent->code->context;
    uint64_t head[] = {sent->code->name, sent->context, loads ? load->size : 0};
    ob_status status = ob_outlet_send_start(OB_RECORD_CODE, head, sizeof head, false, error);
    if (status == OB_OK && loads)
        status = send_load(load, error);
    return status == OB_OK ? ob_outlet_send(OB_RECORD_CODE, &sent->variables, error) : status;
}

/* A slot of small ones is listed by the variable at its start. Without one the move fails, where they are placed. */
static ob_status add_managed_slots(ob_buffer *regions, ob_error *error)
{
    for (size_t i = 0; i < instances.capacity; i++) {
        const instance *each = instances.slots[i].key != 0 ? instances.slots[i].value : NULL;
        size_t count = 0;
        const ob_wanted_place *places = each != NULL ? places_in(&each->managed, &count) : NULL;
        for (size_t j = 0; j < count; j++) {
            if (places[j].address % OB_SLOT != 0)
                continue;
            ob_region *added = (ob_region *)ob_buffer_extend(regions, sizeof *added);
            if (added == NULL)
                return ob_error_no_memory(error);
            *added = (ob_region){ob_region_serial_at(places[j].address), OB_REGION_MANAGED_VARIABLES,
                                 .address = places[j].address, .size = ob_align_up(places[j].size, OB_SLOT)};
        }
    }
    return OB_OK;
}

ob_status ob_variables_find(const ob_code_list *all, const ob_live_contexts *contexts, ob_draft *novelties,
                            ob_buffer *regions, ob_error *error)
{
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < all->count; i++) {
        const ob_code *code = all->each[i];
        if (code->context == 0)
            status = note_if_new(code, 0, novelties, error);
        for (size_t j = 0; status == OB_OK && j < contexts->count; j++)
            if (code->context == 0 || code->context == contexts->each[j].name)
                status = note_if_new(code, contexts->each[j].name, novelties, error);
    }
    return status == OB_OK ? add_managed_slots(regions, error) : status;
}

/* In the order in which the driver allocated their variables. Each then finds the gaps that it found here, which later
 * variables may have filled. That is not the order of the loads: a library's come when it is first used. */
ob_status ob_variables_send_code(ob_draft *novelties, ob_error *error)
{
    novelty *each = (novelty *)novelties->buffer.bytes;
    size_t count = novelties->buffer.size / sizeof *each;
    if (count > 0)
        qsort(each, count, sizeof *each, compare_turns);
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < count; i++)
        status = send_novelty(&each[i], error);
    return status;
}

void ob_variables_free_novelties(ob_draft *novelties)
{
    for (size_t i = 0; i < novelties->buffer.size / sizeof(novelty); i++)
        ob_buffer_free(&((novelty *)novelties->buffer.bytes)[i].variables.buffer);
    ob_buffer_free(&novelties->buffer);
}

static ob_status send_values(const instance *sent, const ob_draft *list, ob_error *error)
{
    size_t count;
    const ob_wanted_place *places = places_in(list, &count);
    if (count == 0)
        return OB_OK;
    ob_handle context = ob_contexts_or_any(sent->context);
    ob_draft draft = {0};
    ob_draft_word(&draft, context);
    CUresult result = ob_move_enter(context);
    for (size_t i = 0; result == CUDA_SUCCESS && i < count; i++) {
        ob_draft_value(&draft, &places[i], sizeof *places);
        uint8_t *to = ob_buffer_extend(&draft.buffer, ob_value_wire_size(places[i].size));
        result = to == NULL ? CUDA_ERROR_OUT_OF_MEMORY
                            : ob_driver.cuMemcpyDtoH_v2(memset(to, 0, ob_value_wire_size(places[i].size)),
                                                        places[i].address, places[i].size);
    }
    if (result == CUDA_SUCCESS)
        return ob_outlet_send(OB_RECORD_VARIABLES, &draft, error);
    ob_buffer_free(&draft.buffer);
    return ob_move_check(result, "read its variables", error);
}

ob_status ob_variables_send(ob_error *error)
{
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < instances.capacity; i++) {
        const instance *each = instances.slots[i].key != 0 ? instances.slots[i].value : NULL;
        if (each != NULL && ob_handles_is_live(each->name) &&
            (status = send_values(each, &each->places, error)) == OB_OK)
            status = send_values(each, &each->managed, error);
    }
    return status;
}

/* ---- Arriving ---- */

static void confirm_places(const instance *added, ob_reader variables)
{
    ob_handle name = added->name;
    void *code;
    bool is_module = ob_handles_import(OB_HANDLE_CUmodule, name, &code);
    if (!is_module)
        code = ob_arrival_import(OB_HANDLE_CUlibrary, name);
    while (ob_reader_has_more(&variables)) {
        const char *variable = ob_get_string(&variables);
        ob_wanted_place wanted, found;
        ob_get_value(&variables, &wanted, sizeof wanted);
        ob_get_word(&variables);
        ob_arrival_must(locate(code, is_module, added, variable, &found), "its variables");
        if (found.address != wanted.address || found.size != wanted.size)
            ob_outbox_give_up("its driver puts the variable %.100s at %#llx, and not at %#llx", variable,
                              (CUdeviceptr)found.address, (CUdeviceptr)wanted.address);
    }
}

void ob_variables_take_code(ob_reader *record)
{
    ob_handle name = ob_get_word(record), context = ob_get_word(record);
    size_t load_size, count;
    void *load = ob_get_block(record, &load_size);
    instance *added = ob_table_get(&instances, key_for(name, context)) == NULL ? add_instance(name, context) : NULL;
    ob_reader variables = *record;
    while (added != NULL && ob_reader_has_more(record)) {
        ob_wanted_place place;
        record->failed |= ob_get_string(record) == NULL;
        ob_get_value(record, &place, sizeof place);
        ob_draft_value(ob_get_word(record) != 0 ? &added->managed : &added->places, &place, sizeof place);
    }
    if (!ob_handles_is_name(name) || added == NULL || added->places.has_failed || added->managed.has_failed ||
        record->failed)
        ob_arrival_refuse();
    ob_arrival_must(ob_move_enter(ob_contexts_or_any(context)), "its code");
    ob_wanted_place *places = places_in(&added->managed, &count);
    ob_place_managed_variables(places, count);
    places = places_in(&added->places, &count);
    if (count > 0)
        count = ob_place_variables_begin(context, places, count);
    added->places.buffer.size = count * sizeof *places;
    if (load_size > 0)
        ob_code_load(name, context, ob_reader_over(load, load_size));
    confirm_places(added, variables);
    ob_place_variables_end(context, places, count);
}

void ob_variables_take(ob_reader *record)
{
    ob_arrival_must(ob_move_enter(ob_get_word(record)), "its variables");
    while (ob_reader_has_more(record)) {
        ob_wanted_place place;
        ob_get_value(record, &place, sizeof place);
        const void *bytes = ob_get_bytes(record, place.size);
        if (bytes != NULL)
            ob_arrival_must(ob_driver.cuMemcpyHtoD_v2(place.address, bytes, place.size), "its variables");
    }
}

void ob_variables_note_unloaded(ob_handle name)
{
    for (size_t i = 0; i < instances.capacity; i++) {
        const instance *each = instances.slots[i].key != 0 ? instances.slots[i].value : NULL;
        size_t count = 0;
        const ob_wanted_place *places = each != NULL && each->name == name ? places_in(&each->places, &count) : NULL;
        for (size_t j = 0; j < count; j++)
            ob_placement_note_freed(places[j].address);
    }
}
