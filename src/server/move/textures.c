#include "server/move/textures.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/table.h"
#include "protocol/cuda/array.h"
#include "server/core/handles.h"
#include "server/core/outbox.h"
#include "server/handover/obstacle.h"
#include "server/handover/outlet.h"

enum { MOST_FILLERS = 1 << 20 };

/* It crosses as it is. Its array is a name. */
typedef struct object {
    ob_handle context;
    uint64_t number;
    uint32_t is_surface, has_view;
    CUDA_RESOURCE_DESC resource;
    CUDA_TEXTURE_DESC sampling;
    CUDA_RESOURCE_VIEW_DESC view;
} object;

static ob_driver_functions inner;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table objects;

/* ---- Following objects ---- */

static ob_handle current_context(void)
{
    CUcontext context = NULL;
    inner.cuCtxGetCurrent(&context);
    return ob_handles_name_of(OB_HANDLE_CUcontext, context);
}

static uint64_t key_for(ob_handle context, uint64_t number, bool is_surface)
{
    return ob_hash(context + is_surface, &number, sizeof number);
}

static void forget(uint64_t key)
{
    free(ob_table_get(&objects, key));
    ob_table_remove(&objects, key);
}

static void note(object made)
{
    made.context = current_context();
    if (made.resource.resType == CU_RESOURCE_TYPE_ARRAY)
        made.resource.res.array.hArray =
            ob_pointer_to(ob_handles_name_of(OB_HANDLE_CUarray, made.resource.res.array.hArray));
    object *added = malloc(sizeof *added);
    uint64_t key = key_for(made.context, made.number, made.is_surface);
    pthread_mutex_lock(&lock);
    forget(key);
    if (added == NULL || !ob_table_put(&objects, key, memcpy(added, &made, sizeof made))) {
        free(added);
        ob_move_forbid("the server ran out of memory");
    }
    pthread_mutex_unlock(&lock);
}

static CUresult create_texture(CUtexObject *number, const CUDA_RESOURCE_DESC *resource,
                               const CUDA_TEXTURE_DESC *sampling, const CUDA_RESOURCE_VIEW_DESC *view)
{
    CUresult result = inner.cuTexObjectCreate(number, resource, sampling, view);
    if (result == CUDA_SUCCESS)
        note((object){.number = *number,
                      .has_view = view != NULL,
                      .resource = *resource,
                      .sampling = sampling != NULL ? *sampling : (CUDA_TEXTURE_DESC){0},
                      .view = view != NULL ? *view : (CUDA_RESOURCE_VIEW_DESC){0}});
    return result;
}

static CUresult create_surface(CUsurfObject *number, const CUDA_RESOURCE_DESC *resource)
{
    CUresult result = inner.cuSurfObjectCreate(number, resource);
    if (result == CUDA_SUCCESS)
        note((object){.number = *number, .is_surface = true, .resource = *resource});
    return result;
}

static CUresult destroy(uint64_t number, bool is_surface)
{
    uint64_t key = key_for(current_context(), number, is_surface);
    pthread_mutex_lock(&lock);
    forget(key);
    pthread_mutex_unlock(&lock);
    return is_surface ? inner.cuSurfObjectDestroy(number) : inner.cuTexObjectDestroy(number);
}

static CUresult destroy_texture(CUtexObject number)
{
    return destroy(number, false);
}

static CUresult destroy_surface(CUsurfObject number)
{
    return destroy(number, true);
}

void ob_textures_start(void)
{
    inner = ob_driver;
    ob_driver.cuTexObjectCreate = create_texture;
    ob_driver.cuSurfObjectCreate = create_surface;
    ob_driver.cuTexObjectDestroy = destroy_texture;
    ob_driver.cuSurfObjectDestroy = destroy_surface;
}

static bool free_if_of(void *each, const void *context)
{
    if (((object *)each)->context != *(const ob_handle *)context)
        return false;
    free(each);
    return true;
}

void ob_textures_forget_context(ob_handle context)
{
    pthread_mutex_lock(&lock);
    ob_table_sweep(&objects, free_if_of, &context);
    pthread_mutex_unlock(&lock);
}

/* ---- Arrays ---- */

/* A copy of the whole, with no ends yet. Its size is zero if the format has blocks or planes. */
static size_t plan_copy(CUarray array, CUDA_MEMCPY3D *copy)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    ob_driver.cuArray3DGetDescriptor_v2(&shape, array);
    *copy = (CUDA_MEMCPY3D){.WidthInBytes = shape.Width * ob_array_element_bytes(&shape),
                            .Height = ob_max(shape.Height, 1),
                            .Depth = ob_max(shape.Depth, 1)};
    copy->srcPitch = copy->dstPitch = copy->WidthInBytes;
    copy->srcHeight = copy->dstHeight = copy->Height;
    return copy->WidthInBytes * copy->Height * copy->Depth;
}

