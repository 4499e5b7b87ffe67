/* Nothing tells which device memory a kernel wrote, so each round reads all of it. That runs at the speed of the bus,
 * and needs no kernel of ours in the program's context. */
#include "server/move/contents.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/table.h"
#include "content/thread_pool.h"
#include "link/core/crypto.h"
#include "server/handover/contexts.h"
#include "server/handover/outlet.h"
#include "server/move/uploads.h"

typedef struct piece {
    uint64_t offset;
    uint32_t size;
    bool is_upload, was_sent;
    ob_fingerprint fingerprint;
} piece;

/* All of a block or an allocation. It is cut once for an attempt. */
typedef struct cutting {
    uint64_t count;
    piece pieces[];
} cutting;

/* A block, or an allocation through one of its mappings. */
typedef struct extent {
    const ob_region *region;
    ob_handle context;
    piece *pieces;
    size_t first; /* the number of its first piece in the pass */
} extent;

typedef struct pass {
    extent *extents;
    size_t extent_count, piece_count;
    _Atomic size_t next_piece;
    atomic_flag has_error;
    _Atomic bool has_failed;
    ob_error error;
} pass;

typedef struct copier {
    pass *shared;
    uint8_t *bytes;
    ob_handle context;
    CUstream stream;
} copier;

static ob_table sent; /* cuttings, by the serial of a block or allocation */
static ob_secret fingerprint_key;

/* The worker's own, so that it outlives any context. It is never unpinned, since that would wait for the device. */
static uint8_t *staging;

void ob_contents_forget(void)
{
    ob_table_clear(&sent, free);
}

/* ---- One thread's share ---- */

/* The caller holds the contexts. */
static CUresult change_stream(copier *own, ob_handle context)
{
    if (own->stream != NULL)
        ob_driver.cuStreamDestroy_v2(own->stream);
    own->stream = NULL;
    own->context = context;
    CUresult result = ob_move_enter(context);
    return result == CUDA_SUCCESS && context != 0 ? ob_driver.cuStreamCreate(&own->stream, CU_STREAM_NON_BLOCKING)
                                                  : result;
}

/* OB_AGAIN if the memory has gone. */
static ob_status read_piece(copier *own, const extent *from, size_t offset, size_t size, ob_error *error)
{
    ob_status status = ob_contexts_hold(error);
    if (status != OB_OK)
        return status;
    bool is_there = ob_layout_has(from->region);
    CUresult result = from->context != own->context ? change_stream(own, from->context) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS && is_there &&
        (result = ob_driver.cuMemcpyDtoHAsync_v2(own->bytes, from->region->address + offset, size, own->stream)) ==
            CUDA_SUCCESS)
        result = ob_driver.cuStreamSynchronize(own->stream);
    ob_contexts_release();
    return is_there ? ob_move_check(result, "read its memory", error) : OB_AGAIN;
}

static ob_status copy_piece(copier *own, const extent *from, piece *copied, ob_error *error)
{
    ob_status status = read_piece(own, from, copied->offset, copied->size, error);
    if (status != OB_OK)
        return status == OB_AGAIN ? OB_OK : status;
    ob_fingerprint now;
    if (!ob_fingerprint_make(&fingerprint_key, own->bytes, copied->size, &now))
        return ob_error_no_memory(error);
    if (copied->was_sent && memcmp(&now, &copied->fingerprint, sizeof now) == 0)
        return ob_outlet_check(error);
    ob_record_kind kind = copied->is_upload && !copied->was_sent ? OB_RECORD_UPLOADED_BYTES : OB_RECORD_BYTES;
    copied->fingerprint = now;
    copied->was_sent = true;
    uint64_t address = from->region->address + copied->offset, length = copied->size;
    if (ob_bytes_are_zeros(own->bytes, copied->size))
        return ob_outlet_send_piece(OB_RECORD_ZEROS, address, &length, sizeof length, error);
    return ob_outlet_send_piece(kind, address, own->bytes, copied->size, error);
}

static void *copy_share(void *argument)
{
    copier *own = argument;
    pass *shared = own->shared;
    ob_driver_relax_mode();
    ob_error error;
    ob_status status = OB_OK;
    const extent *from = shared->extents;
    for (size_t number;
         status == OB_OK && !shared->has_failed && (number = shared->next_piece++) < shared->piece_count;) {
        while (from + 1 < shared->extents + shared->extent_count && from[1].first <= number)
            from++;
        status = copy_piece(own, from, &from->pieces[number - from->first], &error);
    }
    if (status != OB_OK && !atomic_flag_test_and_set(&shared->has_error)) {
        shared->error = error;
        shared->has_failed = true;
    }
    if (ob_contexts_hold(NULL) == OB_OK) {
        change_stream(own, 0);
        ob_contexts_release();
    }
    return NULL;
}

