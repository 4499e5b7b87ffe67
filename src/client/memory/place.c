#include "client/memory/place.h"

#include "client/memory/mirror.h"
#include "client/memory/order.h"
#include "client/memory/paging.h"
#include "client/model/arena.h"
#include "client/session/window.h"

CUresult ob_place_find(const ob_thread *thread, uint64_t address, size_t size, ob_place *place)
{
    ob_range *range = ob_range_at(address);
    bool is_freed = range == NULL && ob_arenas_hold(address); /* though the driver may have memory there */
    if (range != NULL && range->session != thread->session && !ob_range_is_on_client(range))
        range = NULL; /* another server's, which this one will refuse */
    *place = (ob_place){address, OB_PLACE_WORKER, range, false};
    if (range == NULL) {
        place->sure = !ob_window_is_servers(address);
        place->kind = place->sure ? OB_PLACE_PAGEABLE : OB_PLACE_WORKER;
        if (place->sure) /* it may run on into registered memory, and the link's threads cannot wait for a page */
            ob_paging_end(thread, address, size);
        return address != 0 && !is_freed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    }
    ob_range_use_by(thread, range)->is_in_copies = true;
    if (ob_range_lacks_mirror(thread, range))
        place->kind = OB_PLACE_PINNED;
    place->sure = ob_range_holds(range, address, size) || ob_ranges_cover(thread, address, size);
    return place->sure || range->kind == OB_RANGE_PART ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_place_share(ob_thread *thread, ob_place *place)
{
    if (place->kind == OB_PLACE_PAGEABLE)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = place->kind == OB_PLACE_PINNED ? ob_mirror_share(thread, place->range) : CUDA_SUCCESS;
    place->kind = OB_PLACE_WORKER;
    return result;
}

uint64_t ob_place_form(const ob_place *place)
{
    enum { WIDEST_ACCESS = 16 }; /* the driver may pick its way of copying or filling by an address's alignment */
    const ob_range *range = place->range;
    if (!place->sure || range == NULL)
        return 0;
    uint64_t facts[] = {range->kind, range->flags, (uint64_t)range->device,
                        range->context != NULL ? range->context->life : 0, place->address % WIDEST_ACCESS};
    return ob_hash(0, facts, sizeof facts);
}

bool ob_place_may_change(const ob_thread *thread, const ob_place *place, const ob_stream *stream)
{
    if (place->kind != OB_PLACE_PINNED)
        return false;
    ob_range_use_by(thread, place->range)->is_in_uploads = true;
    return ob_order_needs_late_upload(thread, stream, place->range);
}

bool ob_place_is_host(const ob_place *place)
{
    return place->kind != OB_PLACE_WORKER || (place->range != NULL && ob_range_is_host(place->range));
}

bool ob_place_makes_calls_wait(const ob_place *place)
{
    return ob_place_is_host(place) ||
           (place->range != NULL && (place->range->kind == OB_RANGE_MANAGED || place->range->sync_memops));
}
