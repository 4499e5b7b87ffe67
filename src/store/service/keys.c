/* Which keys have a place in the store, and how much of its memory each may take. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/service/guest.h"

/* The caller holds the service's lock, unless a function says otherwise. */

ob_key_book *ob_keys_find(const ob_store_service *service, const char *id)
{
    for (ob_key_book *each = service->books; each < service->books + service->book_count; each++) {
        if (strcmp(each->id, id) == 0)
            return each;
    }
    return NULL;
}

void ob_keys_find_id(const ob_store_service *service, const char *name, char id[OB_MAX_OWNER_ID + 1])
{
    for (const ob_key_book *each = service->books; each < service->books + service->book_count; each++) {
        if (each->budget.is_listed && strcmp(each->name, name) == 0)
            memcpy(id, each->id, sizeof each->id);
    }
}

ob_key_book *ob_keys_book_of(const ob_space *space)
{
    return (ob_key_book *)((char *)space->purse.key - offsetof(ob_key_book, budget));
}

void ob_keys_release(ob_key_book *book)
{
    if (--book->users == 0 && !book->budget.is_listed)
        memset(book, 0, sizeof *book);
}

/* Loads the spaces of the keys that have just been listed. Takes the lock itself. */
static void *load(void *argument)
{
    ob_store_service *service = argument;
    pthread_mutex_lock(&service->lock);
    for (size_t i = 0; i < service->book_count; i++) {
        ob_key_book *book = &service->books[i];
        if (!book->is_unread)
            continue;
        book->is_unread = false;
        book->users++;
        pthread_mutex_unlock(&service->lock);
        ob_folder_load(service, book);
        pthread_mutex_lock(&service->lock);
        ob_keys_release(book);
    }
    service->loaders--;
    pthread_mutex_unlock(&service->lock);
    ob_service_note_thread_left(service);
    return NULL;
}

static const ob_key_limit *find_limit(const ob_key_limit *keys, size_t count, const char *id)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(keys[i].tenant.id, id) == 0)
            return &keys[i];
    }
    return NULL;
}

/* Its spaces are freed as their last guests and savers leave. */
static void unlist(ob_store_service *service, ob_key_book *book)
{
    book->budget.is_listed = false;
    book->users++;
    for (ob_guest *each = LIST_FIRST(&service->guests); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->space != NULL && each->space->purse.key == &book->budget)
            ob_endpoint_shutdown(each->connection.endpoint);
    }
    for (ob_space *each = LIST_FIRST(&service->spaces), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        if (each->purse.key == &book->budget)
            ob_service_free_if_unused(each);
    }
    ob_keys_release(book);
}

bool ob_service_set_keys(ob_store_service *service, const ob_key_limit *keys, size_t count)
{
    bool succeeds = true, has_unread = false;
    pthread_mutex_lock(&service->lock);
    for (ob_key_book *each = service->books; each < service->books + service->book_count; each++) {
        if (each->id[0] != '\0' && find_limit(keys, count, each->id) == NULL)
            unlist(service, each);
    }
    for (const ob_key_limit *key = keys; key < keys + count; key++) {
        ob_key_book *book = ob_keys_find(service, key->tenant.id);
        if (book == NULL && (book = ob_keys_find(service, "")) == NULL) {
            succeeds = false;
            continue;
        }
        memcpy(book->id, key->tenant.id, sizeof book->id);
        memcpy(book->name, key->tenant.name, sizeof book->name);
        book->budget.limit = key->limit;
        book->is_unread |= !book->budget.is_listed && service->folder >= 0;
        book->budget.is_listed = true;
        has_unread |= book->is_unread;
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
    for (ob_key_book *each = service->books; each < service->books + service->book_count; each++) {
        if (each->id[0] != '\0') {
            each->budget = (ob_key_budget){0};
            each->users = each->guests = 0;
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
    const ob_key_book *book = ob_keys_book_of(space);
    for (size_t i = 0; i < ob_min(book->written_count, OB_MAX_SPACES_A_KEY); i++) {
        if (book->written[i] == hash_of(space))
            return true;
    }
    return false;
}

void ob_keys_note_written(ob_store_service *service, ob_space *space)
{
    pthread_mutex_lock(&service->lock);
    ob_key_book *book = ob_keys_book_of(space);
    if (!ob_keys_was_written(space))
        book->written[book->written_count++ % OB_MAX_SPACES_A_KEY] = hash_of(space);
    space->lost_at = 0;
    pthread_mutex_unlock(&service->lock);
}
