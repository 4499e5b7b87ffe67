#include "client/kernel/delay_kernel.h"

#include "client/memory/exchange.h"
#include "client/model/context.h"
#include "client/session/ring.h"
#include "protocol/cuda/mirror.h"

enum { MOST_PARAMETER_BYTES = 64 };

/* A launch of one block whose few parameters point to a mirror may be one. A wrong guess only sends some commands
 * early.
 */
void ob_delay_kernel_notice(const ob_thread *thread, ob_stream *stream, const ob_launch_shape *shape,
                            const void *parameters, size_t size)
{
    if (size > MOST_PARAMETER_BYTES || (shape->grid[0] | shape->grid[1] | shape->grid[2]) != 1)
        return;
    for (uint64_t at = 0, word; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, (const uint8_t *)parameters + at, sizeof word);
        const ob_range *range = ob_range_at(word);
        if (range != NULL && ob_range_is_host(range) && ob_range_has_mirror(thread, range))
            stream->last_delay = stream->last_work;
    }
}

void ob_delay_kernel_keep_order(const ob_thread *thread, const ob_stream *stream)
{
    if (ob_likely(stream->last_delay <= ob_max(stream->synced, stream->context->synced)))
        return;
    ob_ring_await_sending(thread->session, OB_MIRROR_PATIENCE);
    ob_model_of(thread)->mirrors->is_next_diff_in_turn = true;
}
