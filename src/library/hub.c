/* A hub's life, the endpoints that it holds, and its loop. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/fd.h"
#include "library/library.h"
#include "library/wrap.h"

ob_result ob_hub_create(const void *key, size_t key_size, ob_hub **hub)
{
    static const ob_secret label = {"outboard library key"};
    if (key == NULL || hub == NULL)
        return ob_result_missing(__func__);
    if (key_size < OB_MIN_KEY)
        return ob_result_fail(OB_RESULT_INVALID, "the key has %zu bytes; give at least %d random ones", key_size,
                              OB_MIN_KEY);
    ob_hub *made = malloc(sizeof *made);
    if (made == NULL)
        return ob_result_exhausted();
    *made = (ob_hub){.ready = ob_fd_above_stdio(epoll_create1(EPOLL_CLOEXEC)),
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .thread_left = PTHREAD_COND_INITIALIZER};
    if (made->ready < 0 || getentropy(&made->identity, sizeof made->identity) != 0 ||
        !ob_secret_derive(&label, key, key_size, &made->key)) {
        ob_hub_destroy(made);
        return ob_result_exhausted();
    }
    *hub = made;
    return OB_RESULT_OK;
}

void ob_hub_destroy(ob_hub *hub)
{
    if (hub == NULL)
        return;
    /* All say goodbye first, so that their waits for the peers overlap. */
    pthread_mutex_lock(&hub->lock);
    for (ob_endpoint *each = LIST_FIRST(&hub->endpoints); each != NULL; each = LIST_NEXT(each, entry))
        ob_link_shutdown(each->link);
    pthread_mutex_unlock(&hub->lock);
    for (ob_listener *each = LIST_FIRST(&hub->listeners), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        ob_listener_close(each);
    }
    for (ob_endpoint *each = LIST_FIRST(&hub->endpoints), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        ob_hub_remove(each);
    }
    if (hub->ready >= 0)
        close(hub->ready);
    explicit_bzero(&hub->key, sizeof hub->key);
    free(hub);
}

static ob_status set(ob_link_settings *settings, const char *name, const char *value, ob_error *error)
{
    if (strcmp(name, "tls") != 0)
        return ob_link_settings_parse(settings, name, value, name, error);
    if (strcasecmp(value, "on") != 0 && strcasecmp(value, "off") != 0)
        return ob_error_set(error, OB_INVALID, "tls is \"%.100s\"; write on or off", value);
    settings->unencrypted = strcasecmp(value, "off") == 0;
    return OB_OK;
}

ob_result ob_hub_set(ob_hub *hub, const char *name, const char *value)
{
    if (hub == NULL || name == NULL || value == NULL)
        return ob_result_missing(__func__);
    ob_error error;
    pthread_mutex_lock(&hub->lock);
    ob_status status = set(&hub->settings, name, value, &error);
    pthread_mutex_unlock(&hub->lock);
    return status == OB_OK ? OB_RESULT_OK : ob_result_fail(OB_RESULT_INVALID, "%s", error.message);
}

ob_link_settings ob_hub_settings(ob_hub *hub)
{
    pthread_mutex_lock(&hub->lock);
    ob_link_settings settings = hub->settings;
    pthread_mutex_unlock(&hub->lock);
    return settings;
}

ob_endpoint *ob_hub_add(ob_hub *hub, ob_link *link, ob_listener *listener)
{
    ob_endpoint *made = ob_endpoint_wrap(link);
    if (made == NULL)
        return NULL;
    made->hub = hub;
    made->listener = listener;
    made->is_served = listener != NULL && listener->handler != NULL;
    pthread_mutex_lock(&hub->lock);
    LIST_INSERT_HEAD(&hub->endpoints, made, entry);
    pthread_mutex_unlock(&hub->lock);
    return made;
}

