#include "mirror/page_policy.h"

#include "base/clock.h"
#include "base/compiler.h"

enum {
    FEW = 16,   /* cross a distant link in a small share of a round trip */
    SMALL = 64, /* cost little to watch on any link */
    FIRST_LARGEST = 256,
    RAMP = 4096, /* up to here read-ahead is four times what was read, and from here on as much again */
    MOST = 16384,
    SHORTEST_LEASE = 64,
    MOST_DOUBLINGS = 5,
    FAULTS_BEFORE_WIDENING = 8,
};

/* For a page, at both ends together. bench/mirror_cost.c measures them. */
#define COMPARING 800
#define UPDATING 7000

#define SHORTEST_ROUND_TRIP (50 * OB_MICROSECOND) /* a fault wakes four threads */
#define DISTANT OB_MILLISECOND
#define SHORT_QUEUE (25 * OB_MILLISECOND)
#define LONG_QUEUE (100 * OB_MILLISECOND)

static size_t least_window(const ob_page_policy *policy)
{
    return policy->round_trip >= DISTANT ? FEW : 1;
}

void ob_page_policy_init(ob_page_policy *policy, int64_t round_trip)
{
    *policy = (ob_page_policy){.round_trip = (int64_t)ob_max((size_t)round_trip, SHORTEST_ROUND_TRIP),
                               .largest = FIRST_LARGEST};
    policy->scattered = least_window(policy);
}

/* How far the program seems to have read up to this page. */
static size_t run_before(const ob_replica_range *range, size_t page)
{
    size_t count = 0;
    while (count < ob_min(page, MOST) && range->pages[page - count - 1].residence == OB_PAGE_RESIDENT)
        count++;
    /* A publish may have evicted them meanwhile. */
    return page > range->last_first && page <= range->last_end ? ob_max(count, range->last_window) : count;
}

static size_t expected_after(const ob_page_policy *policy, const ob_replica_range *range, size_t page)
{
    size_t count = 1;
    while (count < policy->largest && page + count < range->watched.pages && range->pages[page + count].is_expected)
        count++;
    return count;
}

ob_page_span ob_page_policy_plan(ob_page_policy *policy, ob_replica_range *range, size_t page)
{
    size_t behind = run_before(range, page), pages = range->watched.pages;
    size_t window = ob_min(ob_min(4 * behind, ob_max(behind, RAMP)), policy->largest);
    window = ob_max(window, expected_after(policy, range, page));
    bool is_absent = range->pages[page].residence == OB_PAGE_ABSENT;
    if (behind == 0 && !is_absent)
        return (ob_page_span){0};
    if (behind == 0 && window <= policy->scattered) {
        policy->scattered_faults++;
        size_t first = page - page % policy->scattered;
        return (ob_page_span){first, ob_min(first + policy->scattered, pages), 0};
    }
    ob_page_span span = {page, ob_min(page + ob_max(window, least_window(policy)), pages), behind};
    size_t piece = ob_page_policy_piece(policy);
    if (span.end - page > 2 * piece && span.end < pages)
        span.end -= ob_page_address(range, span.end) / OB_PAGE_BYTES % piece;
    /* A reader that has caught up tops up its read-ahead, but not by a few pages at a time. */
    if (!is_absent && range->pages[span.end - 1 - (span.end - page) / 4].residence != OB_PAGE_ABSENT)
        return (ob_page_span){0};
    int64_t now = ob_now();
    bool was_evicted_unread = is_absent && page > range->last_first && page < range->last_end;
    if (was_evicted_unread || now < range->spared_until)
        range->spared_until = now + LONG_QUEUE + policy->round_trip;
    range->last_first = span.first;
    range->last_end = span.end;
    range->last_window = behind;
    return span;
}

size_t ob_page_policy_piece(const ob_page_policy *policy)
{
    size_t piece = SMALL;
    while (piece < OB_FETCH_MAX_PAGES && 8 * piece <= policy->largest)
        piece *= 2;
    return piece;
}

void ob_page_policy_note_reply(ob_page_policy *policy, const ob_page_request *request, int64_t latency)
{
    /* It falls at once and rises slowly, because most replies have queued. */
    size_t round_trip = (size_t)policy->round_trip, risen = round_trip + (request->window <= FEW ? round_trip / 16 : 0);
    policy->round_trip = (int64_t)ob_max(ob_min((size_t)latency, risen), SHORTEST_ROUND_TRIP);

    int64_t queued = latency - policy->round_trip;
    if (queued > LONG_QUEUE)
        policy->largest = ob_max(policy->largest - ob_min(request->count / 2, policy->largest), SMALL);
    else if (queued < SHORT_QUEUE && 2 * request->window >= policy->largest)
        policy->largest = ob_min(policy->largest + request->count, MOST);

    bool was_free = queued < policy->round_trip && request->window == policy->scattered;
    if (was_free && policy->scattered_faults > FAULTS_BEFORE_WIDENING && 2 * policy->scattered <= OB_FETCH_MAX_PAGES)
        policy->scattered *= 2;
}

void ob_page_policy_note_publish(ob_page_policy *policy)
{
    policy->publishes++;
    policy->scattered_faults = 0;
    policy->scattered = ob_max(policy->scattered / 2, least_window(policy));
}

void ob_page_policy_lease(const ob_page_policy *policy, ob_page *page, size_t window, bool had_changed)
{
    size_t round_trip = (size_t)policy->round_trip, doublings = ob_min(page->visits, MOST_DOUBLINGS);
    size_t publishes = round_trip / (window * COMPARING);
    bool has_returned = page->visits > 0;
    if (window <= SMALL || (has_returned && window <= OB_FETCH_MAX_PAGES && window * UPDATING < 4 * round_trip))
        publishes = ob_max(publishes, SHORTEST_LEASE) << doublings;
    else if (!has_returned || had_changed) /* the device would send it at each wait, to a host that may never look */
        publishes = 0;
    if (policy->is_hasty)
        publishes = policy->publishes % 3;
    *page = (ob_page){.leaves_at = policy->publishes + (uint32_t)ob_min(publishes, INT32_MAX),
                      .residence = OB_PAGE_RESIDENT,
                      .visits = (uint8_t)(doublings + 1),
                      .updates_left = (uint8_t)(4 << doublings),
                      .is_expected = has_returned && !had_changed && window > SMALL};
}

bool ob_page_policy_is_due(const ob_page_policy *policy, const ob_replica_range *range, size_t page, int64_t now)
{
    const ob_page *own = &range->pages[page];
    bool is_spared = now < range->spared_until && page >= range->last_first && page < range->last_end;
    return !is_spared && ((int32_t)(policy->publishes - own->leaves_at) >= 0 || own->updates_left == 0);
}

void ob_page_policy_extend(const ob_page_policy *policy, ob_page *page)
{
    page->leaves_at = policy->publishes + (SHORTEST_LEASE << MOST_DOUBLINGS);
    page->updates_left = UINT8_MAX;
}
