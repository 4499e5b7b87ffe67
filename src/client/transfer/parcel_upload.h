/* Uploads that gain by the content cache or by compression. The caller holds the client's lock. */
#pragma once

#include "client/model/stream.h"

/* A smaller upload is never looked at. */
enum { OB_PARCEL_MIN_UPLOAD = 256 << 10 };

/* Posts pieces as parcels for as long as that gains, and says in `*done` how far it got: the rest is the caller's.
 * Those bytes are free on return. The last piece of a pinned upload has a ticket. */
CUresult ob_parcel_upload(ob_thread *thread, ob_stream *stream, uint64_t to, const uint8_t *bytes, size_t size,
                          bool is_pinned, size_t *done);
