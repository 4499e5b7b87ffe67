#include "server/profile/records.h"

#include <pthread.h>

#include "base/table.h"
#include "protocol/wire.h"
#include "server/core/outbox.h"

enum { RECORDS_IN_A_NOTICE = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table names; /* their numbers, by their hashes */
static size_t name_bytes;
static ob_work_record records[RECORDS_IN_A_NOTICE];
static size_t count, lost;
static bool has_queued;

uint32_t ob_work_records_name(const char *name)
{
    if (name == NULL)
        return 0;
    size_t size = strnlen(name, OB_MAX_KERNEL_NAME - 1);
    uint64_t hash = ob_hash(0, name, size);
    pthread_mutex_lock(&lock);
    uint64_t number = ob_handle_of(ob_table_get(&names, hash));
    if (number == 0 && name_bytes + size + 1 <= OB_MAX_KERNEL_NAME_BYTES &&
        ob_table_put(&names, hash, ob_pointer_to(names.count + 1))) {
        number = names.count;
        name_bytes += size + 1;
        ob_outbox_add((ob_notice){.type = OB_NOTICE_PROFILE, .code = OB_PROFILE_NAME, .size = size}, name);
    }
    pthread_mutex_unlock(&lock);
    return (uint32_t)number;
}

/* The caller holds the lock. */
static void queue_records(void)
{
    ob_notice notice = {.type = OB_NOTICE_PROFILE, .code = OB_PROFILE_WORK, .detail = lost};
    notice.size = count * sizeof *records;
    ob_outbox_add(notice, records);
    count = lost = 0;
    has_queued = true;
}

void ob_work_records_add(const ob_work_record *record)
{
    pthread_mutex_lock(&lock);
    records[count++] = *record;
    if (count == RECORDS_IN_A_NOTICE)
        queue_records();
    pthread_mutex_unlock(&lock);
}

void ob_work_records_note_lost(size_t more)
{
    pthread_mutex_lock(&lock);
    lost += more;
    pthread_mutex_unlock(&lock);
}

void ob_work_records_send(void)
{
    pthread_mutex_lock(&lock);
    if (count > 0 || lost > 0)
        queue_records();
    if (has_queued)
        ob_outbox_flush();
    has_queued = false;
    pthread_mutex_unlock(&lock);
}
