#include "client/model/device.h"

#include "base/clock.h"
#include "client/model/context.h"
#include "generated/client_calls.h"

#define AMPLE ((size_t)1 << 30)
#define FIGURE_LIFE (10 * OB_SECOND) /* other processes use the device too */

ob_device *ob_devices;
int ob_device_count;

void ob_device_note_free(CUdevice device, size_t free)
{
    ob_devices[device].free = free;
    ob_devices[device].free_good_until = ob_now() + FIGURE_LIFE;
}

void ob_device_note_taken(CUdevice device, size_t size)
{
    if (!ob_device_exists(device))
        return;
    ob_device *record = &ob_devices[device];
    if (record->free >= AMPLE && record->free - AMPLE < size) /* frees were not counted, so there may be more */
        record->free_good_until = 0;
    record->free -= ob_min(size, record->free);
}

bool ob_device_has_ample_memory(ob_thread *thread, ob_context *context)
{
    CUdevice device = context->facts.device;
    if (ob_now() >= ob_devices[device].free_good_until) {
        ob_context *target = thread->target;
        size_t free = 0;
        thread->target = context;
        ob_call_cuMemGetInfo_v2(thread, &free, &(size_t){0});
        thread->target = target;
        ob_device_note_free(device, free);
    }
    return ob_devices[device].free >= AMPLE;
}

CUdevice ob_device_to_wire(const ob_session *session, CUdevice device)
{
    if (ob_likely(ob_session_count == 1) || device < 0)
        return device;
    return ob_device_exists(device) && ob_devices[device].session == session ? ob_devices[device].on_wire
                                                                             : OB_MAX_DEVICES;
}

CUdevice ob_device_from_wire(const ob_session *session, CUdevice ordinal)
{
    for (CUdevice device = 0; device < ob_device_count; device++)
        if (ob_devices[device].session == session && ob_devices[device].on_wire == ordinal)
            return device;
    return ordinal < 0 ? ordinal : CU_DEVICE_INVALID;
}

static void change_locations(__typeof__(ob_device_to_wire) *change, const ob_session *session, uint8_t *array,
                             size_t size, size_t element_size, size_t offset)
{
    for (size_t at = 0; ob_session_count > 1 && array != NULL && at < size; at += element_size) {
        CUmemLocation *location = (CUmemLocation *)(array + at + offset);
        if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
            location->id = change(session, location->id);
    }
}

void ob_locations_to_wire(const ob_session *session, void *array, size_t size, size_t element_size, size_t offset)
{
    change_locations(ob_device_to_wire, session, array, size, element_size, offset);
}

void ob_locations_from_wire(const ob_session *session, void *array, size_t size, size_t element_size, size_t offset)
{
    change_locations(ob_device_from_wire, session, array, size, element_size, offset);
}
