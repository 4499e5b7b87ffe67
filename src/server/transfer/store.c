/* The worker's end of protocol/store_side_channel.h. The slots are not pinned: the store fills them no faster than the
 * driver empties them as they are, and unpinning may wait for other streams. */
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "protocol/store_side_channel.h"
#include "server/core/call.h"
#include "server/core/driver.h"
#include "server/transfer/copy.h"

typedef struct transfer {
    int socket;
    uint8_t *slots;
    uint64_t total;
    const ob_device_run *run;
    size_t within; /* that run */
    bool to_device;
    CUstream stream;
} transfer;

/* A client can name no other kind of socket than a side channel. */
static int connect_to_store(const uint8_t *channel)
{
    ob_side_channel_name name;
    struct sockaddr_un address;
    memcpy(&name, channel, sizeof name);
    socklen_t size = ob_side_channel_address(&name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, size) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}

static CUresult enter(transfer *job, const uint8_t *token)
{
    uint64_t total;
    int file = -1;
    if (ob_fd_send(job->socket, token, sizeof(ob_side_channel_token), OB_NO_DEADLINE) != OB_OK ||
        ob_fd_poll(&(struct pollfd){job->socket, POLLIN, 0}, 1, OB_NO_DEADLINE) <= 0 ||
        !ob_fd_receive_note(job->socket, &total, sizeof total, &file) || file < 0)
        return CUDA_ERROR_NOT_PERMITTED;
    void *slots =
        mmap(NULL, ob_side_channel_file_size(job->total), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    close(file);
    if (slots == MAP_FAILED)
        return CUDA_ERROR_OUT_OF_MEMORY;
    job->slots = slots;
    return total == job->total ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult move_slot(transfer *job, uint8_t *slot, size_t size)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t done = 0, piece; result == CUDA_SUCCESS && done < size; done += piece, job->within += piece) {
        for (; job->within == job->run->size; job->within = 0)
            job->run++;
        piece = ob_min(size - done, job->run->size - job->within);
        CUdeviceptr address = job->run->address + job->within;
        result = job->to_device ? ob_driver.cuMemcpyHtoDAsync_v2(address, slot + done, piece, job->stream)
                                : ob_driver.cuMemcpyDtoHAsync_v2(slot + done, address, piece, job->stream);
    }
    CUresult waited = ob_driver.cuStreamSynchronize(job->stream);
    return result != CUDA_SUCCESS ? result : waited;
}

static CUresult move_all(transfer *job)
{
    /* First, since a pageable copy that has to wait for its stream may hold up other threads' calls. */
    CUresult result = ob_driver.cuStreamSynchronize(job->stream);
    uint8_t signal = 0;
    for (uint64_t index = 0, done = 0; result == CUDA_SUCCESS && done < job->total;
         index++, done += OB_SIDE_CHANNEL_SLOT_SIZE) {
        if ((job->to_device || index >= OB_SIDE_CHANNEL_SLOTS) &&
            ob_fd_receive(job->socket, &signal, 1, OB_NO_DEADLINE) != OB_OK)
            return CUDA_ERROR_NOT_PERMITTED;
        result = move_slot(job, job->slots + index % OB_SIDE_CHANNEL_SLOTS * OB_SIDE_CHANNEL_SLOT_SIZE,
                           ob_min(job->total - done, OB_SIDE_CHANNEL_SLOT_SIZE));
        if (result == CUDA_SUCCESS)
            ob_fd_send(job->socket, &signal, 1, 0);
    }
    /* Closing over the store's last signals could reset the socket before it has read ours. */
    uint8_t last[OB_SIDE_CHANNEL_SLOTS];
    size_t unread =
        ob_min(ob_align_up(job->total, OB_SIDE_CHANNEL_SLOT_SIZE) / OB_SIDE_CHANNEL_SLOT_SIZE, OB_SIDE_CHANNEL_SLOTS);
    if (result == CUDA_SUCCESS && !job->to_device && ob_fd_receive(job->socket, last, unread, OB_NO_DEADLINE) != OB_OK)
        return CUDA_ERROR_NOT_PERMITTED;
    return result;
}

static bool add_up(const ob_device_run *runs, size_t count, uint64_t *total)
{
    for (size_t i = 0; i < count; i++) {
        if (runs[i].size >= OB_WIRE_TOO_LARGE - *total || !ob_copy_may_touch(runs[i].address, runs[i].size))
            return false;
        *total += runs[i].size;
    }
    return true;
}

CUresult ob_serve_obStoreCopy(const void *channel, const uint64_t *runs, size_t count, int to_device, CUstream stream)
{
    transfer job = {.run = (const ob_device_run *)runs, .to_device = to_device != 0, .stream = stream};
    if (channel == NULL || (runs == NULL && count > 0) || !add_up(job.run, count / 2, &job.total))
        return CUDA_ERROR_INVALID_VALUE;
    if ((job.socket = connect_to_store(channel)) < 0)
        return CUDA_ERROR_NOT_FOUND;
    CUresult result =
        job.total > 0 ? enter(&job, (const uint8_t *)channel + sizeof(ob_side_channel_name)) : CUDA_SUCCESS;
    if (result == CUDA_SUCCESS && job.total > 0) {
        CUstreamCaptureMode mode = ob_driver_relax_mode();
        result = move_all(&job);
        ob_driver_restore_mode(mode);
    }
    if (job.slots != NULL)
        munmap(job.slots, ob_side_channel_file_size(job.total));
    close(job.socket);
    return result;
}
