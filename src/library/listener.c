/* New endpoints, from their arrival until the program or the service has them. */
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"
#include "library/library.h"

enum { MAX_BACKLOG = 1024 };
#define MEETING_PATIENCE (10 * OB_SECOND)

void ob_listener_note_thread_left(ob_listener *listener)
{
    ob_hub *hub = listener->hub;
    pthread_mutex_lock(&hub->lock);
    listener->threads--;
    pthread_cond_broadcast(&hub->thread_left);
    pthread_mutex_unlock(&hub->lock);
}

static void keep_accepted(ob_endpoint *endpoint)
{
    ob_listener *listener = endpoint->listener;
    if (!endpoint->is_served) {
        listener->backlog++;
        TAILQ_INSERT_TAIL(&listener->waiting, endpoint, waiting_entry);
        eventfd_write(listener->signal_fd, 1);
    } else if (!ob_endpoint_watch(endpoint, listener->served)) {
        ob_link_shutdown(endpoint->link); /* it is freed with the listener */
    }
}

void ob_listener_let_go(ob_endpoint *endpoint)
{
    ob_listener *listener = endpoint->listener;
    TAILQ_REMOVE(&listener->waiting, endpoint, waiting_entry);
    eventfd_read(listener->signal_fd, &(eventfd_t){0});
    listener->backlog--;
    endpoint->listener = NULL;
}

/* On a thread of its own, so that a slow caller holds up no other. */
static void *meet_caller(void *argument)
{
    ob_endpoint *endpoint = argument;
    ob_listener *listener = endpoint->listener;
    const ob_identity *own = endpoint->is_served ? &listener->identity : &listener->hub->identity;
    if (ob_meeting_hold(endpoint, own, ob_now() + MEETING_PATIENCE, keep_accepted) != OB_OK)
        ob_hub_remove(endpoint);
    ob_listener_note_thread_left(listener);
    return NULL;
}

static bool start_thread(ob_listener *listener, const char *name, void *(*run)(void *), void *argument)
{
    pthread_mutex_lock(&listener->hub->lock);
    bool runs = listener->threads + listener->backlog < MAX_BACKLOG && ob_thread_start(name, run, argument);
    listener->threads += runs;
    pthread_mutex_unlock(&listener->hub->lock);
    return runs;
}

static void welcome(void *context, ob_link *link)
{
    ob_listener *listener = context;
    ob_endpoint *endpoint = ob_hub_add(listener->hub, link, listener);
    if (endpoint != NULL && !start_thread(listener, "ob-meet", meet_caller, endpoint)) {
        ob_link_abandon(link); /* the caller tries again */
        ob_hub_remove(endpoint);
    }
}

static bool prepare(ob_listener *listener)
{
    listener->signal_fd = ob_fd_above_stdio(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE));
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = &listener->source};
    if (listener->handler == NULL)
        return epoll_ctl(listener->hub->ready, EPOLL_CTL_ADD, listener->signal_fd, &event) == 0;
    listener->served = ob_fd_above_stdio(epoll_create1(EPOLL_CLOEXEC));
    return epoll_ctl(listener->served, EPOLL_CTL_ADD, listener->signal_fd, &event) == 0 &&
           getentropy(&listener->identity, sizeof listener->identity) == 0 &&
           start_thread(listener, "ob-service", ob_service_run, listener);
}

ob_result ob_listener_open(ob_hub *hub, const char *address, ob_request_handler *handler, void *context,
                           ob_listener **listener)
{
    if (hub == NULL || address == NULL || listener == NULL)
        return ob_result_missing(__func__);
    ob_address own;
    ob_result result = ob_result_parse_address(address, &own);
    if (result != OB_RESULT_OK)
        return result;
    ob_listener *made = malloc(sizeof *made);
    if (made == NULL)
        return ob_result_exhausted();
    *made = (ob_listener){.source.listener = made, .hub = hub, .handler = handler, .context = context, .served = -1};
    TAILQ_INIT(&made->waiting);
    pthread_mutex_lock(&hub->lock);
    LIST_INSERT_HEAD(&hub->listeners, made, entry);
    pthread_mutex_unlock(&hub->lock);

    ob_link_settings settings = ob_hub_settings(hub);
    ob_error error;
    if (!prepare(made))
        result = ob_result_exhausted();
    else if (ob_link_acceptor_start(&own, &hub->key, &settings, welcome, made, &made->acceptor, &error) != OB_OK)
        result = ob_result_adopt(error.status == OB_INVALID ? OB_RESULT_INVALID : OB_RESULT_SYSTEM, &error,
                                 "choose another address or port");
    if (result != OB_RESULT_OK) {
        ob_listener_close(made);
        return result;
    }
    made->address = ob_address_format(&own);
    *listener = made;
    return OB_RESULT_OK;
}

/* The first from `each` on that the listener holds. The caller holds the hub's lock. */
static ob_endpoint *next_held(const ob_listener *listener, ob_endpoint *each)
{
    while (each != NULL && each->listener != listener)
        each = LIST_NEXT(each, entry);
    return each;
}

void ob_listener_close(ob_listener *listener)
{
    if (listener == NULL)
        return;
    ob_hub *hub = listener->hub;
    ob_link_acceptor_stop(listener->acceptor);
    pthread_mutex_lock(&hub->lock);
    LIST_REMOVE(listener, entry);
    epoll_ctl(hub->ready, EPOLL_CTL_DEL, listener->signal_fd, NULL);
    /* That ends the meetings, and keeps `ob_hub_connect` from finding any of them. */
    ob_endpoint *each = LIST_FIRST(&hub->endpoints);
    for (; (each = next_held(listener, each)) != NULL; each = LIST_NEXT(each, entry))
        ob_link_shutdown(each->link);
    eventfd_write(listener->signal_fd, 1);
    while (listener->threads > 0)
        pthread_cond_wait(&hub->thread_left, &hub->lock);
    while ((each = next_held(listener, LIST_FIRST(&hub->endpoints))) != NULL) {
        pthread_mutex_unlock(&hub->lock);
        ob_hub_remove(each);
        pthread_mutex_lock(&hub->lock);
    }
    pthread_mutex_unlock(&hub->lock);
    if (listener->served >= 0)
        close(listener->served);
    if (listener->signal_fd >= 0)
        close(listener->signal_fd);
    free(listener);
}

ob_result ob_listener_accept(ob_listener *listener, int timeout_ms, ob_endpoint **endpoint)
{
    if (listener == NULL || endpoint == NULL)
        return ob_result_missing(__func__);
    if (listener->handler != NULL)
        return ob_result_fail(OB_RESULT_INVALID, "a listener with a handler keeps its endpoints; open one without");
    int64_t deadline = ob_deadline_after(timeout_ms);
    do {
        pthread_mutex_lock(&listener->hub->lock);
        ob_endpoint *first = TAILQ_FIRST(&listener->waiting);
        ob_result result = first != NULL ? ob_hub_give(first, endpoint) : OB_RESULT_AGAIN;
        pthread_mutex_unlock(&listener->hub->lock);
        if (result != OB_RESULT_AGAIN)
            return result;
    } while (ob_fd_poll(&(struct pollfd){.fd = listener->signal_fd, .events = POLLIN}, 1, deadline) != 0);
    return ob_result_late(timeout_ms);
}

const char *ob_listener_address(const ob_listener *listener)
{
    return listener->address.text;
}

int ob_listener_descriptor(const ob_listener *listener)
{
    return listener->signal_fd;
}