/* The caller holds the hub's lock. */
static void unlist(ob_endpoint *endpoint)
{
    ob_hub *hub = endpoint->hub;
    LIST_REMOVE(endpoint, entry);
    /* By hand, because a forked child's copy of the descriptor would keep it in the set. */
    ob_endpoint_unwatch(endpoint, endpoint->is_served ? endpoint->listener->served : hub->ready);
    if (hub->last_ready == endpoint)
        hub->last_ready = NULL;
}

void ob_hub_remove(ob_endpoint *endpoint)
{
    pthread_mutex_lock(&endpoint->hub->lock);
    unlist(endpoint);
    pthread_mutex_unlock(&endpoint->hub->lock);
    ob_endpoint_destroy(endpoint);
}

bool ob_hub_show(ob_endpoint *endpoint)
{
    endpoint->awaits_set = !endpoint->hub->is_waited_on;
    return endpoint->awaits_set || ob_endpoint_watch(endpoint, endpoint->hub->ready);
}

ob_result ob_hub_give(ob_endpoint *endpoint, ob_endpoint **given)
{
    if (endpoint->holders == 0 && !ob_hub_show(endpoint))
        return ob_result_exhausted();
    if (endpoint->listener != NULL)
        ob_listener_let_go(endpoint);
    endpoint->holders++;
    *given = endpoint;
    return OB_RESULT_OK;
}

void ob_endpoint_close(ob_endpoint *endpoint)
{
    if (endpoint == NULL || endpoint->is_served)
        return;
    if (endpoint->hub == NULL) {
        ob_endpoint_destroy(endpoint);
        return;
    }
    pthread_mutex_lock(&endpoint->hub->lock);
    bool is_last = --endpoint->holders == 0;
    if (is_last)
        unlist(endpoint);
    pthread_mutex_unlock(&endpoint->hub->lock);
    if (is_last)
        ob_endpoint_destroy(endpoint);
}

static bool fill_set(ob_hub *hub)
{
    pthread_mutex_lock(&hub->lock);
    if (!hub->is_waited_on) {
        hub->is_waited_on = true;
        for (ob_endpoint *each = LIST_FIRST(&hub->endpoints); each != NULL; each = LIST_NEXT(each, entry)) {
            each->awaits_set = each->awaits_set && !ob_endpoint_watch(each, hub->ready);
            hub->is_waited_on &= !each->awaits_set;
        }
    }
    bool is_full = hub->is_waited_on;
    pthread_mutex_unlock(&hub->lock);
    return is_full;
}

/* Under the lock, so that what the set names has not been freed. */
static bool take_ready(ob_hub *hub, ob_source *source)
{
    struct epoll_event event;
    pthread_mutex_lock(&hub->lock);
    if (hub->last_ready != NULL)
        ob_endpoint_rearm(hub->last_ready);
    bool found = epoll_wait(hub->ready, &event, 1, 0) == 1;
    *source = found ? *(ob_source *)event.data.ptr : (ob_source){0};
    hub->last_ready = source->endpoint;
    pthread_mutex_unlock(&hub->lock);
    return found;
}

ob_result ob_hub_wait(ob_hub *hub, int timeout_ms, ob_endpoint **endpoint, ob_listener **listener)
{
    if (hub == NULL || endpoint == NULL || listener == NULL)
        return ob_result_missing(__func__);
    if (!fill_set(hub))
        return ob_result_exhausted();
    int64_t deadline = ob_deadline_after(timeout_ms);
    ob_source source;
    while (!take_ready(hub, &source)) {
        if (deadline == 0 || ob_fd_poll(&(struct pollfd){.fd = hub->ready, .events = POLLIN}, 1, deadline) == 0)
            return ob_result_late(timeout_ms);
    }
    *endpoint = source.endpoint;
    *listener = source.listener;
    return OB_RESULT_OK;
}

int ob_hub_descriptor(const ob_hub *hub)
{
    fill_set((ob_hub *)hub); /* `ob_hub_wait` tries again, and reports a failure */
    return hub->ready;
}
