/* Synchronous training. The trainers of a space are the members of a group. Each member's sends are held until all
 * have reached the barrier, and are then summed in the order of the members, so the result does not depend on who
 * came first. All of it is guarded by the space's `clients_lock`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/service/client.h"

enum { LONGEST_CUT_MS = 10000 };

typedef struct member {
    char name[OB_STORE_MAX_LABEL + 1];
    ob_client *client;
    bool has_left, has_arrived;
    ob_batch held;
    bool has_outcome; /* of a round that ended, which its trainer has not yet heard */
    uint64_t version;
    ob_failure failure;
} member;

typedef struct ob_group {
    uint64_t settled; /* on a later server of several: the last round that was applied, and how that went */
    ob_failure settled_failure;
    size_t count, arrived;
    member members[];
} ob_group;

static member *member_of(const ob_client *client)
{
    ob_group *group = client->space->group;
    bool is_member = group != NULL && client->member < group->count && group->members[client->member].client == client;
    return is_member ? &group->members[client->member] : NULL;
}

static member *find_own_member(const ob_client *client, ob_failure *failure)
{
    member *own = member_of(client);
    if (own == NULL)
        ob_fail(failure, OB_STORE_INVALID, "this handle has not joined the space's group of trainers; join it");
    return own;
}

static void dissolve(ob_space *space)
{
    for (size_t i = 0; space->group != NULL && i < space->group->count; i++)
        ob_batch_clear(&space->account, &space->group->members[i].held);
    free(space->group);
    space->group = NULL;
}

static bool is_connected(const member *place)
{
    return place->client != NULL && ob_endpoint_get_cut_ms(place->client->connection.endpoint) < 0;
}

static bool has_names(const ob_group *group, const ob_header *header)
{
    bool same = group->count == header->count;
    for (size_t i = 0; same && i < group->count; i++)
        same = strcmp(group->members[i].name, header->items[i].name) == 0;
    return same;
}

/* A member may change the group, as when it goes on without a trainer that died. A stranger may not. */
static ob_group *make_group(ob_client *client)
{
    ob_space *space = client->space;
    const ob_header *header = &client->connection.header;
    for (size_t i = 0; space->group != NULL && member_of(client) == NULL && i < space->group->count; i++) {
        if (is_connected(&space->group->members[i])) {
            ob_fail(&client->failure, OB_STORE_CONFLICT,
                    "trainer \"%s\" has joined with other names, or another order; give every trainer the same list",
                    space->group->members[i].name);
            return NULL;
        }
    }
    ob_group *group = calloc(1, sizeof *group + header->count * sizeof(member));
    if (group == NULL) {
        ob_fail_exhausted(&client->failure);
        return NULL;
    }
    group->count = header->count;
    for (size_t i = 0; i < group->count; i++)
        snprintf(group->members[i].name, sizeof group->members[i].name, "%s", header->items[i].name);
    dissolve(space);
    return space->group = group;
}

static bool check_names(ob_client *client)
{
    const ob_header *header = &client->connection.header;
    if (header->count > OB_STORE_MAX_TRAINERS || header->params.number >= header->count)
        return ob_connection_refuse(&client->connection);
    for (size_t i = 0; i < header->count; i++) {
        if (!ob_name_check(header->items[i].name, OB_STORE_MAX_LABEL, "trainer", &client->failure))
            return false;
        for (size_t j = 0; j < i; j++) {
            if (strcmp(header->items[i].name, header->items[j].name) == 0)
                return ob_fail(&client->failure, OB_STORE_INVALID, "two trainers are named \"%s\"",
                               header->items[i].name);
        }
    }
    return true;
}

static bool check_not_at_barrier(ob_client *client)
{
    for (size_t i = 0; i < client->wait_count; i++) {
        if (client->waits[i].opcode == OB_OPCODE_BARRIER)
            return ob_fail(&client->failure, OB_STORE_INVALID, "this trainer's barrier is still open; finish it first");
    }
    return true;
}

static void become_member(ob_client *client, ob_group *group, size_t index)
{
    member *place = &group->members[index], *before = member_of(client);
    if (place != before && is_connected(place)) {
        ob_fail(&client->failure, OB_STORE_CONFLICT, "trainer \"%s\" has joined already; give each its own name",
                place->name);
        return;
    }
    if (before != NULL)
        before->client = NULL;
    ob_batch_clear(&client->space->account, &place->held);
    group->arrived -= place->has_arrived;
    place->has_left = place->has_arrived = place->has_outcome = false;
    place->client = client;
    client->member = index;
}

void ob_serve_join(ob_client *client)
{
    ob_space *space = client->space;
    if (!check_names(client) || !check_not_at_barrier(client))
        return;
    pthread_mutex_lock(&space->clients_lock);
    ob_group *group =
        space->group != NULL && has_names(space->group, &client->connection.header) ? space->group : make_group(client);
    if (group != NULL)
        become_member(client, group, client->connection.header.params.number);
    ob_space_wake_locked(space);
    pthread_mutex_unlock(&space->clients_lock);
}

