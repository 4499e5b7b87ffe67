/* Synchronous training. Each trainer's sends wait in its seat, and a round sums them in the order of the seats, so the
 * result does not depend on who came first. All of it is guarded by the space's `meeting`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/service/guest.h"

enum { LONGEST_CUT_MS = 10000 };

typedef struct seat {
    char name[OB_STORE_MAX_LABEL + 1];
    ob_guest *guest;
    bool has_left, has_arrived;
    ob_batch held;
    bool has_outcome; /* of a round that ended, which its trainer has not yet heard */
    uint64_t version;
    ob_failure failure;
} seat;

typedef struct ob_group {
    uint64_t settled; /* on a later server of several: the last round that was applied, and how that went */
    ob_failure settled_failure;
    size_t count, arrived;
    seat seats[];
} ob_group;

static seat *seat_of(const ob_guest *guest)
{
    ob_group *group = guest->space->group;
    bool sits = group != NULL && guest->seat < group->count && group->seats[guest->seat].guest == guest;
    return sits ? &group->seats[guest->seat] : NULL;
}

static seat *find_own_seat(const ob_guest *guest, ob_failure *failure)
{
    seat *own = seat_of(guest);
    if (own == NULL)
        ob_fail(failure, OB_STORE_INVALID, "this handle has not joined the space's group of trainers; join it");
    return own;
}

static void dissolve(ob_space *space)
{
    for (size_t i = 0; space->group != NULL && i < space->group->count; i++)
        ob_batch_clear(&space->purse, &space->group->seats[i].held);
    free(space->group);
    space->group = NULL;
}

static bool is_connected(const seat *place)
{
    return place->guest != NULL && ob_endpoint_get_cut_ms(place->guest->connection.endpoint) < 0;
}

static bool has_names(const ob_group *group, const ob_head *head)
{
    bool same = group->count == head->count;
    for (size_t i = 0; same && i < group->count; i++)
        same = strcmp(group->seats[i].name, head->items[i].name) == 0;
    return same;
}

/* A member may change the group, as when it goes on without a trainer that died. A stranger may not. */
static ob_group *form_group(ob_guest *guest)
{
    ob_space *space = guest->space;
    const ob_head *head = &guest->connection.head;
    for (size_t i = 0; space->group != NULL && seat_of(guest) == NULL && i < space->group->count; i++) {
        if (is_connected(&space->group->seats[i])) {
            ob_fail(&guest->failure, OB_STORE_CONFLICT,
                    "trainer \"%s\" has joined with other names, or another order; give every trainer the same list",
                    space->group->seats[i].name);
            return NULL;
        }
    }
    ob_group *group = calloc(1, sizeof *group + head->count * sizeof(seat));
    if (group == NULL) {
        ob_fail_exhausted(&guest->failure);
        return NULL;
    }
    group->count = head->count;
    for (size_t i = 0; i < group->count; i++)
        snprintf(group->seats[i].name, sizeof group->seats[i].name, "%s", head->items[i].name);
    dissolve(space);
    return space->group = group;
}

static bool check_names(ob_guest *guest)
{
    const ob_head *head = &guest->connection.head;
    if (head->count > OB_STORE_MAX_TRAINERS || head->terms.number >= head->count)
        return ob_connection_refuse(&guest->connection);
    for (size_t i = 0; i < head->count; i++) {
        if (!ob_name_check(head->items[i].name, OB_STORE_MAX_LABEL, "trainer", &guest->failure))
            return false;
        for (size_t j = 0; j < i; j++) {
            if (strcmp(head->items[i].name, head->items[j].name) == 0)
                return ob_fail(&guest->failure, OB_STORE_INVALID, "two trainers are named \"%s\"", head->items[i].name);
        }
    }
    return true;
}

static bool check_not_at_barrier(ob_guest *guest)
{
    for (size_t i = 0; i < guest->wait_count; i++) {
        if (guest->waits[i].verb == OB_VERB_BARRIER)
            return ob_fail(&guest->failure, OB_STORE_INVALID, "this trainer's barrier is still open; finish it first");
    }
    return true;
}

static void take_seat(ob_guest *guest, ob_group *group, size_t index)
{
    seat *place = &group->seats[index], *before = seat_of(guest);
    if (place != before && is_connected(place)) {
        ob_fail(&guest->failure, OB_STORE_CONFLICT, "trainer \"%s\" has joined already; give each its own name",
                place->name);
        return;
    }
    if (before != NULL)
        before->guest = NULL;
    ob_batch_clear(&guest->space->purse, &place->held);
    group->arrived -= place->has_arrived;
    place->has_left = place->has_arrived = place->has_outcome = false;
    place->guest = guest;
    guest->seat = index;
}

void ob_serve_join(ob_guest *guest)
{
    ob_space *space = guest->space;
    if (!check_names(guest) || !check_not_at_barrier(guest))
        return;
    pthread_mutex_lock(&space->meeting);
    ob_group *group =
        space->group != NULL && has_names(space->group, &guest->connection.head) ? space->group : form_group(guest);
    if (group != NULL)
        take_seat(guest, group, guest->connection.head.terms.number);
    ob_space_wake_locked(space);
    pthread_mutex_unlock(&space->meeting);
}

bool ob_round_hold(ob_guest *guest, ob_batch *batch)
{
    pthread_mutex_lock(&guest->space->meeting);
    seat *own = check_not_at_barrier(guest) ? find_own_seat(guest, &guest->failure) : NULL;
    if (own != NULL && batch != NULL)
        ob_batch_append(&own->held, batch);
    pthread_mutex_unlock(&guest->space->meeting);
    return own != NULL;
}