/* ---- A round ---- */

/* Null when out of memory. */
static cutting *cut(const ob_region *region)
{
    ob_draft made = {0};
    ob_draft_word(&made, 0);
    for (uint64_t at = region->address, end = at + region->size; at < end;) {
        ob_upload_place upload = ob_uploads_from(at);
        if (upload.end == 0 || upload.end > end)
            upload.start = end;
        uint64_t size = upload.start == at ? upload.end - at : ob_min(upload.start - at, OB_MOVE_PIECE);
        piece next = {.offset = at - region->address, .size = (uint32_t)size, .is_upload = upload.start == at};
        ob_draft_value(&made, &next, sizeof next);
        at += size;
    }
    if (made.has_failed) {
        ob_buffer_free(&made.buffer);
        return NULL;
    }
    cutting *whole = (cutting *)made.buffer.bytes;
    whole->count = (made.buffer.size - sizeof *whole) / sizeof(piece);
    return whole;
}

/* Moves what is known of each region from `sent` to `kept`, so that what has gone is left behind. */
static ob_status plan(const ob_buffer *regions, const ob_live_contexts *contexts, ob_table *kept, pass *planned,
                      ob_error *error)
{
    for (size_t i = 0; i < regions->size / sizeof(ob_region); i++) {
        const ob_region *region = (const ob_region *)regions->bytes + i;
        bool is_block = region->kind == OB_REGION_BLOCK;
        uint64_t serial = is_block ? region->serial : region->allocation;
        if (!ob_region_is_writable(region) || ob_table_get(kept, serial) != NULL)
            continue;
        ob_handle context = is_block ? region->context : ob_contexts_find(contexts, region->properties.location.id);
        if (context == 0)
            return ob_error_set(error, OB_INVALID, "it has memory on a device on which it has no context");
        cutting *whole = ob_table_get(&sent, serial);
        ob_table_remove(&sent, serial);
        if ((whole == NULL && (whole = cut(region)) == NULL) || !ob_table_put(kept, serial, whole)) {
            free(whole);
            return ob_error_no_memory(error);
        }
        planned->extents[planned->extent_count++] = (extent){region, context, whole->pieces, planned->piece_count};
        planned->piece_count += whole->count;
    }
    return OB_OK;
}

/* The caller holds the contexts. Memory that is not pinned is only slower. */
static ob_status prepare_staging(ob_handle context, ob_error *error)
{
    const size_t size = (size_t)OB_THREAD_POOL_MAX_SIZE * OB_MOVE_PIECE;
    if (staging == NULL) {
        void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (mapped == MAP_FAILED || getentropy(&fingerprint_key, sizeof fingerprint_key) != 0)
            return ob_error_no_memory(error);
        staging = mapped;
    }
    unsigned flags;
    if (ob_move_enter(context) == CUDA_SUCCESS && ob_driver.cuMemHostGetFlags(&flags, staging) != CUDA_SUCCESS)
        ob_driver.cuMemHostRegister_v2(staging, size, CU_MEMHOSTREGISTER_PORTABLE);
    return OB_OK;
}

static ob_status run(pass *planned, ob_error *error)
{
    copier copiers[OB_THREAD_POOL_MAX_SIZE];
    pthread_t threads[OB_THREAD_POOL_MAX_SIZE];
    size_t count = 0;
    for (; count < ob_min(ob_thread_pool_size(), planned->piece_count); count++) {
        copiers[count] = (copier){.shared = planned, .bytes = staging + count * OB_MOVE_PIECE};
        if (pthread_create(&threads[count], NULL, copy_share, &copiers[count]) != 0)
            break;
    }
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    if (count == 0)
        return ob_error_set(error, OB_SYSTEM, "the server cannot start a thread");
    return planned->has_failed ? (*error = planned->error).status : OB_OK;
}

ob_status ob_contents_send(const ob_buffer *regions, ob_error *error)
{
    pass planned = {.extents = calloc(regions->size / sizeof(ob_region) + 1, sizeof(extent))};
    if (planned.extents == NULL)
        return ob_error_no_memory(error);
    ob_status status = ob_contexts_hold(error);
    if (status == OB_OK) {
        ob_live_contexts contexts;
        ob_table kept = {0};
        ob_contexts_list(&contexts);
        if ((status = plan(regions, &contexts, &kept, &planned, error)) == OB_OK && planned.piece_count > 0)
            status = prepare_staging(planned.extents[0].context, error);
        ob_contexts_release();
        ob_contents_forget();
        sent = kept;
    }
    if (status == OB_OK && planned.piece_count > 0)
        status = run(&planned, error);
    free(planned.extents);
    return status;
}
