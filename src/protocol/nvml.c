#include "protocol/nvml.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT = 4096, VERSION_SHIFT = 24 };

/* The parts follow, in order. */
struct header {
    char name[OB_NVML_MAX_NAME];
    int32_t result;
    uint32_t sizes[OB_NVML_PARTS];
};

ob_status ob_nvml_send(ob_link *link, ob_nvml_message *message)
{
    struct header header = {.result = message->result};
    memcpy(header.name, message->name, sizeof header.name);
    struct iovec pieces[1 + OB_NVML_PARTS] = {{&header, sizeof header}};
    size_t count = 1;
    message->wire_size = sizeof header;
    for (size_t i = 0; i < OB_NVML_PARTS; i++) {
        const ob_nvml_bytes *part = &message->parts[i];
        header.sizes[i] = part->data == NULL ? OB_NVML_NULL : (uint32_t)part->size;
        if (part->data != NULL && part->size > 0) {
            pieces[count++] = (struct iovec){part->data, part->size};
            message->wire_size += part->size;
        }
    }
    return ob_link_send(link, pieces, count);
}

static bool is_sound(const struct header *header, size_t payload)
{
    size_t total = 0;
    for (size_t i = 0; i < OB_NVML_PARTS; i++) {
        if (header->sizes[i] == OB_NVML_NULL)
            continue;
        if (header->sizes[i] > OB_NVML_MAX_BYTES)
            return false;
        total += header->sizes[i];
    }
    return total == payload && memchr(header->name, '\0', sizeof header->name) != NULL;
}

ob_status ob_nvml_receive(ob_link *link, ob_nvml_message *message)
{
    size_t size;
    ob_status status;
    while ((status = ob_link_poll(link, &size)) == OB_AGAIN)
        ob_link_wait(link, -1);
    if (status != OB_OK)
        return status;

    struct header header;
    if (size < sizeof header)
        return OB_INVALID;
    status = ob_link_read(link, &header, sizeof header);
    if (status != OB_OK)
        return status;
    size_t payload = size - sizeof header;
    if (!is_sound(&header, payload))
        return OB_INVALID;
    uint8_t *next = malloc(payload + 1); /* so that an empty part is not a null one */
    if (next == NULL)
        return OB_NO_MEMORY;
    if (payload > 0 && (status = ob_link_read(link, next, payload)) != OB_OK) {
        free(next);
        return status;
    }

    *message = (ob_nvml_message){.result = header.result, .wire_size = size, .storage = next};
    memcpy(message->name, header.name, sizeof message->name);
    for (size_t i = 0; i < OB_NVML_PARTS; i++) {
        if (header.sizes[i] != OB_NVML_NULL) {
            message->parts[i] = (ob_nvml_bytes){next, header.sizes[i]};
            next += header.sizes[i];
        }
    }
    return OB_OK;
}

uint8_t *ob_nvml_locate(const ob_nvml_bytes *parts, ob_nvml_place place, size_t width)
{
    const ob_nvml_bytes *part = &parts[place.slot];
    return place.exists && part->data != NULL && place.offset + width <= part->size ? part->data + place.offset : NULL;
}

uint32_t ob_nvml_count_at(const ob_nvml_bytes *parts, ob_nvml_place place)
{
    uint32_t count = 0;
    const uint8_t *at = ob_nvml_locate(parts, place, sizeof count);
    if (at != NULL)
        memcpy(&count, at, sizeof count);
    return count;
}

uint8_t *ob_nvml_field_at(const ob_nvml_bytes *parts, const ob_nvml_field *field, size_t index)
{
    if (index > 0 && field->stride == 0)
        return NULL;
    ob_nvml_place place = field->place;
    place.offset += index * field->stride;
    return ob_nvml_locate(parts, place, field->role == OB_NVML_AT_MOST ? sizeof(uint32_t) : sizeof(void *));
}

/* A version is usually the struct's size under a version number, but some calls want a bare number or ignore it. */
static ob_status measure_versioned(const ob_nvml_slot *slot, uint32_t version, size_t *size)
{
    size_t stated = version & ((1U << VERSION_SHIFT) - 1);
    bool states_size = version >> VERSION_SHIFT != 0 && stated >= sizeof version;
    *size = states_size ? stated : slot->size;
    return *size <= slot->limit ? OB_OK : OB_VERSION;
}

ob_status ob_nvml_measure(const ob_nvml_function *function, size_t index, const ob_nvml_bytes *parts, size_t *size)
{
    const ob_nvml_slot *slot = &function->slots[index];
    const ob_nvml_bytes *part = &parts[index];
    size_t count = ob_nvml_count_at(parts, slot->count);
    switch (slot->shape) {
    case OB_NVML_VALUE:
    case OB_NVML_FIXED:
        *size = slot->size;
        return OB_OK;
    case OB_NVML_VERSIONED:
        return measure_versioned(slot, ob_nvml_count_at(parts, (ob_nvml_place){true, index, 0}), size);
    case OB_NVML_RECORDS:
        *size = slot->head + count * slot->size;
        return *size <= OB_NVML_MAX_BYTES && (slot->limit == 0 || count <= slot->limit) ? OB_OK : OB_INVALID;
    case OB_NVML_TEXT:
        *size = strnlen((const char *)part->data, ob_min(part->size, MAX_TEXT)) + 1;
        return *size <= MAX_TEXT ? OB_OK : OB_INVALID;
    case OB_NVML_ARRAY:
    case OB_NVML_STRING:
        *size = ob_min(ob_max(count, slot->limit), OB_NVML_MAX_BYTES / slot->size) * slot->size;
        return OB_OK;
    }
    return OB_INVALID;
}
