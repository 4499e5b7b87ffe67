/* Streams of our own, which do on one server what the program queued in a stream of another. */
#pragma once

#include "client/several/order.h"

/* On `server`, in the context of the memory at `address` if it has one. It may hold earlier work, but only what `main`
 * already waits for. So the caller must make `main` wait for all that it adds. */
CUresult ob_side_stream_take(ob_queue main, ob_session *session, CUdeviceptr address, ob_queue *side);

void ob_side_stream_return(ob_queue main, ob_queue side);