static ob_status send_array(const ob_handle_facts *array, ob_error *error)
{
    CUDA_MEMCPY3D copy;
    size_t size = ob_move_enter(array->owner) == CUDA_SUCCESS ? plan_copy(array->real, &copy) : 0;
    if (size == 0)
        return ob_error_set(error, OB_INVALID, "it has an array of blocks or planes");
    ob_draft draft = {0};
    ob_draft_word(&draft, array->owner);
    ob_draft_word(&draft, array->name);
    copy.srcMemoryType = CU_MEMORYTYPE_ARRAY;
    copy.srcArray = array->real;
    copy.dstMemoryType = CU_MEMORYTYPE_HOST;
    if ((copy.dstHost = ob_buffer_extend(&draft.buffer, ob_value_wire_size(size))) != NULL)
        memset(copy.dstHost, 0, ob_value_wire_size(size));
    CUresult result = copy.dstHost != NULL ? ob_driver.cuMemcpy3D_v2(&copy) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        return ob_outlet_send(OB_RECORD_ARRAY, &draft, error);
    ob_buffer_free(&draft.buffer);
    return ob_move_check(result, "read an array", error);
}

void ob_textures_take_array(ob_reader *record)
{
    ob_arrival_must(ob_move_enter(ob_get_word(record)), "an array");
    CUarray array = ob_arrival_import(OB_HANDLE_CUarray, ob_get_word(record));
    CUDA_MEMCPY3D copy;
    const void *bytes = ob_get_bytes(record, plan_copy(array, &copy));
    if (bytes == NULL)
        ob_arrival_refuse();
    copy.srcMemoryType = CU_MEMORYTYPE_HOST;
    copy.srcHost = bytes;
    copy.dstMemoryType = CU_MEMORYTYPE_ARRAY;
    copy.dstArray = array;
    ob_arrival_must(ob_driver.cuMemcpy3D_v2(&copy), "an array");
}

/* ---- Moving objects ---- */

static int compare_numbers(const void *a, const void *b)
{
    uint64_t first = ((const object *)a)->number, second = ((const object *)b)->number;
    return (first > second) - (first < second);
}

ob_status ob_textures_send(ob_error *error)
{
    ob_handle_list all;
    ob_status status = ob_handles_list(&all) ? OB_OK : ob_error_no_memory(error);
    for (size_t i = 0; status == OB_OK && i < all.count; i++)
        if (all.each[i].kind == OB_HANDLE_CUarray)
            status = send_array(&all.each[i], error);
    free(all.each);
    if (status != OB_OK || objects.count == 0)
        return status;
    ob_draft draft = {0};
    for (size_t i = 0; i < objects.capacity; i++)
        if (objects.slots[i].key != 0)
            ob_draft_value(&draft, objects.slots[i].value, sizeof(object));
    if (!draft.has_failed && draft.buffer.bytes != NULL)
        qsort(draft.buffer.bytes, objects.count, sizeof(object), compare_numbers);
    return ob_outlet_send(OB_RECORD_TEXTURES, &draft, error);
}

/* The driver gives out the lowest free number, so each gap is filled until all have been made. */
static void make_again(object wanted, ob_draft *fillers)
{
    if (wanted.resource.resType == CU_RESOURCE_TYPE_MIPMAPPED_ARRAY)
        ob_arrival_refuse();
    if (wanted.resource.resType == CU_RESOURCE_TYPE_ARRAY)
        wanted.resource.res.array.hArray =
            ob_arrival_import(OB_HANDLE_CUarray, ob_handle_of(wanted.resource.res.array.hArray));
    ob_arrival_must(ob_move_enter(wanted.context), "a texture");
    for (object made = wanted;; ob_draft_value(fillers, &made, sizeof made)) {
        CUtexObject number = 0;
        ob_arrival_must(wanted.is_surface ? create_surface(&number, &wanted.resource)
                                          : create_texture(&number, &wanted.resource, &wanted.sampling,
                                                           wanted.has_view ? &wanted.view : NULL),
                        "a texture");
        if ((made.number = number) == wanted.number)
            return;
        if (number > wanted.number || wanted.number - number > MOST_FILLERS)
            ob_outbox_give_up("its driver gives a texture or surface another number");
    }
}

void ob_textures_take(ob_reader *record)
{
    ob_draft fillers = {0};
    for (object each; ob_reader_has_more(record); make_again(each, &fillers))
        ob_get_value(record, &each, sizeof each);
    for (size_t i = 0; i < fillers.buffer.size / sizeof(object); i++) {
        const object *filler = (const object *)fillers.buffer.bytes + i;
        ob_move_enter(filler->context);
        destroy(filler->number, filler->is_surface);
    }
    ob_buffer_free(&fillers.buffer);
}
