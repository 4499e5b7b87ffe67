/* A guest whose link is cut keeps its place for as long as the link's grace, since its machine may only be asleep. It
 * may also have died behind a relay, so it is ended once it stands in somebody's way. */
#include "store/service/guest.h"

enum { SLEEPS_FROM_MS = 15000 };
#define LEAVING_PATIENCE (2 * OB_SECOND)

static bool sleeps(const ob_guest *guest)
{
    return ob_endpoint_get_cut_ms(guest->connection.endpoint) >= SLEEPS_FROM_MS && !guest->is_sent_away;
}

static void send_away(ob_guest *guest)
{
    guest->is_sent_away = true;
    ob_endpoint_shutdown(guest->connection.endpoint);
}

static bool is_memory_coming_back(const ob_store_service *service)
{
    const ob_guest *each = LIST_FIRST(&service->guests);
    while (each != NULL && !(each->is_sent_away && each->holds_memory))
        each = LIST_NEXT(each, entry);
    return each != NULL;
}

bool ob_sleepers_give_memory(ob_store_service *service, const ob_space *space)
{
    bool is_key_short = ob_purse_is_bound_by_key(&space->purse), has_any = false;
    pthread_mutex_lock(&service->lock);
    for (ob_guest *each = LIST_FIRST(&service->guests); each != NULL; each = LIST_NEXT(each, entry)) {
        if (sleeps(each) && each->holds_memory && each->space != NULL &&
            (!is_key_short || each->space->purse.key == space->purse.key)) {
            send_away(each);
            has_any = true;
        }
    }
    for (int64_t deadline = ob_now() + LEAVING_PATIENCE;
         has_any && is_memory_coming_back(service) && ob_now() < deadline;)
        ob_cond_wait_until(&service->changed, &service->lock, ob_now() + 10 * OB_MILLISECOND);
    pthread_mutex_unlock(&service->lock);
    return has_any;
}

void ob_sleepers_give_places(ob_store_service *service, size_t most, size_t most_a_key)
{
    size_t all = 0;
    pthread_mutex_lock(&service->lock);
    for (size_t i = 0; i < service->book_count; i++)
        all += service->books[i].guests;
    for (ob_guest *each = LIST_FIRST(&service->guests); each != NULL; each = LIST_NEXT(each, entry)) {
        if ((all > most || each->book->guests > most_a_key) && sleeps(each))
            send_away(each);
    }
    pthread_mutex_unlock(&service->lock);
}

void ob_sleepers_give_commit_lock(ob_space *space)
{
    ob_guest *holder = TAILQ_FIRST(&space->committers);
    if (holder != NULL && sleeps(holder))
        send_away(holder);
}
