/* Objects found by id, each of which may own others: removing one removes all that it owns. The caller locks. */
#pragma once

#include "base/table.h"

/* The first member of whatever is registered. */
typedef struct ob_node {
    uint64_t id;
    int kind;
    void (*release)(struct ob_node *); /* frees the object, after all that it owned */
    struct ob_node *owner, *first_owned, *next, *previous;
} ob_node;

typedef struct ob_registry {
    ob_table nodes;
} ob_registry;

static inline ob_node *ob_registry_find(const ob_registry *registry, uint64_t id)
{
    return ob_table_get(&registry->nodes, id);
}

/* `node` has its id, kind and release set; `owner` may be null. False when out of memory. */
bool ob_registry_add(ob_registry *registry, ob_node *node, ob_node *owner);

void ob_registry_set_owner(ob_node *node, ob_node *owner);

void ob_registry_remove(ob_registry *registry, ob_node *node);

/* Removes what `node` owns and keeps `node`. */
void ob_registry_remove_owned(ob_registry *registry, ob_node *node);

/* Visits `root` and all that it owns, at any depth. Null after the last. */
const ob_node *ob_registry_next_within(const ob_node *root, const ob_node *node);
