/* The side channel: how the tensor store and a CUDA worker on one machine move bytes, with none on any link.
 *
 *     worker                               store
 *     connects, token                  ->
 *                                      <-  the number of bytes, and a memory file of slots
 *     then the giver fills each slot in turn and sends a byte, and the taker empties it and sends one back */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/compiler.h"

enum { OB_SIDE_CHANNEL_SLOTS = 4, OB_SIDE_CHANNEL_SLOT_SIZE = 8 << 20 };

/* Random, but no secret: it names an abstract socket. */
typedef struct ob_side_channel_name {
    uint64_t words[2];
} ob_side_channel_name;

/* Random, and good for one transfer. */
typedef struct ob_side_channel_token {
    uint8_t bytes[32];
} ob_side_channel_token;

typedef struct ob_device_run {
    uint64_t address, size;
} ob_device_run;

/* Our libcuda.so.1 exports it. Returns a CUresult: CUDA_ERROR_NOT_FOUND if the store is on another machine, and
 * CUDA_ERROR_NOT_PERMITTED if the store turned the transfer down or gave it up. With no runs it only connects. */
#define OB_STORE_COPY_SYMBOL "outboard_store_copy"
typedef int ob_store_copy_function(const ob_side_channel_name *channel, const ob_side_channel_token *token,
                                   const ob_device_run *runs, size_t count, int to_device, void *stream);
OB_EXPORT ob_store_copy_function outboard_store_copy;

static inline socklen_t ob_side_channel_address(const ob_side_channel_name *channel, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "outboard-store-%016llx%016llx",
                          (unsigned long long)channel->words[0], (unsigned long long)channel->words[1]);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static inline size_t ob_side_channel_file_size(uint64_t total)
{
    return ob_align_up(ob_min(total, (size_t)OB_SIDE_CHANNEL_SLOTS * OB_SIDE_CHANNEL_SLOT_SIZE), 64 << 10);
}
