/* Evicting stale clients. A client whose link is cut is kept for as long as the link's grace, since its machine may
 * only be asleep. It may also have died behind a relay, so after some seconds it is stale, and is evicted once
 * another client needs what it holds. */
#include "store/service/client.h"

enum { STALE_FROM_MS = 15000 };
#define LEAVING_PATIENCE (2 * OB_SECOND)

static bool is_stale(const ob_client *client)
{
    return ob_endpoint_get_cut_ms(client->connection.endpoint) >= STALE_FROM_MS && !client->is_evicted;
}

static void evict(ob_client *client)
{
    client->is_evicted = true;
    ob_endpoint_shutdown(client->connection.endpoint);
}

static bool is_memory_coming_back(const ob_store_service *service)
{
    const ob_client *each = LIST_FIRST(&service->clients);
    while (each != NULL && !(each->is_evicted && each->holds_memory))
        each = LIST_NEXT(each, entry);
    return each != NULL;
}

bool ob_evict_for_memory(ob_store_service *service, const ob_space *space)
{
    bool is_key_short = ob_memory_is_bound_by_key(&space->account), has_any = false;
    pthread_mutex_lock(&service->lock);
    for (ob_client *each = LIST_FIRST(&service->clients); each != NULL; each = LIST_NEXT(each, entry)) {
        if (is_stale(each) && each->holds_memory && each->space != NULL &&
            (!is_key_short || each->space->account.key == space->account.key)) {
            evict(each);
            has_any = true;
        }
    }
    for (int64_t deadline = ob_now() + LEAVING_PATIENCE;
         has_any && is_memory_coming_back(service) && ob_now() < deadline;)
        ob_cond_wait_until(&service->changed, &service->lock, ob_now() + 10 * OB_MILLISECOND);
    pthread_mutex_unlock(&service->lock);
    return has_any;
}

void ob_evict_over_client_limit(ob_store_service *service, size_t most, size_t most_a_key)
{
    size_t all = 0;
    pthread_mutex_lock(&service->lock);
    for (size_t i = 0; i < service->key_record_count; i++)
        all += service->key_records[i].clients;
    for (ob_client *each = LIST_FIRST(&service->clients); each != NULL; each = LIST_NEXT(each, entry)) {
        if ((all > most || each->key_record->clients > most_a_key) && is_stale(each))
            evict(each);
    }
    pthread_mutex_unlock(&service->lock);
}

void ob_evict_commit_lock_holder(ob_space *space)
{
    ob_client *holder = TAILQ_FIRST(&space->committers);
    if (holder != NULL && is_stale(holder))
        evict(holder);
}
