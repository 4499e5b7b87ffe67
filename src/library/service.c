/* The loop of a listener with a handler: one thread for all its endpoints, which none of them can hold up. */
#include <sys/epoll.h>

#include "base/clock.h"
#include "library/library.h"

enum { REQUESTS_A_TURN = 16 };

/* An endpoint's descriptor stays readable while requests wait, so it cannot tell of room; we look instead. */
enum { PARKED_LOOK_MS = 5 };

static void serve(ob_listener *listener, ob_endpoint *endpoint, ob_endpoint **parked)
{
    for (int turn = 0; turn < REQUESTS_A_TURN; turn++) {
        ob_incoming request;
        ob_result result = ob_endpoint_take(endpoint, (ob_patience){.timeout_ms = OB_NO_WAIT}, &request);
        if (result != OB_RESULT_OK) {
            if (result != OB_RESULT_AGAIN)
                ob_hub_remove(endpoint);
            return;
        }
        endpoint->unanswered = request.id;
        listener->handler(listener->context, endpoint, &request);
        endpoint->unanswered = 0;
        if (endpoint->parked.bytes.iov_base != NULL) {
            ob_endpoint_unwatch(endpoint, listener->served);
            endpoint->parked.next = *parked;
            *parked = endpoint;
            return;
        }
    }
    ob_endpoint_rearm(endpoint);
}

static void retry_parked(ob_listener *listener, ob_endpoint **place)
{
    while (*place != NULL) {
        ob_endpoint *each = *place;
        if (ob_endpoint_unpark(each) && ob_endpoint_watch(each, listener->served))
            *place = each->parked.next;
        else
            place = &each->parked.next;
    }
}

void *ob_service_run(void *argument)
{
    ob_listener *listener = argument;
    ob_endpoint *parked = NULL;
    for (int64_t next_look = 0;;) {
        struct epoll_event event;
        if (epoll_wait(listener->served, &event, 1, parked != NULL ? PARKED_LOOK_MS : -1) == 1) {
            const ob_source *source = event.data.ptr;
            if (source->endpoint == NULL)
                break;
            serve(listener, source->endpoint, &parked);
        }
        if (parked != NULL && ob_now() >= next_look) {
            retry_parked(listener, &parked);
            next_look = ob_now() + PARKED_LOOK_MS * OB_MILLISECOND;
        }
    }
    ob_listener_note_thread_left(listener);
    return NULL;
}
