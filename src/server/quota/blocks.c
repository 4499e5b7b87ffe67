/* Memory that has one address or handle, and goes when that is freed: plain, managed, pitched, pooled, pinned, and
 * arrays. */
#include <stdlib.h>

#include "protocol/cuda/array.h"
#include "protocol/wire.h"
#include "server/quota/books.h"

/* The driver packs small blocks together, and gives larger ones whole pages. */
#define SMALL_ALIGNMENT 512
#define PAGE (2 * OB_MIB)

/* More than any GPU has, and small enough to add up. */
#define TOO_MUCH (UINT64_C(1) << 50)

/* The worker pins memory only to stage copies. This much counts but is never refused, so that copies go on. */
#define ESSENTIAL_STAGING (320 * OB_MIB)

typedef struct block {
    uint64_t serial, size;
    ob_place *place;
    ob_pool *pool;
    bool is_pinned;
} block;

static ob_table blocks;
static uint64_t last_serial;
static _Atomic uint64_t pinned_total;

static uint64_t footprint(double size)
{
    uint64_t bytes = size < (double)TOO_MUCH ? (uint64_t)size : TOO_MUCH;
    return ob_align_up(bytes, bytes <= PAGE / 2 ? SMALL_ALIGNMENT : PAGE);
}

static void settle(block *gone)
{
    if (gone != NULL && gone->pool != NULL)
        ob_pool_note_free(gone->pool, gone->size);
    else if (gone != NULL)
        ob_books_subtract(gone->is_pinned ? OB_HOST : gone->place->device, gone->size);
    if (gone != NULL && gone->is_pinned)
        pinned_total -= gone->size;
    free(gone);
}

/* With no memory to note it in, a block stays counted until the session ends. */
void ob_blocks_remember(uint64_t name, uint64_t size, ob_place *place, ob_pool *pool)
{
    settle(ob_table_get(&blocks, name)); /* its free is not in the books yet */
    ob_table_remove(&blocks, name);
    block *added = malloc(sizeof *added);
    if (added != NULL)
        *added = (block){++last_serial, size, place, pool, false};
    if (added != NULL && !ob_table_put(&blocks, name, added))
        free(added);
}

static bool settle_if_in(void *each, const void *place)
{
    if (((block *)each)->place != place)
        return false;
    settle(each);
    return true;
}

void ob_blocks_drop_all(const ob_place *place)
{
    ob_table_sweep(&blocks, settle_if_in, place);
}

/* ---- Allocating. From here on, functions take the lock. ---- */

typedef struct advance {
    CUdevice device;
    uint64_t size;
} advance;

/* A thread with no context is left for the driver to refuse. */
static bool begin(double size, advance *taken)
{
    OB_BOOKS_LOCKED();
    const ob_place *place = ob_place_current();
    *taken = place != NULL ? (advance){place->device, footprint(size)} : (advance){0};
    return ob_books_take(taken->device, taken->size);
}

/* `name` points to the new address or handle. */
static CUresult finish(advance taken, CUresult result, const void *name)
{
    OB_BOOKS_LOCKED();
    ob_place *place = result == CUDA_SUCCESS && taken.size > 0 ? ob_place_current() : NULL;
    uint64_t key;
    if (place != NULL)
        ob_blocks_remember(*(uint64_t *)memcpy(&key, name, sizeof key), taken.size, place, NULL);
    else
        ob_books_subtract(taken.device, taken.size);
    return result;
}

static CUresult allocate(CUdeviceptr *address, size_t size)
{
    advance taken;
    return begin((double)size, &taken) ? finish(taken, ob_unmetered.cuMemAlloc_v2(address, size), address)
                                       : CUDA_ERROR_OUT_OF_MEMORY;
}

/* All of it counts, because any of it may be on the GPU. */
static CUresult allocate_managed(CUdeviceptr *address, size_t size, unsigned flags)
{
    advance taken;
    return begin((double)size, &taken) ? finish(taken, ob_unmetered.cuMemAllocManaged(address, size, flags), address)
                                       : CUDA_ERROR_OUT_OF_MEMORY;
}

static double padded(double row)
{
    return row < (double)TOO_MUCH ? (double)ob_align_up((size_t)row, SMALL_ALIGNMENT) : row;
}

static CUresult allocate_pitched(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
    advance taken;
    return begin(padded((double)width) * (double)height, &taken)
               ? finish(taken, ob_unmetered.cuMemAllocPitch_v2(address, pitch, width, height, element), address)
               : CUDA_ERROR_OUT_OF_MEMORY;
}

