/* The receiver's calls. It reads the main lane itself, so a small message passes through no other thread. */
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "link/state.h"

#define TOO_LONG "a message was longer than expected"

/* The peer learns of room in steps of this part of a window, if no other traffic tells it sooner. */
enum { REPORTS_A_WINDOW = 8 };

static void begin_message(ob_link *link, ob_message *message)
{
    ob_size_class size_class = message->size_class;
    uint32_t cost = ob_message_cost(message->size);
    link->current = message;
    link->current_number = message->number;
    link->current_offset = 0;
    atomic_store_explicit(&link->taken[size_class], atomic_load(&link->taken[size_class]) + cost, memory_order_release);
    link->unreported[size_class] += cost;
    if (link->unreported[size_class] >= ob_window(size_class) / REPORTS_A_WINDOW) {
        link->unreported[size_class] = 0;
        ob_link_report(link);
    }
}

static void finish_if_read(ob_link *link)
{
    if (link->current != NULL && link->current_offset == link->current->size) {
        ob_message_free(link, link->current);
        link->current = NULL;
    }
}

static void clear_signal(ob_link *link)
{
    /* A failed read means that the signal is still on its way. */
    if (!atomic_load(&link->is_signalled) || eventfd_read(link->signal_fd, &(eventfd_t){0}) != 0)
        return;
    atomic_store(&link->is_signalled, false);
    if (atomic_load(&link->is_stopped) || atomic_load(&link->is_ended))
        ob_link_signal(link);
}

ob_status ob_link_poll(ob_link *link, size_t *size)
{
    if (ob_unlikely(atomic_load(&link->is_ended)))
        return OB_CLOSED;
    if (ob_unlikely(link->current != NULL))
        return ob_link_end(link, TOO_LONG);
    bool is_stopped = atomic_load(&link->is_stopped); /* first: all that arrived before that is then in the inbox */
    if (!atomic_load(&link->inbox.has_ready)) {
        clear_signal(link);
        ob_link_try_ingest(link, true);
    }
    ob_message *message = ob_inbox_take(link);
    if (message == NULL)
        return is_stopped ? OB_CLOSED : OB_AGAIN;
    *size = message->size;
    begin_message(link, message);
    finish_if_read(link);
    return OB_OK;
}

ob_status ob_link_read(ob_link *link, void *to, size_t size)
{
    if (ob_unlikely(atomic_load(&link->is_ended)))
        return OB_CLOSED;
    ob_message *message = link->current;
    if (ob_unlikely(size > (message != NULL ? message->size - link->current_offset : 0)))
        return ob_link_end(link, "a message was shorter than expected");
    for (size_t done = 0, run; done < size; done += run) {
        const ob_frame *piece = message->pieces[link->current_offset / OB_PIECE_SIZE];
        size_t within = link->current_offset % OB_PIECE_SIZE, own = ob_frame_own_size(piece);
        const uint8_t *from = within < own ? piece->body + within : piece->outside + (within - own);
        run = ob_min(size - done, (within < own ? own : piece->header.size) - within);
        if (from != (uint8_t *)to + done)
            memmove((uint8_t *)to + done, from, run);
        link->current_offset += run;
    }
    finish_if_read(link);
    return OB_OK;
}

void ob_link_skip_rest(ob_link *link)
{
    ob_message_free(link, link->current);
    link->current = NULL;
}

ob_status ob_link_receive(ob_link *link, void *to, size_t capacity, size_t *size)
{
    ob_status status;
    while ((status = ob_link_poll(link, size)) == OB_AGAIN)
        ob_link_wait(link, -1);
    if (status != OB_OK)
        return status;
    return *size <= capacity ? ob_link_read(link, to, *size) : ob_link_end(link, TOO_LONG);
}

uint64_t ob_link_current_number(const ob_link *link)
{
    return link->current_number;
}

ob_link_place ob_link_current_place(const ob_link *link)
{
    return link->current != NULL ? link->current->place : (ob_link_place){0};
}

