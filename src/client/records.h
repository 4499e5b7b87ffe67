/* The client's records of what exists on the server, by handle. The caller holds the session's lock. */
#pragma once

#include "base/registry.h"
#include "generated/calls.h"

/* A record's kind is an ob_handle_kind, or this. */
enum { OB_RECORD_RANGE = -1 };

extern ob_registry ob_records;

/* Null unless `handle` is a live record of that kind. */
static inline void *ob_record_find(int kind, const void *handle)
{
    ob_node *node = ob_registry_find(&ob_records, ob_handle_of(handle));
    return node != NULL && node->kind == kind ? node : NULL;
}

/* For the calls that make a handle without asking the worker. */
CUresult ob_records_check_room(void);

/* The record of `handle`, made of `size` zeroed bytes if there is none; null when out of memory. It dies with `owner`,
 * if that is not null, and is then passed to `release`, or to free() if that is null. */
void *ob_record_ensure(int kind, ob_handle handle, size_t size, ob_node *owner, void (*release)(ob_node *));

/* Does nothing if there is no such record. */
void ob_record_remove(int kind, const void *handle);
