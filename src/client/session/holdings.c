#include "client/session/holdings.h"

#include "content/sealed.h"
#include "protocol/cuda/parcel.h"

static void add(ob_holdings *held, uint64_t key)
{
    pthread_mutex_lock(&held->lock);
    if (held->keys.count >= OB_MAX_HOLDINGS) /* most have been evicted by now */
        ob_table_clear(&held->keys, NULL);
    if (key != 0)
        ob_table_put(&held->keys, key, &held->keys);
    pthread_mutex_unlock(&held->lock);
}

ob_status ob_holdings_receive(ob_holdings *held, ob_link *link, const ob_notice *notice)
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
            add(held, keys[i]);
    }
    return OB_OK;
}

static uint64_t key_of(const ob_digest *digest)
{
    ob_digest name = ob_sealed_name(digest);
    return ob_digest_key(&name);
}

bool ob_holdings_include(ob_holdings *held, const ob_digest *digest)
{
    pthread_mutex_lock(&held->lock);
    bool included = ob_table_get(&held->keys, key_of(digest)) != NULL;
    pthread_mutex_unlock(&held->lock);
    return included;
}

void ob_holdings_add(ob_holdings *held, const ob_digest *digest)
{
    add(held, key_of(digest));
}

void ob_holdings_remove(ob_holdings *held, const ob_digest *digest)
{
    pthread_mutex_lock(&held->lock);
    ob_table_remove(&held->keys, key_of(digest));
    pthread_mutex_unlock(&held->lock);
}

void ob_holdings_filter(ob_holdings *held, ob_buffer *keys)
{
    uint64_t *each = (uint64_t *)keys->bytes;
    size_t kept = 0;
    pthread_mutex_lock(&held->lock);
    for (size_t i = 0; i < keys->size / sizeof *each; i++)
        if (each[i] != 0 && ob_table_get(&held->keys, each[i]) != NULL)
            each[kept++] = each[i];
    pthread_mutex_unlock(&held->lock);
    keys->size = kept * sizeof *each;
}
