#include "client/memory/reservation.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/sorted.h"
#include "client/memory/pool_carving.h"
#include "client/memory/virtual_memory.h"
#include "client/model/capture.h"
#include "client/session/window.h"
#include "generated/client_calls.h"

enum { SPAN_SHARE = 16 }; /* of the window */

static ob_sorted by_end;

bool ob_virtual_memory_is_calm(const ob_thread *thread)
{
    const ob_context *context = thread->context;
    return !ob_capture_is_any_active() && (context == NULL || (context->active && context->fault == CUDA_SUCCESS));
}

const ob_reservation *ob_reservation_at(CUdeviceptr address)
{
    const ob_reservation *found = ob_sorted_above(&by_end, address);
    return found != NULL && found->base <= address ? found : NULL;
}

bool ob_reservation_holds(CUdeviceptr address, size_t size)
{
    const ob_reservation *found = ob_reservation_at(address);
    while (found != NULL && size > found->base + found->size - address)
        found = ob_reservation_at(found->base + found->size);
    return found != NULL;
}

static bool is_in_span(const ob_thread *thread, CUdeviceptr address)
{
    const ob_model *model = ob_model_of(thread);
    return address - model->span.base < model->span.size;
}

CUdeviceptr ob_reservation_address_for_driver(const ob_thread *thread, CUdeviceptr address, size_t size)
{
    bool misleads = is_in_span(thread, address) && !ob_reservation_holds(address, size);
    return misleads ? ob_address_of_nothing(thread) : address;
}

static bool note(const ob_thread *thread, CUdeviceptr base, size_t size)
{
    ob_reservation *made = ob_window_claim(thread->session, base, size) ? malloc(sizeof *made) : NULL;
    if (made != NULL)
        *made = (ob_reservation){base, size};
    if (made != NULL && ob_sorted_add(&by_end, base + size, made))
        return true;
    free(made);
    return false;
}

static void forget(const ob_reservation *gone)
{
    ob_sorted_remove(&by_end, gone->base + gone->size);
    free((void *)gone);
}

/* Asked for once. Another thread that comes meanwhile does without. */
static void open_span(ob_thread *thread)
{
    ob_model *model = ob_model_of(thread);
    size_t size = thread->session->window.size / SPAN_SHARE;
    CUdeviceptr base;
    model->span.was_asked_for = true;
    if (ob_call_cuMemAddressReserve(thread, &base, size, OB_GRANULE, 0, 0) != CUDA_SUCCESS)
        return;
    model->span.next = model->span.base = base;
    model->span.size = size;
}

/* The first free addresses in the span that begin between `from` and `last`, or zero. */
static CUdeviceptr find_gap(const ob_model *model, CUdeviceptr from, CUdeviceptr last, size_t size, size_t alignment)
{
    last = ob_min(last, model->span.base + model->span.size - size);
    for (CUdeviceptr at = from; (at = ob_align_up(at, alignment)) <= last;) {
        const ob_reservation *next = ob_sorted_above(&by_end, at);
        if (next == NULL || next->base >= at + size)
            return at;
        at = next->base + next->size;
    }
    return 0;
}

static CUdeviceptr pick(ob_thread *thread, size_t size, size_t alignment, CUdeviceptr hint)
{
    ob_model *model = ob_model_of(thread);
    if (!model->span.was_asked_for)
        open_span(thread);
    if (size > model->span.size || alignment > model->span.size)
        return 0;
    CUdeviceptr base = is_in_span(thread, hint) ? find_gap(model, hint, hint, size, alignment) : 0;
    if (base == 0)
        base = find_gap(model, model->span.next, UINT64_MAX, size, alignment);
    if (base == 0)
        base = find_gap(model, model->span.base, model->span.next, size, alignment);
    if (base != 0)
        model->span.next = base + size;
    return base;
}

CUresult ob_cuMemAddressReserve(ob_thread *thread, CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                                unsigned long long flags)
{
    /* An address is only a hint, and outside the window the program may have memory there. */
    if (addr % (size_t)getpagesize() == 0 && !(ob_window_is_servers(addr) && ob_window_is_servers(addr + size - 1)))
        addr = 0;
    bool is_plain = ptr != NULL && size > 0 && (size | addr) % OB_GRANULE == 0 && (alignment & (alignment - 1)) == 0 &&
                    flags == 0 && (addr == 0 || is_in_span(thread, addr)) && ob_virtual_memory_is_calm(thread);
    CUdeviceptr base = is_plain ? pick(thread, size, ob_max(alignment, OB_GRANULE), addr) : 0;
    if (base != 0) {
        *ptr = base;
        return note(thread, base, size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult result =
        ob_window_explain(thread->session, ob_call_cuMemAddressReserve(thread, ptr, size, alignment, addr, flags));
    if (result != CUDA_SUCCESS || ptr == NULL || note(thread, *ptr, size))
        return result;
    ob_submit_cuMemAddressFree(thread, OB_POST, *ptr, size);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult ob_cuMemAddressFree(ob_thread *thread, CUdeviceptr ptr, size_t size)
{
    const ob_reservation *found = ob_reservation_at(ptr);
    bool is_whole = found != NULL && found->base == ptr && found->size == size;
    bool is_valid = is_whole && !ob_mappings_overlap(ptr, size);
    if (is_in_span(thread, ptr) || ob_arenas_hold(ptr)) {
        if (!is_valid)
            return ob_submit_cuMemAddressFree(thread, OB_WAIT, ob_address_of_nothing(thread), size);
        forget(found);
        return CUDA_SUCCESS;
    }
    if (is_whole) /* first: another thread may be given these addresses before the answer comes */
        forget(found);
    CUresult result =
        ob_submit_cuMemAddressFree(thread, ob_post_if(is_valid && ob_virtual_memory_is_calm(thread)), ptr, size);
    if (is_whole && result != CUDA_SUCCESS)
        note(thread, ptr, size);
    return result;
}
