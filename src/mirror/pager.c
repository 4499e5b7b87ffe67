#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "memwatch/mappings.h"
#include "mirror/pager_state.h"

enum { CHECK_MILLISECONDS = 100, FIRST_PIECE = 16, REQUESTS_A_MESSAGE = 4096 };

#define LOCK_PATIENCE (5 * OB_MILLISECOND)

/* Neither zeros nor a thread that sleeps for ever would be better. */
static _Noreturn void give_up(const char *why)
{
    ob_log("%s", why);
    abort();
}

void ob_pager_lack_memory(void)
{
    give_up("out of memory for a page of managed or mapped memory");
}

/* ---- Requests ---- */

void ob_pager_begin(ob_pager *pager)
{
    pthread_mutex_lock(&pager->replica->send_lock);
    ob_replica_lock(pager->replica);
}

void ob_pager_request(ob_pager *pager, ob_page_request request)
{
    uint8_t *room = ob_buffer_extend(&pager->requests, sizeof request);
    if (room == NULL)
        ob_pager_lack_memory();
    memcpy(room, &request, sizeof request);
}

void ob_pager_end(ob_pager *pager)
{
    ob_replica *replica = pager->replica;
    const ob_page_request *requests = (const ob_page_request *)pager->requests.bytes;
    size_t count = pager->requests.size / sizeof *requests;
    /* An evicted page's last changes must get there before it is fetched again. */
    bool must_flush = count > 0 && requests->verb >= OB_PAGES_FETCH && replica->held_since != 0;
    ob_replica_unlock(replica);
    if (must_flush && ob_replica_flush(replica) == OB_NO_MEMORY)
        ob_pager_lack_memory();
    for (size_t sent = 0; sent < count; sent += REQUESTS_A_MESSAGE)
        pager->hooks.send(replica->context, requests + sent, ob_min(count - sent, REQUESTS_A_MESSAGE));
    ob_buffer_reset(&pager->requests);
    pthread_mutex_unlock(&replica->send_lock);
}

/* A launch is published before it is sent. So if nothing has been since the device was idle, it still is. */
typedef struct idleness {
    uint32_t publishes;
    bool was_idle;
} idleness;

static idleness note_idleness(const ob_pager *pager)
{
    uint32_t publishes = pager->publishes;
    return (idleness){publishes, pager->hooks.is_idle(pager->replica->context)};
}

static void give_zeros(ob_pager *pager, ob_replica_range *range, size_t first, size_t count, size_t window)
{
    if (!ob_paging_fill(&pager->paging, ob_page_address(range, first), NULL, count * OB_PAGE_BYTES))
        ob_pager_lack_memory();
    for (size_t page = first; page < first + count; page++)
        ob_page_policy_lease(&pager->policy, &range->pages[page], window, false);
    ob_page_set_assign(&range->watched, first, first + count, true);
    pager->last_arrival = ob_now();
    ob_pager_request(pager, (ob_page_request){range->id, OB_PAGES_WATCH_ZEROS, first, count, 0, 0});
}

/* Pieces are aligned, so that they can arrive as huge pages. The first is short, because a thread is waiting for it. */
static size_t piece_at(const ob_replica_range *range, size_t page, size_t piece, bool is_first)
{
    size_t to_boundary = piece - ob_page_address(range, page) / OB_PAGE_BYTES % piece;
    return is_first ? ob_min(to_boundary, FIRST_PIECE) : to_boundary;
}

