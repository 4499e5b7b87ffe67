/* Copies of one run of bytes from the worker to the host. The caller holds the client's lock. */
#pragma once

#include "client/memory/place.h"

/* Counts each piece in `pending` until it has landed. */
CUresult ob_download_queue(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from, size_t size,
                           _Atomic unsigned *pending);

/* Waits for the stream and for the `pending` pieces of a download that was queued with this `result`. */
CUresult ob_download_await(ob_thread *thread, ob_stream *stream, _Atomic unsigned *pending, CUresult result);

CUresult ob_download_and_wait(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from,
                              size_t size);
