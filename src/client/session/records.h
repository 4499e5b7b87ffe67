/* The client's records of what exists on its servers, by handle. The caller holds the client's lock. */
#pragma once

#include <sys/queue.h>

#include "base/registry.h"
#include "generated/calls.h"

/* A record's kind is an ob_handle_kind, or one of these. */
typedef enum ob_record_kind { OB_RECORD_RANGE = -1, OB_RECORD_TEXTURE = -2, OB_RECORD_SURFACE = -3 } ob_record_kind;

extern ob_registry ob_records;

/* Null unless `handle` is a live record of that kind. */
static inline void *ob_record_find(int kind, const void *handle)
{
    ob_node *node = ob_registry_find(&ob_records, ob_handle_of(handle));
    return node != NULL && node->kind == kind ? node : NULL;
}

/* For the calls that make a handle without asking the worker. */
CUresult ob_records_check_room(void);

/* Either may be null. */
typedef struct ob_record_hooks {
    void (*removed)(ob_node *);      /* at once: takes it out of other lists */
    void (*free_members)(ob_node *); /* once no call can be using it */
} ob_record_hooks;

/* The record of `handle`, made of `size` zeroed bytes if there is none; null when out of memory. It is removed with
 * `owner`. That and `hooks` may be null. */
void *ob_record_ensure(int kind, ob_handle handle, size_t size, ob_node *owner, const ob_record_hooks *hooks);

/* Does nothing if there is no such record. */
void ob_record_remove(int kind, const void *handle);

/* Zero if `handle` has no record. Otherwise a number that stays the same until a change is noted. */
uint64_t ob_record_state(const void *handle);
void ob_record_note_change(const void *handle);

/* For a record that was found before a pause. */
bool ob_record_is_removed(const ob_node *node);

/* Keeps in memory the records that one call may have found, from its first pause to its end: see lock.h. */
typedef struct ob_record_pin {
    LIST_ENTRY(ob_record_pin) entry;
    uint64_t first_pause, last_pause;
    struct ob_record_life *kept;
} ob_record_pin;

void ob_records_pin(ob_record_pin *pin);
void ob_records_unpin(ob_record_pin *pin);
void ob_records_after_fork(void);
