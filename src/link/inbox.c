/* Messages between their arrival and the receiver: put together from pieces, and kept in order within each sequence. */
#include <stdlib.h>
#include <string.h>

#include "link/state.h"

_Static_assert(OB_LINK_MAX_PLACE_OFFSET <= OB_PIECE_SIZE, "only a first piece has bytes before its message's place");

static void append(ob_message_queue *queue, ob_message *message)
{
    message->next = NULL;
    *(queue->first != NULL ? &queue->last->next : &queue->first) = message;
    queue->last = message;
}

static size_t frames_in(const ob_message *message)
{
    return message->size_class == OB_SMALL ? 1 : ob_piece_count(message->size);
}

void ob_message_free(ob_link *link, ob_message *message)
{
    for (size_t i = 0; message != NULL && i < frames_in(message); i++)
        ob_frame_free(&link->pool, message->pieces[i]);
    free(message);
}

/* Holds the peer to its window, which bounds our memory. */
static const char *make_message(ob_link *link, uint64_t number, uint32_t size, ob_size_class size_class,
                                ob_message **made)
{
    /* Pieces may overtake earlier messages, so the one that passed the window's end need not be the last to come. */
    uint32_t untaken = link->inbox.charged[size_class] - atomic_load(&link->taken[size_class]);
    if (ob_unlikely(size > OB_LINK_MAX_MESSAGE ||
                    untaken > ob_window(size_class) + ob_message_cost(OB_LINK_MAX_MESSAGE)))
        return OB_BROKEN_RULES;
    ob_message shape = {.number = number, .size = size, .size_class = size_class};
    size_t count = frames_in(&shape);
    ob_message *message = malloc(sizeof *message + count * sizeof(ob_frame *));
    if (ob_unlikely(message == NULL))
        return OB_NO_MEMORY_FOR_MESSAGE;
    *message = shape;
    for (size_t i = 0; i < count; i++)
        message->pieces[i] = NULL;
    link->inbox.charged[size_class] += ob_message_cost(size);
    *made = message;
    return NULL;
}

/* A large message is partial until both its announcement and all its pieces have come, in whatever order. */
static const char *find_partial(ob_link *link, uint64_t number, uint32_t size, ob_message **found)
{
    ob_message **place = &link->inbox.partial;
    while (*place != NULL && (*place)->number < number)
        place = &(*place)->next_partial;
    if (*place != NULL && (*place)->number == number) {
        *found = *place;
        return (*found)->size == size ? NULL : OB_BROKEN_RULES;
    }
    const char *problem = number > link->inbox.announced && size > 0 ? make_message(link, number, size, OB_LARGE, found)
                                                                     : OB_BROKEN_RULES;
    if (problem == NULL) {
        (*found)->missing = (uint32_t)ob_piece_count(size) + 1;
        (*found)->next_partial = *place;
        *place = *found;
    }
    return problem;
}

static void queue_in_sequence(ob_link *link, ob_message *message)
{
    uint32_t *in_sequence = &link->inbox.held_count[message->sequence];
    bool must_wait = message->missing > 0 || (message->is_express ? link->inbox.held_express : *in_sequence) > 0;
    *in_sequence += must_wait;
    link->inbox.held_express += must_wait && message->is_express;
    append(must_wait ? &link->inbox.held : &link->inbox.ready, message);
}

static void take_turn(ob_link *link, ob_message *message, const ob_frame_header *header)
{
    message->sequence = header->sequence;
    message->is_express = (header->flags & OB_FRAME_EXPRESS) != 0;
    queue_in_sequence(link, message);
}

static void complete(ob_link *link, const ob_message *message)
{
    ob_message **place = &link->inbox.partial;
    while (*place != message)
        place = &(*place)->next_partial;
    *place = message->next_partial;

    ob_message *held = link->inbox.held.first;
    link->inbox.held.first = NULL;
    link->inbox.held_express = 0;
    memset(link->inbox.held_count, 0, sizeof link->inbox.held_count);
    for (ob_message *next; held != NULL; held = next) {
        next = held->next;
        queue_in_sequence(link, held);
    }
}

void ob_link_set_placer(ob_link *link, ob_link_placer placer, void *context)
{
    pthread_mutex_lock(&link->inbox.lock);
    link->inbox.placer = placer;
    link->inbox.placer_context = context;
    pthread_mutex_unlock(&link->inbox.lock);
}

