#include "base/registry.h"

void ob_registry_set_owner(ob_node *node, ob_node *owner)
{
    if (node->previous != NULL)
        node->previous->next = node->next;
    else if (node->owner != NULL)
        node->owner->first_owned = node->next;
    if (node->next != NULL)
        node->next->previous = node->previous;

    node->owner = owner;
    node->previous = NULL;
    node->next = owner != NULL ? owner->first_owned : NULL;
    if (node->next != NULL)
        node->next->previous = node;
    if (owner != NULL)
        owner->first_owned = node;
}

bool ob_registry_add(ob_registry *registry, ob_node *node, ob_node *owner)
{
    if (!ob_table_put(&registry->nodes, node->id, node))
        return false;
    node->owner = node->first_owned = node->next = node->previous = NULL;
    ob_registry_set_owner(node, owner);
    return true;
}

static void remove_leaf(ob_registry *registry, ob_node *leaf)
{
    ob_registry_set_owner(leaf, NULL);
    ob_table_remove(&registry->nodes, leaf->id);
    leaf->release(leaf);
}

/* Not recursive, because a peer chooses how deep ownership goes. */
void ob_registry_remove_owned(ob_registry *registry, ob_node *node)
{
    for (ob_node *at = node; node->first_owned != NULL;) {
        while (at->first_owned != NULL)
            at = at->first_owned;
        ob_node *leaf = at;
        at = leaf->owner;
        remove_leaf(registry, leaf);
    }
}

void ob_registry_remove(ob_registry *registry, ob_node *node)
{
    ob_registry_remove_owned(registry, node);
    remove_leaf(registry, node);
}

const ob_node *ob_registry_next_within(const ob_node *root, const ob_node *node)
{
    if (node->first_owned != NULL)
        return node->first_owned;
    while (node != root && node->next == NULL)
        node = node->owner;
    return node != root ? node->next : NULL;
}
