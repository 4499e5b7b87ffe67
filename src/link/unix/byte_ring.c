#include "link/unix/byte_ring.h"

#include <string.h>

/* A long write is shown in steps, so that a reader copies its start while we copy the rest. */
enum { STEP = 32 << 10 };

ob_byte_ring_end ob_byte_ring_writer(ob_byte_ring *ring)
{
    return (ob_byte_ring_end){
        .bytes = ring->bytes, .own = &ring->writer, .peer = &ring->reader, .lead = OB_BYTE_RING_SIZE};
}

ob_byte_ring_end ob_byte_ring_reader(ob_byte_ring *ring)
{
    return (ob_byte_ring_end){.bytes = ring->bytes, .own = &ring->reader, .peer = &ring->writer};
}

static uint64_t claimed_usable(const ob_byte_ring_end *end)
{
    return atomic_load(&end->peer->count) + end->lead - end->count;
}

/* Leaves the peer's cache line alone while the last look suffices. False if the peer's count is impossible. */
static bool look(ob_byte_ring_end *end, size_t wanted)
{
    if (end->usable >= wanted)
        return true;
    uint64_t usable = claimed_usable(end);
    if (ob_unlikely(usable > OB_BYTE_RING_SIZE || usable < end->usable))
        return false;
    end->usable = usable;
    return true;
}

/* Moves on by up to `most` bytes that lie together, and returns them. */
static struct iovec next_run(ob_byte_ring_end *end, size_t most)
{
    size_t offset = end->count % OB_BYTE_RING_SIZE;
    size_t size = ob_min(ob_min(most, end->usable), OB_BYTE_RING_SIZE - offset);
    end->count += size;
    end->usable -= size;
    return (struct iovec){end->bytes + offset, size};
}

static ptrdiff_t publish(ob_byte_ring_end *end, uint64_t start)
{
    if (end->count != start)
        atomic_store(&end->own->count, end->count);
    return (ptrdiff_t)(end->count - start);
}

ptrdiff_t ob_byte_ring_write(ob_byte_ring_end *writer, const struct iovec *parts, size_t count)
{
    uint64_t start = writer->count;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        for (size_t done = 0; done < part->iov_len;) {
            size_t wanted = ob_min(part->iov_len - done, STEP);
            if (!look(writer, wanted))
                return OB_BYTE_RING_BROKEN;
            struct iovec run = next_run(writer, wanted);
            if (run.iov_len == 0)
                return publish(writer, start);
            memcpy(run.iov_base, (const uint8_t *)part->iov_base + done, run.iov_len);
            done += run.iov_len;
            if (run.iov_len == STEP)
                atomic_store_explicit(&writer->own->count, writer->count, memory_order_release);
        }
    }
    return publish(writer, start);
}

ptrdiff_t ob_byte_ring_read(ob_byte_ring_end *reader, void *to, size_t capacity)
{
    if (!look(reader, capacity))
        return OB_BYTE_RING_BROKEN;
    uint64_t start = reader->count;
    for (size_t done = 0; done < capacity && reader->usable > 0;) {
        struct iovec run = next_run(reader, capacity - done);
        memcpy((uint8_t *)to + done, run.iov_base, run.iov_len);
        done += run.iov_len;
    }
    return publish(reader, start);
}

static bool is_blocked(const ob_byte_ring_end *end)
{
    return end->usable == 0 && claimed_usable(end) == 0;
}

bool ob_byte_ring_arm(ob_byte_ring_end *end)
{
    atomic_store(&end->own->sleeps, 1);
    return is_blocked(end);
}

bool ob_byte_ring_hush(ob_byte_ring_end *end, bool is_hushed)
{
    atomic_store(&end->own->is_hushed, is_hushed);
    return is_blocked(end);
}

bool ob_byte_ring_must_wake_peer(ob_byte_ring_end *end)
{
    return atomic_load(&end->peer->sleeps) != 0 && atomic_load(&end->peer->is_hushed) == 0 &&
           atomic_exchange(&end->peer->sleeps, 0) != 0;
}
