#include "client/transfer/holdings.h"

#include <pthread.h>

#include "base/table.h"
#include "content/sealed.h"
#include "protocol/cuda/parcel.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table held; /* a set: each value points at the table */

static void add(uint64_t key)
{
    pthread_mutex_lock(&lock);
    if (held.count >= OB_MAX_HOLDINGS) /* most have been evicted by now */
        ob_table_clear(&held, NULL);
    if (key != 0)
        ob_table_put(&held, key, &held);
    pthread_mutex_unlock(&lock);
}

ob_status ob_holdings_receive(ob_link *link, const ob_notice *notice)
{
    uint64_t keys[512];
    if (notice->size % sizeof *keys != 0)
        return OB_INVALID;
    for (size_t left = notice->size, size; left > 0; left -= size) {
        size = ob_min(left, sizeof keys);
        ob_status status = ob_link_read(link, keys, size);
        if (status != OB_OK)
            return status;
        for (size_t i = 0; i < size / sizeof *keys; i++)
            add(keys[i]);
    }
    return OB_OK;
}

static uint64_t key_of(const ob_digest *digest)
{
    ob_digest name = ob_sealed_name(digest);
    return ob_digest_key(&name);
}

bool ob_holdings_include(const ob_digest *digest)
{
    pthread_mutex_lock(&lock);
    bool included = ob_table_get(&held, key_of(digest)) != NULL;
    pthread_mutex_unlock(&lock);
    return included;
}

void ob_holdings_add(const ob_digest *digest)
{
    add(key_of(digest));
}

void ob_holdings_remove(const ob_digest *digest)
{
    pthread_mutex_lock(&lock);
    ob_table_remove(&held, key_of(digest));
    pthread_mutex_unlock(&lock);
}
