#include "client/nvml/call.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "client/nvml/cache.h"
#include "client/nvml/pids.h"
#include "client/nvml/session.h"
#include "client/nvml/several.h"
#include "nvml_functions.h"

/* The session's lock guards both. */
static void *labels; /* a tsearch tree of strings */
static bool explained[OB_NVML_FUNCTION_COUNT];

static int compare_labels(const void *a, const void *b)
{
    return strcmp(a, b);
}

const char *ob_nvml_label(const ob_nvml_message *reply, uint64_t token)
{
    const ob_nvml_bytes *text = &reply->parts[OB_NVML_LABELS];
    if (token == 0 || token > text->size)
        return NULL;
    char *copy = strndup((const char *)text->data + token - 1, text->size - (token - 1));
    char **kept = copy == NULL ? NULL : tsearch(copy, &labels, compare_labels);
    if (kept == NULL || *kept != copy)
        free(copy);
    return kept == NULL ? NULL : *kept;
}

/* Finds the caller's memory for each slot. A count may come after its array, so sizes start out unbounded. */
static nvmlReturn_t find_slots(const ob_nvml_function *function, void *const *parameters, ob_nvml_bytes *slots)
{
    for (size_t i = 0; i < function->slot_count; i++)
        if (!function->slots[i].pointer.exists)
            slots[i] = (ob_nvml_bytes){parameters[i], SIZE_MAX};
    for (size_t i = 0; i < function->slot_count; i++) {
        const uint8_t *pointer = ob_nvml_locate(slots, function->slots[i].pointer, sizeof(void *));
        if (pointer != NULL)
            memcpy(&slots[i].data, pointer, sizeof(void *));
        size_t size = 0;
        ob_status status = slots[i].data == NULL ? OB_OK : ob_nvml_measure(function, i, slots, &size);
        if (status != OB_OK)
            return status == OB_VERSION ? NVML_ERROR_ARGUMENT_VERSION_MISMATCH : NVML_ERROR_INVALID_ARGUMENT;
        slots[i].size = size;
    }
    return NVML_SUCCESS;
}

static void resolve_labels(const ob_nvml_field *field, const ob_nvml_bytes *slots, const ob_nvml_message *reply)
{
    uint8_t *at;
    for (size_t i = 0; (at = ob_nvml_field_at(reply->parts, field, i)) != NULL; i++) {
        uint64_t token;
        memcpy(&token, at, sizeof token);
        const char *label = ob_nvml_label(reply, token);
        memcpy(at, label != NULL ? (const uint8_t *)&label : ob_nvml_field_at(slots, field, i), sizeof label);
    }
}

/* Old forms of a call take shorter structs than nvml.h now declares, so bytes that NVML left alone are not written. */
static void copy_changes(uint8_t *to, const uint8_t *sent, ob_nvml_bytes received)
{
    for (size_t i = 0; i < received.size; i++)
        if (received.data[i] != sent[i])
            to[i] = received.data[i];
}

static nvmlReturn_t deliver(const ob_nvml_function *function, const ob_nvml_bytes *slots,
                            const ob_nvml_message *request, const ob_nvml_message *reply)
{
    for (size_t i = 0; i < function->slot_count; i++)
        if (reply->parts[i].size > (function->slots[i].input_only ? 0 : slots[i].size))
            return ob_nvml_reject_reply();
    for (size_t i = 0; i < function->field_count; i++)
        if (function->fields[i].role == OB_NVML_LABEL)
            resolve_labels(&function->fields[i], request->parts, reply);
    for (size_t i = 0; i < function->slot_count; i++) {
        if (slots[i].data == NULL || reply->parts[i].data == NULL)
            continue;
        if (ob_nvml_travels_up(&function->slots[i]))
            copy_changes(slots[i].data, request->parts[i].data, reply->parts[i]);
        else
            memcpy(slots[i].data, reply->parts[i].data, reply->parts[i].size);
    }
    return reply->result;
}

/* The request holds a copy, which tells what NVML changed even where two parameters point to the same memory. */
static bool build_request(const ob_nvml_function *function, const ob_nvml_bytes *slots, ob_nvml_message *request)
{
    size_t total = 0;
    for (size_t i = 0; i < function->slot_count; i++)
        total += request->parts[i].size = ob_nvml_travels_up(&function->slots[i]) ? slots[i].size : 0;
    uint8_t *next = request->storage = malloc(total + 1);
    for (size_t i = 0; i < function->slot_count && next != NULL; i++) {
        if (slots[i].data != NULL) {
            request->parts[i].data = memcpy(next, slots[i].data, request->parts[i].size);
            next += request->parts[i].size;
        }
    }
    return next != NULL;
}

static void explain_once(size_t index, nvmlReturn_t result)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    if (explained[index] || !function->refused || result != NVML_ERROR_NO_PERMISSION)
        return;
    explained[index] = true;
    ob_log("%s is refused because it changes a GPU's settings; make that change on the server itself", function->name);
}

nvmlReturn_t ob_nvml_call_on(size_t *server, size_t index, void *const *parameters)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    ob_nvml_bytes slots[OB_NVML_PARTS] = {0};
    ob_nvml_message request = {0}, reply;
    nvmlReturn_t result = find_slots(function, parameters, slots);
    if (result != NVML_SUCCESS)
        return result;
    if (!build_request(function, slots, &request))
        return NVML_ERROR_MEMORY;

    ob_nvml_lock();
    result = ob_nvml_untag_handles(function, request.parts, server);
    if (result == NVML_SUCCESS) {
        ob_nvml_select(*server);
        result = ob_nvml_translate_asked_pid(index, request.parts, *server);
    }
    if (result == NVML_SUCCESS)
        result = ob_nvml_cache_exchange(*server, index, &request, &reply);
    if (result == NVML_SUCCESS) {
        if (reply.result == NVML_SUCCESS)
            ob_nvml_tag_handles(function, reply.parts, *server);
        result = ob_nvml_translate_listed_pids(index, reply.parts, *server);
        if (result == NVML_SUCCESS)
            result = deliver(function, slots, &request, &reply);
        explain_once(index, result);
        free(reply.storage);
    }
    ob_nvml_unlock();
    free(request.storage);
    return result;
}

nvmlReturn_t ob_nvml_call(size_t index, void *const *parameters)
{
    ob_nvml_lock();
    size_t servers = ob_nvml_server_count();
    ob_nvml_unlock();
    return servers > 1 ? ob_nvml_call_several(servers, index, parameters)
                       : ob_nvml_call_on(&(size_t){0}, index, parameters);
}
