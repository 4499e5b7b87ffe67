/* Making, choosing and tuning pools. One with an arena still has a pool in the driver, which stays empty. That gets the
 * same settings, judges the doubtful ones, and lends its properties to the allocations of graphs. */
#include "client/memory/pool_settings.h"

#include "client/model/capture.h"
#include "client/model/device.h"
#include "generated/client_calls.h"

/* Counts the calls that may have changed the current pool of the host, or of managed memory. */
static uint64_t choices;

/* Whether nothing but its arguments could make the driver refuse a call. */
static bool is_calm(const ob_thread *thread)
{
    const ob_context *context = thread->context;
    return !ob_capture_is_any_active() && !ob_session_has_ended(thread->session) &&
           (context == NULL || context->fault == CUDA_SUCCESS);
}

static bool is_device_pool(const CUmemLocation *location, CUmemAllocationType type)
{
    return location != NULL && location->type == CU_MEM_LOCATION_TYPE_DEVICE && ob_device_exists(location->id) &&
           type == CU_MEM_ALLOCATION_TYPE_PINNED;
}

/* Another process imports the driver's own allocations, and only the driver knows what a special usage needs. */
static bool can_have_arena(const CUmemPoolProps *properties)
{
    return is_device_pool(&properties->location, properties->allocType) && properties->handleTypes == 0 &&
           properties->usage == 0 &&
           ob_device_attribute(properties->location.id, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
}

static CUresult note_pool(CUmemoryPool handle, const CUmemPoolProps *properties)
{
    if (ob_pool_find(handle) != NULL)
        return CUDA_SUCCESS;
    ob_pool *pool = ob_record_ensure(OB_HANDLE_CUmemoryPool, ob_handle_of(handle), sizeof *pool, NULL, NULL);
    if (pool == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    pool->kind = properties->allocType == CU_MEM_ALLOCATION_TYPE_MANAGED ? OB_RANGE_MANAGED
                 : ob_location_is_host(properties->location)             ? OB_RANGE_PINNED
                                                                         : OB_RANGE_DEVICE;
    pool->is_shareable = properties->handleTypes != 0 && pool->kind == OB_RANGE_PINNED;
    if (can_have_arena(properties)) /* with no memory for one, the driver's pool does the work */
        pool->arena = ob_arena_new(pool->node.id, properties->location.id, properties->maxSize);
    return CUDA_SUCCESS;
}

CUresult ob_cuMemPoolCreate(ob_thread *thread, CUmemoryPool *pool, const CUmemPoolProps *poolProps)
{
    CUresult result = ob_call_cuMemPoolCreate(thread, pool, poolProps);
    return result == CUDA_SUCCESS ? note_pool(*pool, poolProps) : result;
}

CUresult ob_cuMemPoolDestroy(ob_thread *thread, CUmemoryPool pool)
{
    ob_arena *arena = ob_pool_arena(pool);
    bool sure = arena != NULL && pool != ob_devices[arena->device].default_pool && is_calm(thread);
    CUresult result = ob_submit_cuMemPoolDestroy(thread, ob_post_if(sure), pool);
    if (result != CUDA_SUCCESS)
        return result;
    choices += arena == NULL;
    for (CUdevice device = 0; device < ob_device_count; device++)
        if (ob_devices[device].chosen_pool == pool)
            ob_devices[device].chosen_pool = NULL;
    ob_record_remove(OB_HANDLE_CUmemoryPool, pool);
    if (arena != NULL)
        ob_arena_abandon(thread, arena);
    return CUDA_SUCCESS;
}

/* ---- Default and current pools ---- */

CUresult ob_cuDeviceGetDefaultMemPool(ob_thread *thread, CUmemoryPool *pool_out, CUdevice dev)
{
    if (pool_out == NULL || !ob_device_exists(dev))
        return ob_call_cuDeviceGetDefaultMemPool(thread, pool_out, dev);
    if (ob_devices[dev].default_pool != NULL) {
        *pool_out = ob_devices[dev].default_pool;
        return CUDA_SUCCESS;
    }
    CUresult result = ob_call_cuDeviceGetDefaultMemPool(thread, pool_out, dev);
    CUmemPoolProps properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, dev}};
    if (result == CUDA_SUCCESS && (result = note_pool(*pool_out, &properties)) == CUDA_SUCCESS)
        ob_devices[dev].default_pool = *pool_out;
    return result;
}