/* The piece's place in its message is taken from now on, so no second copy of it can write there later. */
static const char *expect(ob_link *link, const ob_frame_header *header, ob_frame **piece)
{
    size_t size = header->piece.message_size, index = header->piece.index, start = index * OB_PIECE_SIZE;
    ob_message *message = NULL;
    const char *problem = find_partial(link, header->number, header->piece.message_size, &message);
    if (problem != NULL)
        return problem;
    if (start >= size || message->pieces[index] != NULL || header->size != ob_min(size - start, OB_PIECE_SIZE))
        return OB_BROKEN_RULES;
    if (!message->has_place && header->tag != 0 && link->inbox.placer != NULL)
        message->place = link->inbox.placer(link->inbox.placer_context, header->tag, size);
    message->has_place = true;
    ob_link_place place = message->place;
    size_t own = place.bytes == NULL ? header->size : index == 0 ? ob_min(place.offset, header->size) : 0;
    if ((*piece = message->pieces[index] = ob_frame_new(&link->pool, *header, own)) == NULL)
        return OB_NO_MEMORY_FOR_MESSAGE;
    if (own < header->size) {
        (*piece)->outside = (uint8_t *)place.bytes + (start + own - place.offset);
        (*piece)->outside_size = (uint32_t)(header->size - own);
    }
    return NULL;
}

const char *ob_inbox_expect(ob_link *link, const ob_frame_header *header, ob_frame **piece)
{
    pthread_mutex_lock(&link->inbox.lock);
    const char *problem = expect(link, header, piece);
    pthread_mutex_unlock(&link->inbox.lock);
    return problem;
}

void ob_inbox_withdraw(ob_link *link, ob_frame *frame)
{
    if (frame != NULL && frame->header.kind == OB_FRAME_PIECE) {
        pthread_mutex_lock(&link->inbox.lock);
        ob_message *message = NULL;
        if (find_partial(link, frame->header.number, frame->header.piece.message_size, &message) == NULL)
            message->pieces[frame->header.piece.index] = NULL;
        pthread_mutex_unlock(&link->inbox.lock);
    }
    ob_frame_free(&link->pool, frame);
}

static const char *add_to_large(ob_link *link, ob_frame **frame, bool *completes)
{
    const ob_frame_header *header = &(*frame)->header;
    bool is_piece = header->kind == OB_FRAME_PIECE;
    uint32_t size = header->piece.message_size;
    if (is_piece) {
        atomic_fetch_add(&link->placed, (*frame)->outside_size);
        *frame = NULL;
    } else if (header->size == sizeof size) {
        memcpy(&size, (*frame)->body, sizeof size);
    } else {
        return OB_BROKEN_RULES;
    }
    ob_message *message = NULL;
    const char *problem = find_partial(link, header->number, size, &message);
    if (problem != NULL)
        return problem;
    if (!is_piece) {
        take_turn(link, message, header);
        ob_link_note_large(link, size);
    }
    *completes = --message->missing == 0;
    if (*completes)
        complete(link, message);
    return NULL;
}

static const char *add_small(ob_link *link, ob_frame **frame)
{
    ob_message *message = NULL;
    const char *problem = make_message(link, (*frame)->header.number, (*frame)->header.size, OB_SMALL, &message);
    if (ob_likely(problem == NULL)) {
        message->pieces[0] = *frame;
        take_turn(link, message, &(*frame)->header);
        *frame = NULL;
    }
    return problem;
}

static const char *add(ob_link *link, ob_frame **frame, bool *completes_large)
{
    ob_frame_header header = (*frame)->header;
    if (header.kind == OB_FRAME_PIECE)
        return add_to_large(link, frame, completes_large);
    if (ob_unlikely(header.number != link->inbox.announced + 1))
        return OB_BROKEN_RULES;
    const char *problem = header.kind == OB_FRAME_MESSAGE        ? add_small(link, frame)
                          : header.kind == OB_FRAME_ANNOUNCEMENT ? add_to_large(link, frame, completes_large)
                                                                 : NULL;
    link->inbox.announced += problem == NULL;
    return problem;
}

const char *ob_inbox_add(ob_link *link, ob_frame *frame, bool *completes_large)
{
    pthread_mutex_lock(&link->inbox.lock);
    const char *problem = add(link, &frame, completes_large);
    const ob_message *oldest = link->inbox.partial;
    uint64_t announced = link->inbox.announced;
    atomic_store(&link->inbox.has_ready, link->inbox.ready.first != NULL);
    atomic_store(&link->inbox.arrived, oldest != NULL && oldest->number <= announced ? oldest->number - 1 : announced);
    pthread_mutex_unlock(&link->inbox.lock);
    ob_frame_free(&link->pool, frame);
    return problem;
}

ob_message *ob_inbox_take(ob_link *link)
{
    if (!atomic_load(&link->inbox.has_ready))
        return NULL;
    pthread_mutex_lock(&link->inbox.lock);
    ob_message *message = link->inbox.ready.first;
    link->inbox.ready.first = message->next;
    atomic_store(&link->inbox.has_ready, message->next != NULL);
    pthread_mutex_unlock(&link->inbox.lock);
    return message;
}

void ob_inbox_clear(ob_link *link)
{
    for (ob_message *each = link->inbox.held.first, *next; each != NULL; each = next) {
        next = each->next;
        if (each->missing == 0)
            ob_message_free(link, each);
    }
    for (ob_message *each = link->inbox.partial, *next; each != NULL; each = next) {
        next = each->next_partial;
        ob_message_free(link, each);
    }
    for (ob_message *each; (each = ob_inbox_take(link)) != NULL;)
        ob_message_free(link, each);
}