static void apply_round(ob_guest *guest, uint64_t least_version, uint64_t *version, ob_failure *failure)
{
    ob_space *space = guest->space;
    ob_batch all = {.least_version = least_version};
    for (size_t i = 0; i < space->group->count; i++)
        ob_batch_append(&all, &space->group->seats[i].held);
    ob_saver_commit(guest->service, space, &all, guest->shard, version, failure);
    ob_batch_clear(&space->purse, &all);
}

/* Those who have not come hear of it at their next barrier, so that all go on from the same round. */
static void end_round(ob_space *space, uint64_t version, const ob_failure *failure)
{
    ob_group *group = space->group;
    for (seat *each = group->seats; each < group->seats + group->count; each++) {
        ob_batch_clear(&space->purse, &each->held);
        if (!each->has_outcome) {
            each->version = version;
            each->failure = *failure;
        }
        each->has_outcome = each->guest != NULL;
        each->has_arrived = false;
    }
    group->arrived = 0;
    ob_space_wake_locked(space);
}

void ob_serve_barrier(ob_guest *guest)
{
    ob_space *space = guest->space;
    pthread_mutex_lock(&space->meeting);
    seat *own = check_not_at_barrier(guest) ? find_own_seat(guest, &guest->failure) : NULL;
    if (own != NULL && ob_waits_add(guest) != NULL && !own->has_outcome) {
        own->has_arrived = true;
        if (++space->group->arrived == space->group->count) {
            uint64_t version = 0;
            ob_failure failure = {0};
            apply_round(guest, guest->connection.head.terms.version, &version, &failure);
            end_round(space, version, &failure);
        }
    }
    pthread_mutex_unlock(&space->meeting);
}

/* What keeps a trainer that has not come from ever counting in this round; null if it still may. */
static const char *find_fault(const seat *place, bool is_time_up)
{
    int64_t cut_ms = place->guest != NULL ? ob_endpoint_get_cut_ms(place->guest->connection.endpoint) : -1;
    if (place->has_left)
        return "has died or left";
    if (cut_ms >= 0 && (is_time_up || cut_ms > LONGEST_CUT_MS))
        return "has lost its connection";
    return !is_time_up ? NULL : place->guest != NULL ? "is late" : "has not joined";
}

static void blame(const ob_group *group, bool is_time_up, ob_failure *failure)
{
    char text[sizeof failure->message - 60] = "";
    size_t length = 0, unnamed = 0;
    for (const seat *each = group->seats; each < group->seats + group->count; each++) {
        const char *fault = each->has_arrived ? NULL : find_fault(each, is_time_up);
        if (fault != NULL && length + strlen(each->name) + 40 >= sizeof text)
            unnamed++;
        else if (fault != NULL)
            length += (size_t)sprintf(text + length, "%strainer \"%s\" %s", length > 0 ? ", " : "", each->name, fault);
    }
    if (unnamed > 0)
        ob_fail(failure, OB_STORE_TRAINER, "the round was dropped: %s, and %zu more", text, unnamed);
    else if (length > 0)
        ob_fail(failure, OB_STORE_TRAINER, "the round was dropped: %s", text);
}

bool ob_round_attend(ob_guest *guest, const ob_wait *wait, ob_terms *answer, ob_failure *failure)
{
    ob_space *space = guest->space;
    pthread_mutex_lock(&space->meeting);
    seat *own = seat_of(guest);
    if (own == NULL) {
        ob_fail(failure, OB_STORE_TRAINER, "the round was dropped: another trainer has changed the group; join again");
    } else if (!own->has_outcome) {
        blame(space->group, ob_now() >= wait->deadline, failure);
        if (failure->result != OB_STORE_OK)
            end_round(space, 0, failure);
    }
    bool is_over = own == NULL || own->has_outcome;
    if (own != NULL && is_over) {
        answer->version = own->version;
        *failure = own->failure;
        own->has_outcome = false;
        ob_batch_clear(&space->purse, &own->held); /* what a late one sent for that round */
    }
    pthread_mutex_unlock(&space->meeting);
    if (is_over && failure->result == OB_STORE_OK)
        ob_saver_await(guest->service, space, answer->version, false, failure);
    return is_over;
}

void ob_serve_settle(ob_guest *guest)
{
    ob_space *space = guest->space;
    uint64_t round = guest->connection.head.terms.number;
    pthread_mutex_lock(&space->meeting);
    seat *own = find_own_seat(guest, &guest->failure);
    if (own != NULL && round == 0) {
        ob_batch_clear(&space->purse, &own->held);
    } else if (own != NULL) {
        if (round != space->group->settled) {
            space->group->settled = round;
            space->group->settled_failure.result = OB_STORE_OK;
            apply_round(guest, round, &(uint64_t){0}, &space->group->settled_failure);
            ob_space_wake_locked(space);
        }
        guest->failure = space->group->settled_failure;
    }
    guest->answer.version = space->version;
    pthread_mutex_unlock(&space->meeting);
    if (round != 0 && guest->failure.result == OB_STORE_OK)
        ob_saver_await(guest->service, space, guest->answer.version, false, &guest->failure);
}

void ob_round_leave(ob_guest *guest)
{
    ob_space *space = guest->space;
    pthread_mutex_lock(&space->meeting);
    seat *own = seat_of(guest);
    if (own != NULL) {
        own->guest = NULL;
        own->has_left = true;
        size_t seated = 0;
        for (size_t i = 0; i < space->group->count; i++)
            seated += space->group->seats[i].guest != NULL;
        if (seated == 0)
            dissolve(space);
        ob_space_wake_locked(space);
    }
    pthread_mutex_unlock(&space->meeting);
}
