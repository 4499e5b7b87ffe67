/* Host functions run on the client, while a stand-in here holds their stream. */
#pragma once

#include "generated/calls.h"
#include "link/link.h"

/* A CUhostFn that runs the client's host call whose id is its argument. */
void ob_host_call_stand_in(void *id);

/* Has the client run host call `id`, and waits. The call answers with `size` bytes, which go to `bytes`. */
void ob_host_call_run(uint64_t id, CUresult status, void *bytes, size_t size);

/* Reads the body of a HOST_DONE message, on the receiving thread. */
ob_status ob_host_call_receive(ob_link *link, uint32_t serial, size_t size);

/* Has the client run it, and wants no answer. */
void ob_host_call_announce(uint64_t id);
