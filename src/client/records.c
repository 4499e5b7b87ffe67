#include "client/records.h"

#include <stdlib.h>

#include "client/entry.h"
#include "protocol/messages.h"

ob_registry ob_records;

static void free_node(ob_node *node)
{
    free(node);
}

CUresult ob_records_check_room(void)
{
    return ob_likely(ob_records.nodes.count < OB_MAX_HANDLES)
               ? CUDA_SUCCESS
               : ob_past_limit(OB_MAX_HANDLES,
                               "handles and allocations at once; destroy those that are no longer used");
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