CUresult ob_cuDeviceGetMemPool(ob_thread *thread, CUmemoryPool *pool, CUdevice dev)
{
    if (pool == NULL || !ob_device_exists(dev))
        return ob_call_cuDeviceGetMemPool(thread, pool, dev);
    if (ob_devices[dev].chosen_pool == NULL)
        return ob_cuDeviceGetDefaultMemPool(thread, pool, dev);
    *pool = ob_devices[dev].chosen_pool;
    return CUDA_SUCCESS;
}

CUresult ob_cuDeviceSetMemPool(ob_thread *thread, CUdevice dev, CUmemoryPool pool)
{
    const ob_arena *arena = ob_pool_arena(pool);
    bool sure = arena != NULL && arena->device == dev && is_calm(thread);
    CUresult result = ob_submit_cuDeviceSetMemPool(thread, ob_post_if(sure), dev, pool);
    if (result == CUDA_SUCCESS && ob_device_exists(dev))
        ob_devices[dev].chosen_pool = pool;
    return result;
}

static CUresult note_found(CUresult result, const CUmemoryPool *pool, const CUmemLocation *location,
                           CUmemAllocationType type)
{
    return result == CUDA_SUCCESS
               ? note_pool(*pool,
                           &(CUmemPoolProps){type, .location = location != NULL ? *location : (CUmemLocation){0}})
               : result;
}

CUresult ob_cuMemGetDefaultMemPool(ob_thread *thread, CUmemoryPool *pool_out, CUmemLocation *location,
                                   CUmemAllocationType type)
{
    if (is_device_pool(location, type))
        return ob_cuDeviceGetDefaultMemPool(thread, pool_out, location->id);
    return note_found(ob_recall_cuMemGetDefaultMemPool(thread, 0, pool_out, location, type), pool_out, location, type);
}

CUresult ob_cuMemGetMemPool(ob_thread *thread, CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type)
{
    if (is_device_pool(location, type))
        return ob_cuDeviceGetMemPool(thread, pool, location->id);
    return note_found(ob_recall_cuMemGetMemPool(thread, choices, pool, location, type), pool, location, type);
}

CUresult ob_cuMemSetMemPool(ob_thread *thread, CUmemLocation *location, CUmemAllocationType type, CUmemoryPool pool)
{
    const ob_arena *arena = ob_pool_arena(pool);
    bool is_devices = is_device_pool(location, type);
    if (is_devices && arena != NULL && arena->device == location->id)
        return ob_cuDeviceSetMemPool(thread, location->id, pool);
    CUresult result = ob_call_cuMemSetMemPool(thread, location, type, pool);
    choices++;
    if (result == CUDA_SUCCESS && is_devices)
        ob_devices[location->id].chosen_pool = pool;
    return result;
}

/* ---- Attributes ---- */

static bool *flag_of(ob_arena *arena, CUmemPool_attribute attribute)
{
    return attribute == CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES ? &arena->follows_events
           : attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC     ? &arena->is_opportunistic
                                                                        : &arena->adds_dependencies;
}

static uint64_t figure_of(const ob_arena *arena, CUmemPool_attribute attribute)
{
    switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        return arena->threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
        return ob_arena_reserved(arena);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
        return arena->most_reserved;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
        return arena->used;
    default:
        return arena->most_used;
    }
}

