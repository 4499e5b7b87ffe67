#include "client/transfer/read_ahead.h"

#include <stdlib.h>

#include "client/model/arena.h"
#include "client/model/backlog.h"
#include "client/model/capture.h"
#include "client/session/tickets.h"
#include "generated/client_calls.h"

enum {
    BATCHES = 4, /* a model's weights and its biases lie apart, and are read by turns */
    SUCCESSORS = 4096,
    WAYS = 8, /* two places of a row that share an entry would cost it two more round trips */
    SMALLEST_GUESS = 32 << 10,
    LARGEST_QUEUED_READ = 64 << 10, /* larger copies to pinned memory are made to overlap, and timed */
    /* What is fetched is paid for with credit, which comes back if it is read. So these bound the waste. */
    FIRST_CREDIT = 256 << 10,
    CREDIT_FOR_A_WAIT = 16 << 10,
    BYTES_FOR_A_CREDIT = 8,
    MOST_CREDIT = OB_COPY_LARGEST_PIECE - sizeof(uint64_t),
};

typedef struct batch {
    _Atomic unsigned pending;
    uint64_t as_of; /* the model's `possible_writes` */
    size_t count, size, unread;
    ob_device_span spans[OB_READ_AHEAD_MAX_SPANS];
    uint64_t ranges[OB_READ_AHEAD_MAX_SPANS]; /* their serials */
    uint8_t *bytes;                           /* as obReadAhead sends them; null for no batch */
} batch;

typedef struct successor {
    uint64_t of;
    ob_device_span next; /* what was read right after that address, the last time; may be empty */
} successor;

typedef struct ob_read_ahead {
    uint64_t as_of;
    ob_device_span last;
    size_t row_size; /* of the reads since anything could write */
    size_t credit;
    unsigned oldest;
    batch batches[BATCHES];
    successor successors[SUCCESSORS];
} ob_read_ahead;

/* The entry for this address, or else the one to replace. */
static successor *successor_of(ob_read_ahead *self, uint64_t address)
{
    uint64_t hash = ob_hash(0, &address, sizeof address);
    successor *set = &self->successors[(hash >> 32) % (SUCCESSORS / WAYS) * WAYS], *unused = NULL;
    for (successor *way = set; way < set + WAYS; way++) {
        if (way->of == address)
            return way;
        if (way->next.size == 0)
            unused = way;
    }
    return unused != NULL ? unused : &set[(hash >> 8) % WAYS];
}

static void earn(ob_read_ahead *self, size_t credit)
{
    self->credit = ob_min(self->credit + credit, (size_t)MOST_CREDIT);
}

static void drop(batch *held)
{
    if (held->bytes != NULL && held->pending == 0) {
        free(held->bytes);
        held->bytes = NULL;
    }
}

static const uint8_t *find_in(const batch *held, const ob_place *from, size_t size)
{
    uint64_t is_whole;
    memcpy(&is_whole, held->bytes, sizeof is_whole);
    const uint8_t *bytes = held->bytes + sizeof is_whole;
    for (size_t i = 0; is_whole && i < held->count; bytes += held->spans[i++].size) {
        uint64_t offset = from->address - held->spans[i].address;
        if (offset < held->spans[i].size && size <= held->spans[i].size - offset &&
            held->ranges[i] == from->range->serial)
            return bytes + offset;
    }
    return NULL;
}

static bool copy_out(ob_read_ahead *self, const ob_place *to, const ob_place *from, size_t size)
{
    for (batch *held = self->batches; held < self->batches + BATCHES; held++) {
        bool is_current = held->bytes != NULL && held->pending == 0 && held->as_of == self->as_of;
        const uint8_t *bytes = is_current ? find_in(held, from, size) : NULL;
        if (bytes == NULL)
            continue;
        memcpy(ob_pointer_to(to->address), bytes, size);
        size_t used = ob_min(size, held->unread);
        earn(self, used);
        if ((held->unread -= used) == 0)
            drop(held);
        return true;
    }
    return false;
}

static void add(batch *wanted, ob_device_span span, const ob_range *range)
{
    ob_device_span *last = wanted->count > 0 ? &wanted->spans[wanted->count - 1] : NULL;
    if (last != NULL && last->address + last->size == span.address &&
        wanted->ranges[wanted->count - 1] == range->serial) {
        last->size += span.size;
    } else {
        wanted->ranges[wanted->count] = range->serial;
        wanted->spans[wanted->count++] = span;
    }
    wanted->size += span.size;
}

/* The program's own read keeps its range alive. Another may be freed at any time, and only cuMemFree then waits. An
 * arena keeps its chunks for one fetch at a time. */
static bool may_read_beside(const ob_range *range, const ob_range *read)
{
    if (range != read && range->arena != NULL)
        return range->arena == read->arena && ob_ticket_is_done(range->arena->read_ahead);
    return range == read || (range->kind == OB_RANGE_DEVICE && range->context != NULL &&
                             range->context == read->context && range->pool == 0);
}

/* A loop reads the same places in each step. */
static void guess_from_history(ob_read_ahead *self, const ob_place *from, batch *wanted)
{
    for (uint64_t at = from->address, steps = 0; wanted->count < OB_READ_AHEAD_MAX_SPANS && steps < SUCCESSORS;
         steps++) {
        const successor *known = successor_of(self, at);
        ob_device_span next = known->next;
        if (known->of != at || next.size == 0 || next.address == at || next.address == from->address ||
            next.size > self->credit - wanted->size)
            return;
        const ob_range *range = ob_range_at(next.address);
        if (range == NULL || !ob_range_holds(range, next.address, next.size) || !may_read_beside(range, from->range))
            return;
        add(wanted, next, range);
        at = next.address;
    }
}

