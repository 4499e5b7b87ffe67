#include "client/records.h"

#include <stdlib.h>

ob_registry ob_records;

static void free_node(ob_node *node)
{
    free(node);
}

void *ob_record_ensure(int kind, ob_handle handle, size_t size, ob_node *owner, void (*release)(ob_node *))
{
    ob_node *node = ob_registry_find(&ob_records, handle);
    if (node != NULL || handle == 0)
        return node != NULL && node->kind == kind ? node : NULL;
    if ((node = calloc(1, size)) == NULL)
        return NULL;
    *node = (ob_node){.id = handle, .kind = kind, .release = release != NULL ? release : free_node};
    if (ob_registry_add(&ob_records, node, owner))
        return node;
    free(node);
    return NULL;
}

void ob_record_remove(int kind, const void *handle)
{
    ob_node *node = ob_record_find(kind, handle);
    if (node != NULL)
        ob_registry_remove(&ob_records, node);
}
