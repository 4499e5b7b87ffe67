/* A worker's side of sharing memory with other sessions. When it is short of some, it asks the supervisor, which
 * recalls their headroom (supervisor/shortage.c), and has those that are cut off park or ends them
 * (supervisor/disconnected.c). */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "server/core/accounting.h"

typedef enum ob_resource {
    OB_RESOURCE_GPU,        /* a device's memory */
    OB_RESOURCE_KEY_MEMORY, /* the key's limit on GPU memory */
    OB_RESOURCE_KEY_HOST,   /* the key's limit on host memory */
    OB_RESOURCES,
} ob_resource;

/* What a worker writes to its channel. The supervisor puts an ob_room_answer in its account. */
typedef struct ob_shortage {
    uint64_t bytes; /* that are lacking */
    uint32_t of;
    char gpu[OB_GPU_NAME_SIZE];
} ob_shortage;

typedef enum ob_room_answer {
    OB_ROOM_UNANSWERED,
    OB_ROOM_NONE,
    OB_ROOM_COMING,   /* from sessions that are cut off */
    OB_ROOM_RECALLED, /* from headroom, within moments */
    OB_ROOM_PERHAPS,  /* others have enough, and a free that one of them has posted may be on its way */
} ob_room_answer;

/* `locks` is a file that all of the server's workers have. */
void ob_room_join(int channel, int locks);

/* Whether room is being made. If so, try again soon, and ask again if that fails. `gpu` may be null. */
bool ob_room_ask(ob_resource of, const char *gpu, uint64_t bytes);

/* One call's wait for room. Starts as zeroes. */
typedef struct ob_room_wait {
    int64_t since;
    unsigned last_tries, quiet_tries;
    bool has_paused;
} ob_room_wait;

/* Asks, pauses, and says whether to try again. It tells the program's user why the call waits or fails. */
bool ob_room_await(ob_room_wait *wait, ob_resource of, const char *gpu, uint64_t bytes);

/* Adds to this worker's host memory, once there is room under the key's limit. False if there will be none. */
bool ob_room_take_host_memory(uint64_t bytes);

/* A restore that finds its memory taken cannot be tried again, so no worker allocates while one restores. */
void ob_room_begin_allocating(void);
void ob_room_end_allocating(void);
void ob_room_begin_restoring(void);
void ob_room_end_restoring(void);

/* Nor does any other thread, of any worker, between these two. */
void ob_room_begin_exchange(void);
void ob_room_end_exchange(void);

/* Prints a line on the program's stderr. */
void ob_room_tell_user(const char *format, ...) OB_PRINTF(1, 2);
