/* The driver's handles, under the names that the client knows them by. A name that a client sends reaches the driver
 * only through this table, and is never given out twice. Every function here takes the table's lock itself. */
#pragma once

#include "base/buffer.h"
#include "generated/calls.h"
#include "protocol/window.h"

void ob_handles_start(ob_window window);

/* False if `handle` is not a live handle of that kind. Null and the default streams stand for themselves, and a kernel
 * passes for a function. */
bool ob_handles_import(ob_handle_kind kind, ob_handle handle, void **real);

/* The name of a handle that the driver returned, made if it has none or `is_new`; zero for null, or when out of memory.
 * It dies with `owner`, unless that is zero. A new one takes the name that obNameNext gave on this thread. */
ob_handle ob_handles_export(ob_handle_kind kind, void *real, ob_handle owner, bool is_new);

/* Whether a handle that the driver merely remembers is one that still lives. */
bool ob_handles_knows(ob_handle_kind kind, const void *real);

/* Whether the client may give this name to something new. */
bool ob_handles_is_free(ob_handle handle);

/* Enters `real` under a name that the client picked (or under its own value, for one that device code will see). */
CUresult ob_handles_adopt(ob_handle_kind kind, ob_handle handle, void *real, ob_handle owner);

/* Makes `handle` a second name for `real`, which is still exported under its first. */
void ob_handles_redirect(ob_handle handle, void *real);

/* Zero for none. */
ob_handle ob_handles_owner(ob_handle handle);
void ob_handles_disown(ob_handle handle);

void ob_handles_remove(ob_handle handle);
void ob_handles_remove_owned(ob_handle handle);

/* Hands over `notes`, from malloc, which replace any earlier ones and are freed with the handle. */
void ob_handles_set_notes(ob_handle handle, void *notes);

/* Imports `handle` and returns what `read` makes of it and its notes (null if none), with the table locked. */
CUresult ob_handles_read_notes(ob_handle_kind kind, ob_handle handle,
                               CUresult (*read)(void *real, const void *notes, void *argument), void *argument);

/* ---- For moving a session ---- */

/* The names that one command gives out. */
typedef struct ob_handle_trail {
    ob_buffer exported;        /* each answer of `ob_handles_export`, in order */
    ob_buffer made;            /* those that were new, and those that were adopted */
    const ob_handle *dictated; /* if not null, the answers that `ob_handles_export` must give */
    size_t dictated_count;
    bool is_broken; /* it could not, or memory ran out */
} ob_handle_trail;

/* For this thread, until it is called with null. */
void ob_handles_follow(ob_handle_trail *followed);

/* Whether the value lies where names do. Takes no lock. */
bool ob_handles_is_name(uint64_t value);
bool ob_handles_is_live(ob_handle handle);

/* Zero if it has none. */
ob_handle ob_handles_name_of(ob_handle_kind kind, const void *real);
size_t ob_handles_count(ob_handle_kind kind);

typedef struct ob_handle_facts {
    ob_handle name, owner;
    ob_handle_kind kind;
    void *real;
} ob_handle_facts;

typedef struct ob_handle_list {
    ob_handle_facts *each; /* from malloc, in the order of their names */
    size_t count;
} ob_handle_list;

/* False, with an empty list, when out of memory. */
bool ob_handles_list(ob_handle_list *list);

/* The latest name that the worker has picked. */
ob_handle ob_handles_last(void);
void ob_handles_go_on_from(ob_handle last);
