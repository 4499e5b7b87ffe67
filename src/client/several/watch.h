/* Hearing that a stream has got to some point, without holding up that stream or the program. */
#pragma once

#include "client/several/order.h"

/* `outcome` is success, or why the point will never be reached. Runs on the watcher's thread, and must not block. */
typedef void ob_watch_handler(void *data, ob_session *session, CUresult outcome);

/* As cuEventQuery, but it neither counts as a call nor takes a failure that the program should hear. */
CUresult ob_watch_peek(CUevent event);

/* Calls `handler` once `queue` has done all that it holds now. After a failure it has been called already. */
CUresult ob_watch(ob_queue queue, ob_watch_handler *handler, void *data);
