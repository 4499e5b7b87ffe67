#include "server/move/mirrors.h"

#include <stdlib.h>

#include "protocol/cuda/mirror.h"
#include "server/core/handles.h"
#include "server/handover/contexts.h"
#include "server/handover/outlet.h"
#include "server/placement/layout.h"
#include "server/progress/mirror.h"

/* Where a piece goes. A page that the client does not have may differ from its twin. The bytes of managed memory have
 * crossed as a block's, so its twin may be copied from them. */
enum { TO_LIVE = 1, TO_TWIN = 2, FROM_MANAGED = 4 };

enum { PIECE = OB_MOVE_PIECE / 2 };

static CUcontext context_of(uint64_t address)
{
    CUcontext context = NULL;
    ob_driver.cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, address);
    return context;
}

/* Reading it in place would take its pages from the GPU. */
static CUresult read_managed(void *to, uint64_t address, size_t size)
{
    CUresult result = ob_driver.cuCtxSetCurrent(context_of(address));
    return result == CUDA_SUCCESS ? ob_driver.cuMemcpyDtoH_v2(to, address, size) : result;
}

/* A __managed__ variable stays on the host, and its bytes have crossed with the other variables'. */
static bool is_variable(bool is_drivers, uint32_t flags)
{
    return is_drivers && flags == OB_MIRROR_MANAGED;
}

/* ---- Leaving ---- */

static ob_status send_opening(ob_mirror_span span, const ob_page_set *watched, ob_error *error)
{
    ob_mirror_opening opening = {span.id, span.flags, span.start, span.size,
                                 ob_handles_name_of(OB_HANDLE_CUcontext, context_of(span.start))};
    ob_draft draft = {0};
    ob_draft_value(&draft, &opening, sizeof opening);
    ob_draft_word(&draft, span.is_drivers);
    ob_draft_word(&draft, watched != NULL);
    for (size_t page = 0; watched != NULL && (page = ob_page_set_next(watched, page)) < watched->pages; page++)
        ob_draft_word(&draft, page);
    return ob_outlet_send(OB_RECORD_MIRROR, &draft, error);
}

/* Both start as zeros. */
static ob_status send_piece(uint32_t id, unsigned to, size_t offset, const uint8_t *bytes, size_t size, ob_error *error)
{
    if (ob_bytes_are_zeros(bytes, size))
        return OB_OK;
    ob_draft draft = {0};
    ob_draft_word(&draft, id);
    ob_draft_word(&draft, to);
    ob_draft_word(&draft, offset);
    ob_draft_word(&draft, size);
    ob_draft_value(&draft, bytes, to & FROM_MANAGED ? 0 : size);
    return ob_outlet_send(OB_RECORD_MIRROR_BYTES, &draft, error);
}

static ob_status send_managed_twin(ob_mirror_span span, const uint8_t *twin, ob_error *error)
{
    uint8_t *live = malloc(PIECE);
    if (live == NULL)
        return ob_error_no_memory(error);
    ob_status status = OB_OK;
    for (size_t offset = 0, size; status == OB_OK && offset < span.size; offset += size) {
        size = ob_min(span.size - offset, PIECE);
        if (ob_bytes_are_zeros(twin + offset, size))
            continue;
        status = ob_move_check(read_managed(live, span.start + offset, size), "read its managed memory", error);
        if (status == OB_OK)
            status = send_piece(span.id, memcmp(live, twin + offset, size) == 0 ? TO_TWIN | FROM_MANAGED : TO_TWIN,
                                offset, twin + offset, size, error);
    }
    free(live);
    return status;
}

