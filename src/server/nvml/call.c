#include "server/nvml/call.h"

#include <stdlib.h>
#include <string.h>

#include "nvml_functions.h"
#include "server/nvml/handles.h"
#include "server/nvml/library.h"

/* Zeros after each slot. They end its strings, and take the overrun when NVML trusts a buffer to be large enough. */
enum { SLACK = 64 << 10 };

static void *load_pointer(const uint8_t *at)
{
    void *pointer;
    memcpy(&pointer, at, sizeof pointer);
    return pointer;
}

static uint64_t load_token(const uint8_t *at)
{
    return (uintptr_t)load_pointer(at);
}

static void store_token(uint8_t *at, uint64_t token)
{
    memcpy(at, &token, sizeof token);
}

static void lower_to(uint8_t *at, uint32_t most)
{
    uint32_t value;
    memcpy(&value, at, sizeof value);
    if (value > most)
        memcpy(at, &most, sizeof most);
}

/* Gives each slot memory of the size that the request's own counts call for. */
static nvmlReturn_t build_slots(const ob_nvml_function *function, const ob_nvml_bytes *request, ob_nvml_bytes *slots)
{
    for (size_t i = 0; i < function->slot_count; i++) {
        const ob_nvml_slot *slot = &function->slots[i];
        if (request[i].data == NULL) {
            if (slot->shape == OB_NVML_VALUE)
                return NVML_ERROR_INVALID_ARGUMENT;
            continue;
        }
        size_t size;
        if (ob_nvml_measure(function, i, request, &size) != OB_OK ||
            request[i].size != (ob_nvml_travels_up(slot) ? size : 0))
            return NVML_ERROR_INVALID_ARGUMENT;
        slots[i] = (ob_nvml_bytes){calloc(1, size + SLACK), size};
        if (slots[i].data == NULL)
            return NVML_ERROR_MEMORY;
        memcpy(slots[i].data, request[i].data, request[i].size);
    }
    return NVML_SUCCESS;
}

/* A struct that stops inside a pointer would leave some of the client's bytes in it. */
static bool is_cut(const ob_nvml_bytes *slots, ob_nvml_place place)
{
    return ob_nvml_locate(slots, place, 1) != NULL && ob_nvml_locate(slots, place, sizeof(void *)) == NULL;
}

static nvmlReturn_t link_slots(const ob_nvml_function *function, ob_nvml_bytes *slots)
{
    for (size_t i = 0; i < function->slot_count; i++) {
        const ob_nvml_slot *slot = &function->slots[i];
        if (is_cut(slots, slot->pointer))
            return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
        uint8_t *pointer = ob_nvml_locate(slots, slot->pointer, sizeof(void *));
        if (pointer != NULL)
            store_token(pointer, (uintptr_t)slots[i].data);
        uint8_t *count = ob_nvml_locate(slots, slot->count, sizeof(uint32_t));
        if (count != NULL && slots[i].data != NULL && !ob_nvml_travels_up(slot))
            lower_to(count, slots[i].size / slot->size);
    }
    return NVML_SUCCESS;
}

static nvmlReturn_t import_field(const ob_nvml_field *field, ob_nvml_bytes *slots)
{
    if (field->role != OB_NVML_AT_MOST && is_cut(slots, field->place))
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    uint8_t *at;
    for (size_t i = 0; (at = ob_nvml_field_at(slots, field, i)) != NULL; i++) {
        if (field->role == OB_NVML_AT_MOST) {
            lower_to(at, field->detail);
        } else if (field->role == OB_NVML_HANDLE_OUT || field->role == OB_NVML_LABEL) {
            store_token(at, 0);
        } else if (load_token(at) != 0) { /* NVML has its own answer to a null handle. */
            void *handle = ob_nvml_handle_find(load_token(at), field->detail);
            if (handle == NULL)
                return ob_nvml_library_is_initialized() ? NVML_ERROR_INVALID_ARGUMENT : NVML_ERROR_UNINITIALIZED;
            store_token(at, (uintptr_t)handle);
        }
    }
    return NVML_SUCCESS;
}

