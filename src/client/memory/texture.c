/* Texture and surface objects. Kernels know one by a number that the driver chooses and uses again, so its record goes
 * by a name that we pick. */
#include "client/model/posting.h"
#include "client/session/records.h"
#include "generated/client_calls.h"

typedef struct object {
    ob_node node;
    uint64_t key;
    const void *array; /* or null */
} object;

static ob_table objects;

static uint64_t key_of(const ob_thread *thread, ob_record_kind kind, uint64_t number)
{
    uint64_t facts[] = {thread->context != NULL ? ob_context_root(thread->context)->life : 0, (uint64_t)kind, number};
    return ob_hash(0, facts, sizeof facts);
}

static void unlist(ob_node *node)
{
    if (ob_table_get(&objects, ((object *)node)->key) == node)
        ob_table_remove(&objects, ((object *)node)->key);
}

static const ob_record_hooks hooks = {.removed = unlist};

static void forget(uint64_t key)
{
    object *known = ob_table_get(&objects, key);
    if (known != NULL)
        ob_registry_remove(&ob_records, &known->node);
}

/* An object with no record is merely never sure. */
static void note(ob_thread *thread, ob_record_kind kind, uint64_t number, const CUDA_RESOURCE_DESC *resource)
{
    uint64_t key = key_of(thread, kind, number);
    forget(key);
    if (thread->context == NULL || !thread->context->active || thread->context->parent != NULL)
        return;
    object *made =
        ob_record_ensure(kind, ob_session_pick_handle(thread->session), sizeof *made, &thread->context->node, &hooks);
    if (made == NULL)
        return;
    made->key = key;
    made->array = resource->resType == CU_RESOURCE_TYPE_ARRAY             ? (void *)resource->res.array.hArray
                  : resource->resType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY ? (void *)resource->res.mipmap.hMipmappedArray
                                                                          : NULL;
    ob_table_put(&objects, key, made);
}

/* The record goes first, since another thread may be given the same number at once. */
static ob_how let_go(ob_thread *thread, ob_record_kind kind, uint64_t number)
{
    const object *known = ob_table_get(&objects, key_of(thread, kind, number));
    ob_how how = known != NULL ? ob_how_to_destroy(thread, kind, ob_pointer_to(known->node.id)) : OB_WAIT;
    forget(key_of(thread, kind, number));
    return how;
}

/* An answer holds for as long as the object and its array last. */
static uint64_t salt_of(const ob_thread *thread, ob_record_kind kind, uint64_t number)
{
    const object *known = ob_table_get(&objects, key_of(thread, kind, number));
    return known != NULL ? known->node.id + (ob_record_state(known->array) != 0)
                         : ob_session_pick_handle(thread->session);
}

CUresult ob_cuTexObjectCreate(ob_thread *thread, CUtexObject *pTexObject, const CUDA_RESOURCE_DESC *pResDesc,
                              const CUDA_TEXTURE_DESC *pTexDesc, const CUDA_RESOURCE_VIEW_DESC *pResViewDesc)
{
    CUresult result = ob_call_cuTexObjectCreate(thread, pTexObject, pResDesc, pTexDesc, pResViewDesc);
    if (result == CUDA_SUCCESS && pTexObject != NULL && pResDesc != NULL)
        note(thread, OB_RECORD_TEXTURE, *pTexObject, pResDesc);
    return result;
}

CUresult ob_cuSurfObjectCreate(ob_thread *thread, CUsurfObject *pSurfObject, const CUDA_RESOURCE_DESC *pResDesc)
{
    CUresult result = ob_call_cuSurfObjectCreate(thread, pSurfObject, pResDesc);
    if (result == CUDA_SUCCESS && pSurfObject != NULL && pResDesc != NULL)
        note(thread, OB_RECORD_SURFACE, *pSurfObject, pResDesc);
    return result;
}

CUresult ob_cuTexObjectDestroy(ob_thread *thread, CUtexObject texObject)
{
    return ob_submit_cuTexObjectDestroy(thread, let_go(thread, OB_RECORD_TEXTURE, texObject), texObject);
}

CUresult ob_cuSurfObjectDestroy(ob_thread *thread, CUsurfObject surfObject)
{
    return ob_submit_cuSurfObjectDestroy(thread, let_go(thread, OB_RECORD_SURFACE, surfObject), surfObject);
}

CUresult ob_cuTexObjectGetResourceDesc(ob_thread *thread, CUDA_RESOURCE_DESC *pResDesc, CUtexObject texObject)
{
    uint64_t salt = salt_of(thread, OB_RECORD_TEXTURE, texObject);
    return ob_recall_cuTexObjectGetResourceDesc(thread, salt, pResDesc, texObject);
}

CUresult ob_cuTexObjectGetTextureDesc(ob_thread *thread, CUDA_TEXTURE_DESC *pTexDesc, CUtexObject texObject)
{
    uint64_t salt = salt_of(thread, OB_RECORD_TEXTURE, texObject);
    return ob_recall_cuTexObjectGetTextureDesc(thread, salt, pTexDesc, texObject);
}

CUresult ob_cuTexObjectGetResourceViewDesc(ob_thread *thread, CUDA_RESOURCE_VIEW_DESC *pResViewDesc,
                                           CUtexObject texObject)
{
    uint64_t salt = salt_of(thread, OB_RECORD_TEXTURE, texObject);
    return ob_recall_cuTexObjectGetResourceViewDesc(thread, salt, pResViewDesc, texObject);
}

CUresult ob_cuSurfObjectGetResourceDesc(ob_thread *thread, CUDA_RESOURCE_DESC *pResDesc, CUsurfObject surfObject)
{
    uint64_t salt = salt_of(thread, OB_RECORD_SURFACE, surfObject);
    return ob_recall_cuSurfObjectGetResourceDesc(thread, salt, pResDesc, surfObject);
}
