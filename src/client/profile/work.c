#include "client/profile/work.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/model/device.h"
#include "client/profile/clock.h"
#include "client/profile/observer.h"
#include "client/profile/trace.h"

#define LATEST_TIME (INT64_C(1) << 60) /* so that no sum of times overflows */

/* Each is used only by the thread that is reading from its server. */
static struct server {
    ob_worker_clock clock;
    ob_buffer names; /* pointers */
    size_t name_bytes;
} servers[OB_MAX_SERVERS];

static bool is_time(int64_t time)
{
    return time > 0 && time < LATEST_TIME;
}

static ob_status take_clock(ob_session *session, const ob_notice *notice)
{
    int64_t asked = (int64_t)notice->subject, there = (int64_t)notice->detail, now = ob_now();
    if (notice->size > 0 || !is_time(asked) || asked > now || !is_time(there))
        return OB_INVALID;
    ob_worker_clock_sample(&servers[session->number].clock, asked, there, now);
    return OB_OK;
}

static ob_status take_name(ob_session *session, const ob_notice *notice)
{
    struct server *server = &servers[session->number];
    if (notice->size >= OB_MAX_KERNEL_NAME || (server->name_bytes += notice->size + 1) > OB_MAX_KERNEL_NAME_BYTES)
        return OB_INVALID;
    char *name = calloc(1, notice->size + 1);
    uint8_t *place = name != NULL ? ob_buffer_extend(&server->names, sizeof name) : NULL;
    if (place == NULL) {
        free(name);
        return OB_NO_MEMORY;
    }
    memcpy(place, &name, sizeof name);
    return notice->size > 0 ? ob_link_read(session->connection.link, name, notice->size) : OB_OK;
}

static ob_status take_record(ob_session *session)
{
    struct server *server = &servers[session->number];
    ob_work work;
    ob_work_record *record = &work.record;
    ob_status status = ob_link_read(session->connection.link, record, sizeof *record);
    if (status != OB_OK)
        return status;
    if (!is_time(record->start) || !is_time(record->end) || record->end < record->start ||
        record->kind >= OB_WORK_KINDS || record->from >= OB_WORK_MEMORIES || record->to >= OB_WORK_MEMORIES ||
        record->name > server->names.size / sizeof(char *))
        return OB_INVALID;
    work.name = record->name > 0 ? ((char **)server->names.bytes)[record->name - 1] : "unknown";
    record->device = ob_device_from_wire(session, record->device);
    if (!server->clock.is_known || !ob_device_exists(record->device))
        return OB_OK;
    ob_worker_clock_translate(&server->clock, &record->start, &record->end);
    const ob_observer *observer = ob_observer_get();
    if (observer != NULL)
        observer->take_work(&work);
    if (ob_timeline_is_on())
        ob_trace_add_work(&work);
    return OB_OK;
}

static ob_status take_records(ob_session *session, const ob_notice *notice)
{
    const ob_observer *observer = ob_observer_get();
    if (observer != NULL)
        observer->note_lost(notice->detail);
    ob_status status = notice->size % sizeof(ob_work_record) == 0 ? OB_OK : OB_INVALID;
    for (size_t left = notice->size; left > 0 && status == OB_OK; left -= sizeof(ob_work_record))
        status = take_record(session);
    return status;
}

ob_status ob_work_receive(ob_session *session, const ob_notice *notice)
{
    switch (notice->code) {
    case OB_PROFILE_WORK:
        return take_records(session, notice);
    case OB_PROFILE_NAME:
        return take_name(session, notice);
    case OB_PROFILE_CLOCK:
        return take_clock(session, notice);
    default:
        return OB_INVALID;
    }
}
