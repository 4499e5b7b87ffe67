/* The keys that the store knows: a record for each, with its quota, and loading or freeing its spaces as it comes or
 * goes. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/service/client.h"

/* The caller holds the service's lock, unless a function says otherwise. */

ob_key_record *ob_keys_find(const ob_store_service *service, const char *id)
{
    for (ob_key_record *each = service->key_records; each < service->key_records + service->key_record_count; each++) {
        if (strcmp(each->id, id) == 0)
            return each;
    }
    return NULL;
}

void ob_keys_find_id(const ob_store_service *service, const char *name, char id[OB_MAX_OWNER_ID + 1])
{
    for (const ob_key_record *each = service->key_records; each < service->key_records + service->key_record_count;
         each++) {
        if (each->quota.is_listed && strcmp(each->name, name) == 0)
            memcpy(id, each->id, sizeof each->id);
    }
}

ob_key_record *ob_keys_record_of(const ob_space *space)
{
    return (ob_key_record *)((char *)space->account.key - offsetof(ob_key_record, quota));
}

void ob_keys_release(ob_key_record *key_record)
{
    if (--key_record->users == 0 && !key_record->quota.is_listed)
        memset(key_record, 0, sizeof *key_record);
}

/* Loads the spaces of the keys that have just been listed. Takes the lock itself. */
static void *load(void *argument)
{
    ob_store_service *service = argument;
    pthread_mutex_lock(&service->lock);
    for (size_t i = 0; i < service->key_record_count; i++) {
        ob_key_record *key_record = &service->key_records[i];
        if (!key_record->is_unread)
            continue;
        key_record->is_unread = false;
        key_record->users++;
        pthread_mutex_unlock(&service->lock);
        ob_folder_load(service, key_record);
        pthread_mutex_lock(&service->lock);
        ob_keys_release(key_record);
    }
    service->loaders--;
    pthread_mutex_unlock(&service->lock);
    ob_service_note_thread_left(service);
    return NULL;
}

static const ob_key_limit *find_limit(const ob_key_limit *keys, size_t count, const char *id)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(keys[i].identity.id, id) == 0)
            return &keys[i];
    }
    return NULL;
}

/* Its spaces are freed as their last clients and writeback threads leave. */
static void unlist(ob_store_service *service, ob_key_record *key_record)
{
    key_record->quota.is_listed = false;
    key_record->users++;
    for (ob_client *each = LIST_FIRST(&service->clients); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->space != NULL && each->space->account.key == &key_record->quota)
            ob_endpoint_shutdown(each->connection.endpoint);
    }
    for (ob_space *each = LIST_FIRST(&service->spaces), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        if (each->account.key == &key_record->quota)
            ob_service_free_if_unused(each);
    }
    ob_keys_release(key_record);
}

bool ob_service_set_keys(ob_store_service *service, const ob_key_limit *keys, size_t count)
{
    bool succeeds = true, has_unread = false;
    pthread_mutex_lock(&service->lock);
    for (ob_key_record *each = service->key_records; each < service->key_records + service->key_record_count; each++) {
        if (each->id[0] != '\0' && find_limit(keys, count, each->id) == NULL)
            unlist(service, each);
    }
    for (const ob_key_limit *key = keys; key < keys + count; key++) {
        ob_key_record *key_record = ob_keys_find(service, key->identity.id);
        if (key_record == NULL && (key_record = ob_keys_find(service, "")) == NULL) {
            succeeds = false;
            continue;
        }
        memcpy(key_record->id, key->identity.id, sizeof key_record->id);
        memcpy(key_record->name, key->identity.name, sizeof key_record->name);
        key_record->quota.limit = key->limit;
        key_record->is_unread |= !key_record->quota.is_listed && service->folder >= 0;
        key_record->quota.is_listed = true;
        has_unread |= key_record->is_unread;
    }
    service->loaders += has_unread;
    pthread_mutex_unlock(&service->lock);
    if (!has_unread || ob_service_start_thread(service, "ob-store-load", load, service))
        return succeeds;
    pthread_mutex_lock(&service->lock);
    service->loaders--;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->lock);
    return false;
}

void ob_keys_take_over(ob_store_service *service)
{
    for (ob_key_record *each = service->key_records; each < service->key_records + service->key_record_count; each++) {
        if (each->id[0] != '\0') {
            each->quota = (ob_key_quota){0};
            each->users = each->clients = 0;
        }
    }
}

/* A stem ends with a hash of the space's name. */
static uint64_t hash_of(const ob_space *space)
{
    return strtoull(space->stem + strlen(space->stem) - 2 * sizeof(uint64_t), NULL, 16);
}

bool ob_keys_was_written(const ob_space *space)
{
    const ob_key_record *key_record = ob_keys_record_of(space);
    for (size_t i = 0; i < ob_min(key_record->written_count, OB_MAX_SPACES_A_KEY); i++) {
        if (key_record->written[i] == hash_of(space))
            return true;
    }
    return false;
}

void ob_keys_note_written(ob_store_service *service, ob_space *space)
{
    pthread_mutex_lock(&service->lock);
    ob_key_record *key_record = ob_keys_record_of(space);
    if (!ob_keys_was_written(space))
        key_record->written[key_record->written_count++ % OB_MAX_SPACES_A_KEY] = hash_of(space);
    space->lost_at = 0;
    pthread_mutex_unlock(&service->lock);
}
