/* Making and freeing endpoints, and what a fork does to them. */
#include <stdlib.h>

#include "library/library.h"
#include "library/wrap.h"

static pthread_mutex_t all_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ob_endpoint) all;

static void lock_all(void)
{
    pthread_mutex_lock(&all_lock);
}

static void unlock_all(void)
{
    pthread_mutex_unlock(&all_lock);
}

/* A child that kept the sockets open would hide its parent's death from the peers. */
static void leave_all_to_parent(void)
{
    for (ob_endpoint *each = LIST_FIRST(&all); each != NULL; each = LIST_NEXT(each, process_entry))
        ob_link_abandon(each->link);
    unlock_all();
}

static void watch_forks(void)
{
    pthread_atfork(lock_all, unlock_all, leave_all_to_parent);
}

static void note_event(void *context, ob_link_event event, const char *why)
{
    (void)why;
    atomic_store(&((ob_endpoint *)context)->cut_since, event == OB_LINK_RESUMED ? 0 : ob_now());
}

ob_endpoint *ob_endpoint_wrap(ob_link *link)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    ob_endpoint *made = malloc(sizeof *made);
    if (made == NULL) {
        ob_link_abandon(link); /* so that closing does not wait */
        ob_link_close(link);
        return NULL;
    }
    *made = (ob_endpoint){.source.endpoint = made, .link = link, .placer_lock = PTHREAD_MUTEX_INITIALIZER};
    ob_link_observe(link, note_event, made);
    lock_all();
    LIST_INSERT_HEAD(&all, made, process_entry);
    unlock_all();
    return made;
}

void ob_endpoint_destroy(ob_endpoint *endpoint)
{
    lock_all();
    LIST_REMOVE(endpoint, process_entry);
    unlock_all();
    ob_link_close(endpoint->link);
    ob_byte_stream_free(endpoint->stream);
    for (ob_alias *each = endpoint->aliases, *next; each != NULL; each = next) {
        next = each->next;
        free(each);
    }
    free(endpoint->metadata);
    free(endpoint->parked.bytes.iov_base);
    free(endpoint);
}

void ob_endpoint_shutdown(ob_endpoint *endpoint)
{
    if (endpoint != NULL)
        ob_link_shutdown(endpoint->link);
}

void ob_endpoint_abort(ob_endpoint *endpoint)
{
    if (endpoint == NULL)
        return;
    ob_link_shutdown(endpoint->link); /* if the goodbye gets out, the peer need not take this for a cut */
    ob_link_reclaim(endpoint->link);
}
