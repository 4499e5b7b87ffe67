/* Where large payloads land. Any piece may come first, so each one's tag tells what the program's placer is given. */
#include "library/library.h"

enum { OFFSET_BITS = 17, CHANNEL_BITS = 8, REPLY_SHIFT = OFFSET_BITS + CHANNEL_BITS };

_Static_assert(OB_MAX_METADATA < 1 << OFFSET_BITS && 1 << OFFSET_BITS <= OB_LINK_MAX_PLACE_OFFSET, "an offset fits");
_Static_assert(OB_PLACING_MAX_REPLY_TO == UINT64_MAX >> REPLY_SHIFT, "the rest of a tag is for reply_to");

uint64_t ob_placing_tag(size_t offset, uint32_t channel, uint64_t reply_to)
{
    bool fits = reply_to <= OB_PLACING_MAX_REPLY_TO;
    return fits ? reply_to << REPLY_SHIFT | (uint64_t)channel << OFFSET_BITS | offset : 0;
}

static ob_link_place place(void *context, uint64_t tag, size_t size)
{
    const ob_endpoint *endpoint = context;
    size_t offset = tag % (1 << OFFSET_BITS);
    if (offset >= size || size - offset > OB_MAX_PAYLOAD)
        return (ob_link_place){0};
    ob_arrival arrival = {.struct_size = sizeof arrival,
                          .reply_to = tag >> REPLY_SHIFT,
                          .payload_size = size - offset,
                          .channel = (uint8_t)(tag >> OFFSET_BITS)};
    return (ob_link_place){endpoint->placer(endpoint->placer_context, &arrival), offset};
}

ob_result ob_endpoint_set_placer(ob_endpoint *endpoint, ob_placer *placer, void *context)
{
    if (endpoint == NULL)
        return ob_result_missing(__func__);
    if (endpoint->is_served)
        return ob_result_fail(OB_RESULT_INVALID, "a handler's endpoint takes no placer; use ob_endpoint_read");
    if (ob_endpoint_check_plain(endpoint) != OB_RESULT_OK)
        return OB_RESULT_INVALID;
    pthread_mutex_lock(&endpoint->placer_lock);
    ob_link_set_placer(endpoint->link, NULL, NULL);
    endpoint->placer = placer;
    endpoint->placer_context = context;
    ob_link_set_placer(endpoint->link, placer != NULL ? place : NULL, endpoint);
    pthread_mutex_unlock(&endpoint->placer_lock);
    return OB_RESULT_OK;
}