/* The caller holds the main lane's `in.lock`. */
static void change_descriptor(ob_link *link, int operation)
{
    if (atomic_load(&link->is_watched) && atomic_load(&link->input_fd) >= 0)
        epoll_ctl(link->descriptor, operation, atomic_load(&link->input_fd), &(struct epoll_event){.events = EPOLLIN});
}

void ob_link_follow_wire(ob_link *link, ob_wire *wire)
{
    struct pollfd wait = {.fd = -1};
    if (wire != NULL)
        ob_wire_watch(wire, POLLIN, &wait);
    change_descriptor(link, EPOLL_CTL_DEL);
    atomic_store(&link->input_fd, wait.fd);
    change_descriptor(link, EPOLL_CTL_ADD);
    ob_link_signal(link); /* for those who sleep on the old one */
}

/* A socket in an epoll set costs each message that arrives about 0.2 µs, so it joins only when someone needs that. */
int ob_link_descriptor(ob_link *link)
{
    /* In the child of a fork the link is stopped, and its lock may be held by a thread that no longer exists. */
    if (ob_unlikely(!atomic_load(&link->is_watched) && !atomic_load(&link->is_stopped))) {
        pthread_mutex_lock(&ob_link_main_lane(link)->in.lock);
        if (!atomic_exchange(&link->is_watched, true))
            change_descriptor(link, EPOLL_CTL_ADD);
        pthread_mutex_unlock(&ob_link_main_lane(link)->in.lock);
    }
    return link->descriptor;
}

void ob_link_list_waits(const ob_link *link, struct pollfd waits[OB_LINK_WAITS])
{
    waits[0] = (struct pollfd){.fd = link->signal_fd, .events = POLLIN};
    waits[1] = (struct pollfd){.fd = atomic_load(&link->input_fd), .events = POLLIN};
}

bool ob_link_arm(ob_link *link)
{
    ob_lane *lane = ob_link_main_lane(link);
    if (atomic_load(&link->is_ended) || atomic_load(&link->is_stopped) || atomic_load(&link->inbox.has_ready) ||
        atomic_load_explicit(&lane->in.has_buffered, memory_order_relaxed))
        return false;
    if (link->transport->is_always_armed)
        return true;
    pthread_mutex_lock(&lane->in.lock);
    ob_wire *wire = atomic_load(&lane->wire);
    bool may_sleep = wire == NULL || ob_wire_watch(wire, POLLIN, &(struct pollfd){0});
    pthread_mutex_unlock(&lane->in.lock);
    return may_sleep;
}

bool ob_link_may_leave(ob_link *link)
{
    return link->transport->is_always_armed && ob_link_arm(link);
}

void ob_link_spin(ob_link *link, bool begins)
{
    /* In the child of a fork the link is stopped, and its lock may be held by a thread that no longer exists. */
    if (link->transport->hush == NULL || atomic_load(&link->is_stopped))
        return;
    if (begins ? atomic_fetch_add(&link->spinners, 1) > 0 : atomic_fetch_sub(&link->spinners, 1) > 1)
        return;
    ob_lane *lane = ob_link_main_lane(link);
    pthread_mutex_lock(&lane->in.lock);
    ob_wire *wire = atomic_load(&lane->wire);
    bool is_hushed = atomic_load(&link->spinners) > 0;
    bool has_input =
        wire != NULL && (!link->transport->hush(wire->connection, is_hushed) || ob_wire_has_buffered_input(wire));
    pthread_mutex_unlock(&lane->in.lock);
    if (!is_hushed && has_input)
        ob_link_signal(link);
}

void ob_link_wait(ob_link *link, int timeout_ms)
{
    struct pollfd waits[OB_LINK_WAITS];
    if (!ob_link_arm(link))
        return;
    ob_link_list_waits(link, waits);
    poll(waits, OB_LINK_WAITS, timeout_ms);
}