static ob_status send_mirror(ob_mirror_span span, ob_error *error)
{
    ob_range_memory known;
    bool is_block = span.is_drivers && !is_variable(span.is_drivers, span.flags);
    if ((is_block && !ob_layout_has_managed(span.start, span.size)) ||
        !ob_replica_expose(ob_mirror_replica(), span.id, false, &known))
        return ob_error_set(error, OB_INVALID, "it has host memory that the driver has mapped");
    ob_status status = send_opening(span, known.watched, error);
    if (status == OB_OK && is_block)
        return send_managed_twin(span, known.twin, error);
    for (size_t offset = 0, size; status == OB_OK && offset < span.size; offset += size) {
        size = ob_min(span.size - offset, PIECE);
        const uint8_t *live = ob_pointer_to(span.start + offset), *twin = known.twin + offset;
        bool are_alike = memcmp(live, twin, size) == 0;
        status = send_piece(span.id, are_alike ? TO_LIVE | TO_TWIN : TO_LIVE, offset, live, size, error);
        if (status == OB_OK && !are_alike)
            status = send_piece(span.id, TO_TWIN, offset, twin, size, error);
    }
    return status;
}

ob_status ob_mirrors_send(ob_error *error)
{
    ob_status status = OB_OK;
    for (ob_mirror_span each = {0}; status == OB_OK && ob_mirror_pages_next(each.start + each.size, &each);)
        status = send_mirror(each, error);
    ob_mirror_exchange exchange;
    if (status != OB_OK || !ob_mirror_describe_exchange(&exchange))
        return status;
    ob_draft draft = {0};
    ob_draft_value(&draft, &exchange, sizeof exchange);
    return ob_outlet_send(OB_RECORD_REPLICA, &draft, error);
}

/* ---- Arriving ---- */

void ob_mirrors_take(ob_reader *record)
{
    ob_mirror_opening opening;
    ob_get_value(record, &opening, sizeof opening);
    bool is_drivers = ob_get_word(record) != 0, is_managed = is_drivers && !is_variable(is_drivers, opening.flags);
    bool is_paged = ob_get_word(record) != 0;
    if (is_managed && !ob_layout_has_managed(opening.start, opening.size))
        ob_arrival_refuse();
    ob_mirror_span managed = {opening.id, opening.start, opening.size, true, OB_MIRROR_MANAGED | OB_MIRROR_PAGED};
    CUresult result = ob_move_enter(ob_contexts_or_any(opening.context));
    if (result == CUDA_SUCCESS)
        result = is_managed   ? ob_mirror_add(managed)
                 : is_drivers ? ob_serve_obMirrorAdopt(opening.id, opening.start, opening.size)
                              : ob_serve_obMirrorOpen(opening.id, opening.start, opening.size, opening.flags);
    ob_range_memory known = {0};
    if (result == CUDA_SUCCESS && !ob_replica_expose(ob_mirror_replica(), opening.id, is_paged, &known))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    ob_arrival_must(result, "its mapped host memory");
    while (ob_reader_has_more(record)) {
        uint64_t page = ob_get_word(record);
        if (known.watched == NULL || page >= known.watched->pages)
            ob_arrival_refuse();
        ob_page_set_assign(known.watched, page, page + 1, true);
    }
}

void ob_mirrors_take_bytes(ob_reader *record)
{
    uint32_t id = (uint32_t)ob_get_word(record);
    uint64_t to = ob_get_word(record), offset = ob_get_word(record), size = ob_get_word(record);
    const void *bytes = ob_get_bytes(record, to & FROM_MANAGED ? 0 : size);
    ob_mirror_span span;
    ob_range_memory known;
    if (bytes == NULL || !ob_mirror_pages_find(id, &span) || offset > span.size || size > span.size - offset ||
        !ob_replica_expose(ob_mirror_replica(), id, false, &known))
        ob_arrival_refuse();
    if (to & FROM_MANAGED) {
        ob_arrival_must(read_managed(known.twin + offset, span.start + offset, size), "its managed memory");
        return;
    }
    if (to & TO_LIVE)
        memcpy(ob_pointer_to(span.start + offset), bytes, size);
    if (to & TO_TWIN)
        memcpy(known.twin + offset, bytes, size);
}

void ob_mirrors_take_exchange(ob_reader *record)
{
    ob_mirror_exchange exchange;
    ob_get_value(record, &exchange, sizeof exchange);
    ob_mirror_resume_exchange(&exchange);
}
