/* Ranges of memory that two parties both write, kept alike by exchanging the bytes that changed.
 *
 * - Bytes that a party did not change are never stored, so both may write one page, or one word, at once.
 * - Applied bytes are not sent back.
 * - When both change the same byte and the diffs cross, both end with the host's value.
 * - A flag leaves together with all that was written before it, and what looks like a flag is stored last.
 * - All that one publish sends is an update, and is stored in one go: behind a curtain, if the receiver has one.
 * - In a paged range all this holds for the pages that the host has: see pager.h.
 *
 * Diffs must arrive in the order sent. Any thread may make any call; `ob_replica_apply` never waits for a send. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "memwatch/curtain.h"

typedef struct ob_replica ob_replica;

typedef enum ob_replica_side { OB_REPLICA_HOST, OB_REPLICA_DEVICE } ob_replica_side;

typedef enum ob_replica_urgency {
    OB_REPLICA_NOW,         /* all that was written before the call is sent before it returns */
    OB_REPLICA_WHEN_SETTLED /* a poll: may keep changes back for a while if the writer is still at work */
} ob_replica_urgency;

typedef ob_status ob_replica_send(void *context, const void *diff, size_t size);

/* What a range is. These add up. */
enum {
    OB_REPLICA_OWN = 0,      /* every page that it touches is private, anonymous, and holds nothing but ranges */
    OB_REPLICA_BORROWED = 1, /* private and anonymous, but it may be unmapped without notice, and is then left alone */
    OB_REPLICA_FOREIGN = 2,  /* the same, of any other kind of mapping */
    OB_REPLICA_MANAGED = 4,
    OB_REPLICA_PAGED = 8, /* none of its whole pages is compared until the host's pager asks for that */
};

/* Each may be null, gets the replica's context, and must not call the replica. */
typedef struct ob_replica_observer {
    /* Sees changed bytes before they are sent. False keeps all changes back until a later publish. */
    bool (*may_send)(void *context, const void *bytes, size_t size);
    /* Both parties have changed the byte at `address`, each without seeing the other's change. */
    void (*note_collision)(void *context, uintptr_t address, bool is_managed);
} ob_replica_observer;

/* `curtain` may be null. Null when memory runs out. */
ob_replica *ob_replica_create(ob_replica_side side, ob_curtain *curtain, ob_replica_send *send, void *context);
void ob_replica_observe(ob_replica *replica, ob_replica_observer observer);
void ob_replica_destroy(ob_replica *replica);

/* Both parties add a range under the same `id`, which is never used again, at addresses that are equal modulo 64. The
 * other's bytes are taken to be zeros. */
ob_status ob_replica_add(ob_replica *replica, uint32_t id, uintptr_t start, size_t size, unsigned traits);

/* The memory is not touched after this returns. Diffs for it that are still on their way are ignored. */
void ob_replica_remove(ob_replica *replica, uint32_t id);

/* Sends what changed. OB_AGAIN: nothing had. */
ob_status ob_replica_publish(ob_replica *replica, ob_replica_urgency urgency);

/* OB_INVALID: the diff is malformed or out of order. No byte outside the ranges was written. */
ob_status ob_replica_apply(ob_replica *replica, const void *diff, size_t size);