/* Allocators put what was made in a row side by side. */
static void guess_neighbours(const ob_read_ahead *self, const ob_place *from, size_t size, bool is_falling,
                             batch *wanted)
{
    const ob_range *range = from->range;
    size_t reach = ob_min(ob_max(2 * self->row_size, (size_t)SMALLEST_GUESS), self->credit);
    if (reach < size)
        return;
    uint64_t end = from->address + size;
    size_t own =
        ob_min(reach - reach % size, is_falling ? from->address - range->base : range->base + range->size - end);
    if (own > 0)
        add(wanted, (ob_device_span){is_falling ? from->address - own : end, own}, range);
    /* In a pool, each tensor is an allocation of its own. */
    for (const ob_range *next = range; !is_falling && range->arena != NULL && wanted->count < OB_READ_AHEAD_MAX_SPANS &&
                                       (next = ob_range_from(next->base + next->size)) != NULL &&
                                       may_read_beside(next, range) && next->size <= reach - wanted->size;)
        add(wanted, (ob_device_span){next->base, next->size}, next);
}

/* It goes before the program's read in the same stream, and so has arrived when that has. */
static void fetch(ob_thread *thread, ob_stream *stream, ob_read_ahead *self, batch *wanted, ob_arena *arena)
{
    ob_ticket_terms terms = {.context = stream->context,
                             .pending = &wanted->pending,
                             .size = sizeof(uint64_t) + wanted->size,
                             .may_land_early = true};
    ob_ticket ticket;
    if ((terms.to = wanted->bytes = calloc(1, terms.size)) == NULL ||
        ob_ticket_issue(thread, &terms, &ticket) != CUDA_SUCCESS) {
        drop(wanted);
        return;
    }
    if (arena != NULL && ob_ticket_is_done(arena->read_ahead))
        arena->read_ahead = ticket;
    wanted->as_of = self->as_of;
    wanted->unread = wanted->size;
    self->credit -= wanted->size;
    self->oldest = (self->oldest + 1) % BATCHES;
    ob_stream_note_work(stream, ticket,
                        ob_submit_obReadAhead(thread, OB_POST, wanted->spans, wanted->count, stream->handle, ticket));
}

static void read_ahead(ob_thread *thread, ob_stream *stream, ob_read_ahead *self, const ob_place *from, size_t size,
                       ob_device_span before)
{
    batch *wanted = &self->batches[self->oldest];
    const successor *known = successor_of(self, from->address);
    bool has_history = known->of == from->address && known->next.size > 0;
    if (wanted->pending > 0 || (before.size == 0 && !has_history) || !ob_backlog_is_clear(thread, stream))
        return;
    drop(wanted);
    wanted->count = wanted->size = 0;
    guess_from_history(self, from, wanted);
    if (wanted->count == 0 && before.size > 0 && before.address != from->address) {
        bool is_falling = before.address > from->address && before.address - from->address <= size + SMALLEST_GUESS;
        guess_neighbours(self, from, size, is_falling, wanted);
    }
    if (wanted->count > 0)
        fetch(thread, stream, self, wanted, from->range->arena);
}

/* Returns the read before it, which is empty if anything could have written since. */
static ob_device_span note_read(ob_read_ahead *self, uint64_t possible_writes, ob_device_span read)
{
    bool is_in_a_row = self->as_of == possible_writes;
    ob_device_span before = is_in_a_row ? self->last : (ob_device_span){0};
    *successor_of(self, self->last.address) = (successor){self->last.address, is_in_a_row ? read : (ob_device_span){0}};
    for (unsigned i = 0; i < BATCHES && !is_in_a_row; i++)
        drop(&self->batches[i]);
    self->as_of = possible_writes;
    self->last = read;
    self->row_size = (is_in_a_row ? self->row_size : 0) + read.size;
    earn(self, read.size / BYTES_FOR_A_CREDIT);
    return before;
}

/* Only this session's commands may write the memory, and the bytes may not overtake an earlier download. */
static bool is_eligible(const ob_thread *thread, const ob_place *from, size_t size)
{
    const ob_range *range = from->range;
    return range != NULL && (range->kind == OB_RANGE_DEVICE || range->kind == OB_RANGE_PART) &&
           ob_range_holds(range, from->address, size) && !ob_model_of(thread)->shares_memory &&
           thread->session->pinned_downloads == 0 && !ob_capture_is_any_active();
}

bool ob_read_ahead_serve(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from, size_t size,
                         bool blocking)
{
    ob_model *model = ob_model_of(thread);
    if ((!blocking && to->kind == OB_PLACE_PINNED && size > LARGEST_QUEUED_READ) || !is_eligible(thread, from, size))
        return false;
    if (model->read_ahead == NULL && (model->read_ahead = calloc(1, sizeof(ob_read_ahead))) != NULL)
        model->read_ahead->credit = FIRST_CREDIT;
    ob_read_ahead *self = model->read_ahead;
    if (self == NULL)
        return false;
    ob_device_span before = note_read(self, model->possible_writes, (ob_device_span){from->address, size});
    if (copy_out(self, to, from, size))
        return true;
    earn(self, CREDIT_FOR_A_WAIT);
    read_ahead(thread, stream, self, from, size, before);
    return false;
}