/* Asks for the absent pages of a span. */
static void fetch(ob_pager *pager, ob_replica_range *range, ob_page_span span, idleness idle)
{
    uint32_t verb = idle.was_idle && idle.publishes == pager->publishes ? OB_PAGES_FETCH_IDLE : OB_PAGES_FETCH;
    size_t count = span.end - span.first, window = ob_max(count, span.behind),
           piece = ob_page_policy_piece(&pager->policy);
    range->is_fresh &= range->diffs_when_fresh == pager->replica->sent;
    for (size_t first = span.first, end; first < span.end; first = ob_max(end, first + 1)) {
        size_t limit =
            count > piece ? ob_min(first + piece_at(range, first, piece, first == span.first), span.end) : span.end;
        for (end = first; end < limit && range->pages[end].residence == OB_PAGE_ABSENT; end++)
            range->pages[end].residence = OB_PAGE_COMING;
        if (end > first && range->is_fresh) {
            give_zeros(pager, range, first, end - first, window);
        } else if (end > first) {
            pager->coming += end - first;
            ob_pager_request(pager, (ob_page_request){range->id, verb, first, end - first, (uint64_t)ob_now(), window});
        }
    }
}

/* ---- Faults ---- */

ob_page_span ob_pager_span(const ob_replica_range *range, ob_addresses addresses)
{
    uintptr_t start = ob_page_address(range, 0), end = ob_page_address(range, range->watched.pages);
    if (addresses.end <= start || addresses.start >= end)
        return (ob_page_span){0};
    return (ob_page_span){(ob_max(addresses.start, start) - start) / OB_PAGE_BYTES,
                          ob_align_up(ob_min(addresses.end, end) - start, OB_PAGE_BYTES) / OB_PAGE_BYTES, 0};
}

static ob_replica_range *range_at(const ob_pager *pager, uintptr_t address, size_t *page)
{
    OB_EACH_PAGED_RANGE(range, pager)
    {
        ob_page_span span = ob_pager_span(range, (ob_addresses){address, address + 1});
        *page = span.first;
        if (span.first < span.end)
            return range;
    }
    return NULL;
}

static void refuse_touch(const ob_pager *pager, uintptr_t address)
{
    static bool has_explained;
    if (!has_explained)
        ob_log("the program touched managed or mapped memory whose contents were lost with the server");
    has_explained = true;
    mprotect((void *)address, OB_PAGE_BYTES, PROT_NONE);
    ob_paging_wake(&pager->paging, address, OB_PAGE_BYTES);
}

static void serve_fault(ob_pager *pager, uintptr_t address, idleness idle)
{
    size_t page;
    ob_replica_range *range = range_at(pager, address, &page);
    if (range == NULL) {
        ob_paging_wake(&pager->paging, address, OB_PAGE_BYTES);
    } else if (range->pages[page].residence ==
               OB_PAGE_RESIDENT) { /* it has come since, or the program has dropped it */
        ob_paging_fill(&pager->paging, address, NULL, OB_PAGE_BYTES);
        if (pager->coming > 0) /* the reader had caught up, and may not again before the link runs dry */
            fetch(pager, range, ob_page_policy_plan(&pager->policy, range, page), idle);
    } else if (pager->hooks.has_ended(pager->replica->context)) {
        refuse_touch(pager, address);
    } else {
        bool is_absent = range->pages[page].residence == OB_PAGE_ABSENT;
        fetch(pager, range, ob_page_policy_plan(&pager->policy, range, page), idle);
        if (range->pages[page].residence == OB_PAGE_COMING && pager->stall.page == 0)
            pager->stall = (ob_stall){address, ob_now(), is_absent};
    }
}

/* The thread that has the replica's lock is asleep, so nothing changes meanwhile. */
static void serve_lock_holder(const ob_pager *pager, uintptr_t address)
{
    size_t page;
    const ob_replica_range *range = range_at(pager, address, &page);
    if (range != NULL && range->pages[page].residence != OB_PAGE_RESIDENT)
        give_up("a signal handler touched managed or mapped memory during a CUDA call, and its page cannot be fetched");
    ob_paging_fill(&pager->paging, address, NULL, OB_PAGE_BYTES);
}

static bool take_soon(pthread_mutex_t *mutex)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += LOCK_PATIENCE;
    until.tv_sec += until.tv_nsec / OB_SECOND;
    until.tv_nsec %= OB_SECOND;
    return pthread_mutex_timedlock(mutex, &until) == 0;
}

