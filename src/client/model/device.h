/* The one list of devices that the program sees, as described at cuInit. Every ordinal in the client is a place in this
 * list. With several servers each has ordinals of its own, which exist only on the wire. */
#pragma once

#include "client/model/model.h"

typedef struct ob_device {
    ob_device_facts facts;
    ob_session *session;
    CUdevice on_wire;
    ob_context *primary;

    /* What the driver last called free, less what has been allocated since. */
    size_t free;
    int64_t free_good_until;

    /* Null until it is first asked for, and while none was chosen: see memory/pool_settings.c. */
    CUmemoryPool default_pool, chosen_pool;

    struct { /* headroom.c */
        uint64_t size, allowance;
        uint64_t demand; /* what has been allocated with no long pause between */
        int64_t last_used;
    } headroom;

    /* Of the primary context: see process/context_life.c. */
    pthread_mutex_t counting;
    unsigned retains, local_retains;
    uint64_t starts_and_ends, state_as_of;
    unsigned state_flags;
    int state_is_active;
} ob_device;

/* Fixed by cuInit. */
extern ob_device *ob_devices;
extern int ob_device_count;

static inline bool ob_device_exists(CUdevice device)
{
    return device >= 0 && device < ob_device_count;
}

static inline int ob_device_attribute(CUdevice device, CUdevice_attribute attribute)
{
    return ob_devices[device].facts.attributes[attribute];
}

void ob_device_note_free(CUdevice device, size_t free);
void ob_device_note_taken(CUdevice device, size_t size);

/* Whether the context's device has room to load any module. Asks the server if what we know is old, or has run low. */
bool ob_device_has_ample_memory(ob_thread *thread, ob_context *context);

/* ---- For the encoders. A negative ordinal stands for the CPU or for no device, and stays as it is. ---- */

/* Another server's device becomes one that this server refuses. */
CUdevice ob_device_to_wire(const ob_session *session, CUdevice device);
CUdevice ob_device_from_wire(const ob_session *session, CUdevice ordinal);

/* Each changes, in place, the CUmemLocation at `offset` in each element of an array. `array` may be null. */
void ob_locations_to_wire(const ob_session *session, void *array, size_t size, size_t element_size, size_t offset);
void ob_locations_from_wire(const ob_session *session, void *array, size_t size, size_t element_size, size_t offset);

/* Each server's driver numbers its contexts, streams, buffers and allocations by itself. With several, the top byte of
 * the program's ids is the session's number plus one. Zero stays zero. */
enum { OB_ID_SESSION_SHIFT = 56 };

static inline uint64_t ob_id_tag(const ob_session *session, uint64_t id)
{
    return ob_session_count > 1 && id != 0 ? (uint64_t)(session->number + 1) << OB_ID_SESSION_SHIFT : 0;
}

static inline uint64_t ob_id_from_wire(const ob_session *session, uint64_t id)
{
    return id + ob_id_tag(session, id);
}

static inline uint64_t ob_id_to_wire(const ob_session *session, uint64_t id)
{
    return id - ob_id_tag(session, id);
}
