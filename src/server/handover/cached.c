#include "server/handover/cached.h"

#include <fcntl.h>

#include "base/clock.h"
#include "base/table.h"
#include "content/sealed.h"
#include "protocol/cuda/parcel.h"
#include "server/core/outbox.h"
#include "server/core/worker_config.h"

/* ---- Leaving ---- */

static ob_table held; /* a set */

void ob_cached_adopt(ob_buffer holdings)
{
    ob_table_clear(&held, NULL);
    for (size_t i = 0; i < holdings.size / sizeof(uint64_t); i++) {
        uint64_t key = ((const uint64_t *)holdings.bytes)[i];
        if (key != 0)
            ob_table_put(&held, key, &held); /* one that is left out crosses */
    }
    ob_buffer_free(&holdings);
}

bool ob_cached_find(const void *bytes, size_t size, ob_cached_piece *found)
{
    if (held.count == 0 || size <= sizeof *found)
        return false;
    found->size = size;
    ob_digest_piece(bytes, size, &found->digest);
    ob_digest name = ob_sealed_name(&found->digest);
    return ob_table_get(&held, ob_digest_key(&name)) != NULL;
}

/* ---- Arriving ---- */

static ob_disk_cache disk_cache;
static bool is_open;

void ob_cached_open(void)
{
    const char *folder = ob_worker_config_get()->cache.folder;
    ob_buffer keys = {0};
    is_open = folder[0] != '\0' && ob_disk_cache_open(AT_FDCWD, folder, OB_SEALED_FORMAT, false, &disk_cache);
    if (is_open && ob_disk_cache_list(&disk_cache, OB_MAX_HOLDINGS, &keys))
        ob_outbox_send((ob_notice){.type = OB_NOTICE_MOVE, .code = OB_MOVE_HOLDINGS, .size = keys.size}, keys.bytes);
    ob_buffer_free(&keys);
}

void ob_cached_read(const ob_cached_piece *piece, ob_buffer *appended_to)
{
    if (!is_open || piece->size == 0 || piece->size > OB_CONTENT_PIECE)
        ob_arrival_refuse();
    uint8_t *to = ob_buffer_extend(appended_to, piece->size);
    if (to == NULL)
        ob_outbox_give_up("the server is out of memory");
    if (ob_sealed_get(&disk_cache, &piece->digest, to, piece->size, ob_read_clock(CLOCK_REALTIME)) != OB_DISK_CACHE_HIT)
        ob_arrival_start_over("an entry of its cache was damaged or has gone");
}

void ob_cached_close(void)
{
    if (is_open)
        ob_disk_cache_close(&disk_cache);
    is_open = false;
}