/* `ob_pager_begin`, unless that takes long: the holder of the lock may have a fault of its own for us. */
static bool begin_soon(const ob_pager *pager)
{
    if (!take_soon(&pager->replica->send_lock))
        return false;
    if (take_soon(&pager->replica->lock))
        return true;
    pthread_mutex_unlock(&pager->replica->send_lock);
    return false;
}

static void wake_all(ob_pager *pager)
{
    if (!begin_soon(pager))
        return;
    OB_EACH_PAGED_RANGE(range, pager)
    ob_paging_wake(&pager->paging, ob_page_address(range, 0), range->watched.pages * OB_PAGE_BYTES);
    ob_pager_end(pager);
}

static void *serve_faults(void *argument)
{
    ob_pager *pager = argument;
    for (;;) {
        uintptr_t address;
        int thread_id;
        if (!ob_paging_await_fault(&pager->paging, pager->coming > 0 ? CHECK_MILLISECONDS : -1, &address, &thread_id)) {
            if (pager->hooks.has_ended(pager->replica->context))
                wake_all(pager);
        } else if (thread_id == pager->replica->holder) {
            serve_lock_holder(pager, address);
        } else {
            idleness idle = note_idleness(pager);
            if (begin_soon(pager)) {
                serve_fault(pager, address, idle);
                ob_pager_end(pager);
            } else {
                ob_paging_wake(&pager->paging, address, OB_PAGE_BYTES);
            }
        }
    }
    return NULL;
}

ob_pager *ob_pager_create(ob_replica *replica, const ob_pager_hooks *hooks, int64_t round_trip)
{
    ob_pager *pager = ob_page_size() == OB_PAGE_BYTES ? calloc(1, sizeof *pager) : NULL;
    if (pager == NULL || !ob_paging_open(&pager->paging)) {
        free(pager);
        return NULL;
    }
    pager->replica = replica;
    pager->landing = ob_paging_map_movable(&pager->paging, (size_t)OB_LANDING_SLOTS * OB_LANDING_SLOT_BYTES);
    pager->hooks = *hooks;
    ob_page_policy_init(&pager->policy, round_trip);
    pager->policy.is_hasty = ob_pager_is_hasty();
    if (!ob_thread_start("ob-pager", serve_faults, pager)) {
        ob_paging_close(&pager->paging);
        free(pager);
        return NULL;
    }
    replica->paging_faults = pager->paging.faults;
    ob_pager_serve_forks(pager);
    return pager;
}

bool ob_pager_holds_system_calls(const ob_pager *pager)
{
    return pager->paging.holds_system_calls;
}

/* ---- Fetching without a fault ---- */

typedef struct progress {
    const ob_pager *pager;
    size_t coming;
} progress;

static bool has_progressed(void *argument)
{
    const progress *before = argument;
    return before->pager->coming < before->coming;
}

/* Asks for the next of the pages that are absent, and moves `wanted` past those that are resident. False once all are.
 */
static bool fetch_more(ob_pager *pager, ob_addresses *wanted, idleness idle)
{
    ob_replica_range *lowest = NULL;
    ob_page_span span = {0};
    OB_EACH_PAGED_RANGE(range, pager)
    {
        ob_page_span own = ob_replica_can_reach(range) ? ob_pager_span(range, *wanted) : (ob_page_span){0};
        while (own.first < own.end && range->pages[own.first].residence == OB_PAGE_RESIDENT)
            own.first++;
        if (own.first < own.end && (lowest == NULL || range->twin.start < lowest->twin.start))
            lowest = range, span = own;
    }
    if (lowest == NULL)
        return false;
    wanted->start = ob_page_address(lowest, span.first);
    span.end = ob_min(span.end, span.first + pager->policy.largest);
    span.behind = ob_min((wanted->end - wanted->start) / OB_PAGE_BYTES, lowest->watched.pages);
    fetch(pager, lowest, span, idle);
    return true;
}