/* The driver does not tell an array's layout. It stores tiles of 64 bytes by 8 rows. */
static double measure_array(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    enum { TILE_BYTES = 64, TILE_ROWS = 8, LARGEST_SIDE = 1 << 30, MAX_LEVELS = 32 };
    enum { BLOCK_COMPRESSED_BYTES = 1, VIDEO_BYTES = 8 }; /* at most, for a pixel */
    if (shape == NULL || (shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0 ||
        (shape->Width | shape->Height | shape->Depth) >= LARGEST_SIDE || shape->NumChannels > 4)
        return 0; /* it has no memory of its own, or the driver will refuse it */
    size_t element = ob_array_element_bytes(shape), width = shape->Width, height = shape->Height, depth = shape->Depth;
    bool is_compressed = shape->Format >= CU_AD_FORMAT_BC1_UNORM && shape->Format <= CU_AD_FORMAT_BC7_UNORM_SRGB;
    bool has_layers = (shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
    if (element == 0)
        element = is_compressed ? BLOCK_COMPRESSED_BYTES : VIDEO_BYTES;
    double total = 0;
    for (size_t level = 0; level < ob_min(ob_max(levels, 1), MAX_LEVELS); level++)
        total += (double)ob_align_up(ob_max(width >> level, 1) * element, TILE_BYTES) *
                 (double)(height == 0 ? 1 : ob_align_up(ob_max(height >> level, 1), TILE_ROWS)) *
                 (double)ob_max(has_layers ? depth : depth >> level, 1);
    return total;
}

static CUresult create_array(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    if (flat != NULL)
        shape = (CUDA_ARRAY3D_DESCRIPTOR){flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
    advance taken;
    return begin(measure_array(&shape, 1), &taken) ? finish(taken, ob_unmetered.cuArrayCreate_v2(array, flat), array)
                                                   : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult create_3d_array(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    advance taken;
    return begin(measure_array(shape, 1), &taken) ? finish(taken, ob_unmetered.cuArray3DCreate_v2(array, shape), array)
                                                  : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult create_mipmaps(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    advance taken;
    return begin(measure_array(shape, levels), &taken)
               ? finish(taken, ob_unmetered.cuMipmappedArrayCreate(array, shape, levels), array)
               : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult allocate_pinned(void **address, size_t size, unsigned flags)
{
    if (pinned_total + size <= ESSENTIAL_STAGING)
        ob_own_account->host_memory += size;
    else if (!ob_room_take_host_memory(size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = ob_unmetered.cuMemHostAlloc(address, size, flags);
    OB_BOOKS_LOCKED();
    ob_place *place = result == CUDA_SUCCESS ? ob_place_current() : NULL;
    if (place != NULL)
        ob_blocks_remember(ob_handle_of(*address), size, place, NULL);
    block *added = place != NULL ? ob_table_get(&blocks, ob_handle_of(*address)) : NULL;
    if (added == NULL) {
        ob_books_subtract(OB_HOST, size);
        return result;
    }
    added->is_pinned = true;
    pinned_total += size;
    return result;
}

/* ---- Freeing ---- */

/* Another thread may be given the same address as soon as the driver has it back, so a block goes by its serial. */
static uint64_t serial_of(uint64_t name)
{
    OB_BOOKS_LOCKED();
    const block *found = ob_table_get(&blocks, name);
    return found != NULL ? found->serial : 0;
}

static CUresult note_free(uint64_t name, uint64_t serial, CUresult result)
{
    OB_BOOKS_LOCKED();
    block *found = ob_table_get(&blocks, name);
    if (result == CUDA_SUCCESS && found != NULL && found->serial == serial) {
        ob_table_remove(&blocks, name);
        settle(found);
    }
    return result;
}

static CUresult free_now(CUdeviceptr address)
{
    uint64_t serial = serial_of(address);
    return note_free(address, serial, ob_unmetered.cuMemFree_v2(address));
}

static CUresult free_in_stream(CUdeviceptr address, CUstream stream)
{
    uint64_t serial = serial_of(address);
    return note_free(address, serial, ob_unmetered.cuMemFreeAsync(address, stream));
}

static CUresult free_pinned(void *address)
{
    uint64_t serial = serial_of(ob_handle_of(address));
    return note_free(ob_handle_of(address), serial, ob_unmetered.cuMemFreeHost(address));
}

static CUresult destroy_array(CUarray array)
{
    uint64_t serial = serial_of(ob_handle_of(array));
    return note_free(ob_handle_of(array), serial, ob_unmetered.cuArrayDestroy(array));
}

static CUresult destroy_mipmaps(CUmipmappedArray array)
{
    uint64_t serial = serial_of(ob_handle_of(array));
    return note_free(ob_handle_of(array), serial, ob_unmetered.cuMipmappedArrayDestroy(array));
}

void ob_quota_install_blocks(void)
{
    ob_driver.cuMemAlloc_v2 = allocate;
    ob_driver.cuMemAllocManaged = allocate_managed;
    ob_driver.cuMemAllocPitch_v2 = allocate_pitched;
    ob_driver.cuArrayCreate_v2 = create_array;
    ob_driver.cuArray3DCreate_v2 = create_3d_array;
    ob_driver.cuMipmappedArrayCreate = create_mipmaps;
    ob_driver.cuMemHostAlloc = allocate_pinned;
    ob_driver.cuMemFreeHost = free_pinned;
    ob_driver.cuMemFree_v2 = free_now;
    ob_driver.cuMemFreeAsync = free_in_stream;
    ob_driver.cuArrayDestroy = destroy_array;
    ob_driver.cuMipmappedArrayDestroy = destroy_mipmaps;
}