/* Returns what stands for the label in a reply, or 0 when out of memory. */
static uint64_t append_label(ob_nvml_bytes *labels, const char *label)
{
    size_t offset = labels->size, size = strlen(label) + 1;
    uint8_t *grown = realloc(labels->data, offset + size);
    if (grown == NULL)
        return 0;
    memcpy(grown + offset, label, size);
    *labels = (ob_nvml_bytes){grown, offset + size};
    return offset + 1;
}

/* Leaves none of the worker's addresses in the field. False when out of memory. */
static bool export_field(const ob_nvml_field *field, const ob_nvml_bytes *request, ob_nvml_bytes *slots, bool succeeded)
{
    uint8_t *at;
    for (size_t i = 0; (at = ob_nvml_field_at(slots, field, i)) != NULL; i++) {
        const uint8_t *sent = ob_nvml_field_at(request, field, i);
        bool is_output = field->role == OB_NVML_HANDLE_OUT || field->role == OB_NVML_LABEL;
        if (is_output && load_pointer(at) != NULL) {
            uint64_t token = field->role == OB_NVML_LABEL ? append_label(&slots[OB_NVML_LABELS], load_pointer(at))
                                                          : ob_nvml_handle_token(load_pointer(at), field->detail);
            if (token == 0)
                return false;
            store_token(at, token);
        } else if (sent != NULL && field->role != OB_NVML_LABEL) {
            memcpy(at, sent, field->role == OB_NVML_AT_MOST ? sizeof(uint32_t) : sizeof(void *));
            if (field->role == OB_NVML_HANDLE_FREED && succeeded)
                ob_nvml_handle_forget(load_token(sent));
        }
    }
    return true;
}

/* How much of an output NVML filled: what it says, or what it visibly wrote, even in a call that failed. */
static size_t filled_size(const ob_nvml_slot *slot, const ob_nvml_bytes *slots, ob_nvml_bytes output, bool succeeded)
{
    size_t written = output.size;
    while (written > 0 && output.data[written - 1] == 0)
        written--;
    size_t elements = (written + slot->size - 1) / slot->size;
    if (slot->shape == OB_NVML_STRING)
        elements += succeeded || written > 0;
    else if (succeeded)
        elements = ob_max(elements, ob_nvml_count_at(slots, slot->count));
    return ob_min(elements * slot->size, output.size);
}

static bool export_slots(const ob_nvml_function *function, const ob_nvml_bytes *request, ob_nvml_bytes *slots,
                         bool succeeded)
{
    for (size_t i = 0; i < function->slot_count; i++) {
        const ob_nvml_slot *slot = &function->slots[i];
        uint8_t *pointer = ob_nvml_locate(slots, slot->pointer, sizeof(void *));
        if (pointer != NULL)
            memcpy(pointer, ob_nvml_locate(request, slot->pointer, sizeof(void *)), sizeof(void *));
        if (!ob_nvml_travels_up(slot))
            slots[i].size = filled_size(slot, slots, slots[i], succeeded);
    }
    for (size_t i = 0; i < function->field_count; i++)
        if (!export_field(&function->fields[i], request, slots, succeeded))
            return false;
    for (size_t i = 0; i < function->slot_count; i++)
        if (function->slots[i].input_only)
            slots[i].size = 0;
    return true;
}

nvmlReturn_t ob_nvml_run(size_t index, void *entry, const ob_nvml_bytes *request, ob_nvml_bytes *reply)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    nvmlReturn_t result = build_slots(function, request, reply);
    if (result == NVML_SUCCESS)
        result = link_slots(function, reply);
    for (size_t i = 0; i < function->field_count && result == NVML_SUCCESS; i++)
        result = import_field(&function->fields[i], reply);

    if (result == NVML_SUCCESS) {
        void *arguments[OB_NVML_MAX_SLOTS];
        for (size_t i = 0; i < OB_NVML_MAX_SLOTS; i++)
            arguments[i] = reply[i].data;
        result = ob_nvml_invoke(index, entry, arguments);
        if (export_slots(function, request, reply, result == NVML_SUCCESS))
            return result;
        result = NVML_ERROR_MEMORY;
    }
    for (size_t i = 0; i < OB_NVML_PARTS; i++)
        reply[i].size = 0;
    return result;
}