CUresult ob_cuMemPoolGetAttribute(ob_thread *thread, CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    size_t size = ob_pool_attribute_size(attr);
    bool sure = ob_pool_arena(pool) != NULL && size > 0 && value != NULL && is_calm(thread);
    CUresult result = sure ? CUDA_SUCCESS : ob_call_cuMemPoolGetAttribute(thread, pool, attr, value);
    ob_arena *arena = result == CUDA_SUCCESS && value != NULL ? ob_pool_arena(pool) : NULL;
    if (arena != NULL && size == sizeof(int))
        memcpy(value, &(int){*flag_of(arena, attr)}, size);
    else if (arena != NULL)
        memcpy(value, &(uint64_t){figure_of(arena, attr)}, size);
    return result;
}

static bool is_usual_setting(CUmemPool_attribute attribute, uint64_t value)
{
    if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        return value == 0;
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ||
           (ob_pool_attribute_size(attribute) == sizeof(int) && value <= 1);
}

CUresult ob_cuMemPoolSetAttribute(ob_thread *thread, CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
    uint64_t number = 0;
    if (value != NULL)
        memcpy(&number, value, ob_pool_attribute_size(attr));
    bool sure = ob_pool_arena(pool) != NULL && value != NULL && is_usual_setting(attr, number) && is_calm(thread);
    CUresult result = ob_submit_cuMemPoolSetAttribute(thread, ob_post_if(sure), pool, attr, value);
    ob_arena *arena = result == CUDA_SUCCESS ? ob_pool_arena(pool) : NULL;
    if (arena == NULL)
        return result;
    if (attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
        arena->threshold = number;
    else if (attr == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
        arena->most_reserved = ob_arena_reserved(arena);
    else if (attr == CU_MEMPOOL_ATTR_USED_MEM_HIGH)
        arena->most_used = arena->used;
    else if (ob_pool_attribute_size(attr) == sizeof(int))
        *flag_of(arena, attr) = number != 0;
    ob_arena_note_surplus(arena);
    return CUDA_SUCCESS;
}

CUresult ob_cuMemPoolTrimTo(ob_thread *thread, CUmemoryPool pool, size_t minBytesToKeep)
{
    bool sure = ob_pool_arena(pool) != NULL && is_calm(thread);
    CUresult result = sure ? CUDA_SUCCESS : ob_call_cuMemPoolTrimTo(thread, pool, minBytesToKeep);
    ob_arena *arena = result == CUDA_SUCCESS ? ob_pool_arena(pool) : NULL;
    if (arena != NULL)
        ob_arena_trim(thread, arena, minBytesToKeep);
    return result;
}

/* ---- Access ---- */

static bool is_known_to_have(const ob_arena *arena, const CUmemAccessDesc *access)
{
    return access->location.type == CU_MEM_LOCATION_TYPE_DEVICE && access->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE &&
           access->flags == ob_arena_access(arena, access->location.id);
}

CUresult ob_cuMemPoolSetAccess(ob_thread *thread, CUmemoryPool pool, const CUmemAccessDesc *map, size_t count)
{
    ob_arena *arena = ob_pool_arena(pool);
    bool changes_nothing = arena != NULL && map != NULL && count > 0 && count <= (size_t)ob_device_count;
    for (size_t i = 0; changes_nothing && i < count; i++)
        changes_nothing = is_known_to_have(arena, &map[i]);
    if (changes_nothing && is_calm(thread))
        return CUDA_SUCCESS;
    CUresult result = ob_call_cuMemPoolSetAccess(thread, pool, map, count);
    arena = result == CUDA_SUCCESS && map != NULL ? ob_pool_arena(pool) : NULL;
    return arena != NULL ? ob_arena_set_access(thread, arena, map, count) : result;
}

CUresult ob_cuMemPoolGetAccess(ob_thread *thread, CUmemAccess_flags *flags, CUmemoryPool memPool,
                               CUmemLocation *location)
{
    const ob_arena *arena = ob_pool_arena(memPool);
    if (arena == NULL || flags == NULL || !is_device_pool(location, CU_MEM_ALLOCATION_TYPE_PINNED) ||
        ob_devices[location->id].session != arena->session || !is_calm(thread))
        return ob_call_cuMemPoolGetAccess(thread, flags, memPool, location);
    *flags = ob_arena_access(arena, location->id);
    return CUDA_SUCCESS;
}
