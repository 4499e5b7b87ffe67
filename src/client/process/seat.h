/* With several servers, the router (src/router) loads one copy of this library for each, and gives it a seat. */
#pragma once

#include "protocol/cuda/types.h"
#include "protocol/store_door.h"

/* What the router needs of a copy beyond the driver's functions. */
typedef struct ob_seat {
    /* Makes copies treat these addresses as pinned memory from now on. */
    CUresult (*pin)(uint64_t address, size_t size);
    /* False if a copy of these bytes is known to run past their allocation. */
    bool (*may_copy)(uint64_t address, size_t size);
    /* As cuEventQuery, but it neither counts as a call nor takes a failure that the program should hear. */
    CUresult (*peek)(CUevent event);
    /* Sends what has changed in mirrored memory now, past any commands that are held up. */
    void (*publish)(void);
    /* Makes the next call that waits for work return `failure`. */
    void (*fail)(CUresult failure);
    /* Whether the driver placed memory at this address, outside the window, in a gap that opened in its worker. */
    bool (*has_claimed)(uint64_t address);
    ob_store_copy_function *store_copy;
} ob_seat;

/* Call first. Null if the window with the server's number is not free. The router selects among the devices itself. */
const ob_seat *outboard_take_seat(size_t server);

extern bool ob_seat_is_taken;