static void await_resident(ob_pager *pager, ob_addresses wanted)
{
    void *context = pager->replica->context;
    int64_t started = ob_now();
    bool has_waited = false;
    for (bool is_lacking = true; is_lacking && !pager->hooks.has_ended(context);) {
        idleness idle = note_idleness(pager);
        ob_pager_begin(pager);
        is_lacking = fetch_more(pager, &wanted, idle);
        progress before = {pager, pager->coming};
        ob_pager_end(pager);
        if (is_lacking && before.coming > 0) {
            ob_doorbell_sleep(&pager->arrived, has_progressed, &before, LOCK_PATIENCE);
            has_waited = true;
        }
    }
    if (has_waited)
        pager->hooks.note_wait(context, ob_now() - started, true);
}

static ob_addresses addresses_of(uintptr_t start, size_t size)
{
    return (ob_addresses){start, start + ob_min(size, UINTPTR_MAX - start)};
}

void ob_pager_hold(ob_pager *pager, uintptr_t start, size_t size)
{
    ob_addresses held = addresses_of(start, size);
    ob_replica_lock(pager->replica);
    uint8_t *room = ob_buffer_extend(&pager->holds, sizeof held);
    if (room == NULL)
        ob_pager_lack_memory();
    memcpy(room, &held, sizeof held);
    ob_replica_unlock(pager->replica);
    await_resident(pager, held);
}

void ob_pager_release(ob_pager *pager, uintptr_t start, size_t size)
{
    ob_addresses held = addresses_of(start, size);
    ob_replica_lock(pager->replica);
    ob_addresses *holds = (ob_addresses *)pager->holds.bytes;
    for (size_t i = 0, count = pager->holds.size / sizeof held; i < count; i++) {
        if (holds[i].start == held.start && holds[i].end == held.end) {
            holds[i] = holds[count - 1];
            pager->holds.size -= sizeof held;
            break;
        }
    }
    ob_replica_unlock(pager->replica);
}

/* Marks the resident ones, and returns whether that is all. */
static bool mark_kept(ob_pager *pager, ob_addresses named)
{
    bool is_all = true;
    ob_replica_lock(pager->replica);
    OB_EACH_PAGED_RANGE(range, pager)
    {
        ob_page_span span = ob_pager_span(range, named);
        for (ob_page *page = range->pages + span.first; page < range->pages + span.end; page++) {
            page->is_kept = page->residence == OB_PAGE_RESIDENT;
            is_all &= page->is_kept;
        }
    }
    ob_replica_unlock(pager->replica);
    return is_all;
}

void ob_pager_keep_pages(ob_pager *pager, uintptr_t start, size_t size)
{
    if (mark_kept(pager, addresses_of(start, size)))
        return;
    ob_pager_hold(pager, start, size);
    mark_kept(pager, addresses_of(start, size));
    ob_pager_release(pager, start, size);
}

void ob_pager_keep(ob_pager *pager, uintptr_t start, size_t size)
{
    ob_addresses named = addresses_of(start, size), whole = {UINTPTR_MAX, 0};
    ob_replica_lock(pager->replica);
    OB_EACH_PAGED_RANGE(range, pager)
    {
        if (range->twin.start < named.end && named.start < range->twin.end) {
            range->is_kept = true;
            whole = (ob_addresses){ob_min(whole.start, range->twin.start), ob_max(whole.end, range->twin.end)};
        }
    }
    ob_replica_unlock(pager->replica);
    await_resident(pager, whole);
}

void ob_pager_expect(ob_pager *pager, uintptr_t start, size_t size)
{
    ob_replica_lock(pager->replica);
    OB_EACH_PAGED_RANGE(range, pager)
    {
        ob_page_span span = ob_pager_span(range, addresses_of(start, size));
        for (size_t page = span.first; page < span.end; page++)
            range->pages[page].is_expected = true;
    }
    ob_replica_unlock(pager->replica);
}