bool ob_round_hold(ob_client *client, ob_batch *batch)
{
    pthread_mutex_lock(&client->space->clients_lock);
    member *own = check_not_at_barrier(client) ? find_own_member(client, &client->failure) : NULL;
    if (own != NULL && batch != NULL)
        ob_batch_append(&own->held, batch);
    pthread_mutex_unlock(&client->space->clients_lock);
    return own != NULL;
}

static void apply_round(ob_client *client, uint64_t least_version, uint64_t *version, ob_failure *failure)
{
    ob_space *space = client->space;
    ob_batch all = {.least_version = least_version};
    for (size_t i = 0; i < space->group->count; i++)
        ob_batch_append(&all, &space->group->members[i].held);
    ob_writeback_commit(client->service, space, &all, client->shard, version, failure);
    ob_batch_clear(&space->account, &all);
}

/* Those who have not come hear of it at their next barrier, so that all go on from the same round. */
static void end_round(ob_space *space, uint64_t version, const ob_failure *failure)
{
    ob_group *group = space->group;
    for (member *each = group->members; each < group->members + group->count; each++) {
        ob_batch_clear(&space->account, &each->held);
        if (!each->has_outcome) {
            each->version = version;
            each->failure = *failure;
        }
        each->has_outcome = each->client != NULL;
        each->has_arrived = false;
    }
    group->arrived = 0;
    ob_space_wake_locked(space);
}

void ob_serve_barrier(ob_client *client)
{
    ob_space *space = client->space;
    pthread_mutex_lock(&space->clients_lock);
    member *own = check_not_at_barrier(client) ? find_own_member(client, &client->failure) : NULL;
    if (own != NULL && ob_waits_add(client) != NULL && !own->has_outcome) {
        own->has_arrived = true;
        if (++space->group->arrived == space->group->count) {
            uint64_t version = 0;
            ob_failure failure = {0};
            apply_round(client, client->connection.header.params.version, &version, &failure);
            end_round(space, version, &failure);
        }
    }
    pthread_mutex_unlock(&space->clients_lock);
}

/* What keeps a trainer that has not come from ever counting in this round; null if it still may. */
static const char *find_fault(const member *place, bool is_time_up)
{
    int64_t cut_ms = place->client != NULL ? ob_endpoint_get_cut_ms(place->client->connection.endpoint) : -1;
    if (place->has_left)
        return "has died or left";
    if (cut_ms >= 0 && (is_time_up || cut_ms > LONGEST_CUT_MS))
        return "has lost its connection";
    return !is_time_up ? NULL : place->client != NULL ? "is late" : "has not joined";
}

static void name_the_missing(const ob_group *group, bool is_time_up, ob_failure *failure)
{
    char text[sizeof failure->message - 60] = "";
    size_t length = 0, unnamed = 0;
    for (const member *each = group->members; each < group->members + group->count; each++) {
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

bool ob_round_poll(ob_client *client, const ob_wait *wait, ob_params *answer, ob_failure *failure)
{
    ob_space *space = client->space;
    pthread_mutex_lock(&space->clients_lock);
    member *own = member_of(client);
    if (own == NULL) {
        ob_fail(failure, OB_STORE_TRAINER, "the round was dropped: another trainer has changed the group; join again");
    } else if (!own->has_outcome) {
        name_the_missing(space->group, ob_now() >= wait->deadline, failure);
        if (failure->result != OB_STORE_OK)
            end_round(space, 0, failure);
    }
    bool is_over = own == NULL || own->has_outcome;
    if (own != NULL && is_over) {
        answer->version = own->version;
        *failure = own->failure;
        own->has_outcome = false;
        ob_batch_clear(&space->account, &own->held); /* what a late one sent for that round */
    }
    pthread_mutex_unlock(&space->clients_lock);
    if (is_over && failure->result == OB_STORE_OK)
        ob_writeback_await(client->service, space, answer->version, false, failure);
    return is_over;
}

void ob_serve_settle(ob_client *client)
{
    ob_space *space = client->space;
    uint64_t round = client->connection.header.params.number;
    pthread_mutex_lock(&space->clients_lock);
    member *own = find_own_member(client, &client->failure);
    if (own != NULL && round == 0) {
        ob_batch_clear(&space->account, &own->held);
    } else if (own != NULL) {
        if (round != space->group->settled) {
            space->group->settled = round;
            space->group->settled_failure.result = OB_STORE_OK;
            apply_round(client, round, &(uint64_t){0}, &space->group->settled_failure);
            ob_space_wake_locked(space);
        }
        client->failure = space->group->settled_failure;
    }
    client->answer.version = space->version;
    pthread_mutex_unlock(&space->clients_lock);
    if (round != 0 && client->failure.result == OB_STORE_OK)
        ob_writeback_await(client->service, space, client->answer.version, false, &client->failure);
}

void ob_round_leave(ob_client *client)
{
    ob_space *space = client->space;
    pthread_mutex_lock(&space->clients_lock);
    member *own = member_of(client);
    if (own != NULL) {
        own->client = NULL;
        own->has_left = true;
        size_t present = 0;
        for (size_t i = 0; i < space->group->count; i++)
            present += space->group->members[i].client != NULL;
        if (present == 0)
            dissolve(space);
        ob_space_wake_locked(space);
    }
    pthread_mutex_unlock(&space->clients_lock);
}
