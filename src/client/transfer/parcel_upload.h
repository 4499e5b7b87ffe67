/* Uploads that gain by the content cache, by compression, or by letting other streams' work pass. The caller holds the
 * client's lock. */
#pragma once

#include "client/model/stream.h"

/* A smaller upload is looked at only if it can go in the background. */
enum { OB_PARCEL_MIN_UPLOAD = 256 << 10 };

/* Whether the bytes of a posted upload should follow its commands at leisure, while only its stream waits for them. */
bool ob_parcel_upload_suits_background(const ob_thread *thread, const ob_stream *stream, bool is_pinned);

typedef struct ob_parcel_upload {
    ob_stream *stream;
    uint64_t to;
    const uint8_t *bytes;
    size_t size;
    bool is_pinned, is_background;
} ob_parcel_upload;

/* Posts the piece that starts at `done` as a parcel, if that gains, and sets `*size` to its size. Those bytes are free
 * on return. Else `*size` is zero, and `*is_stalled` says whether a later piece may fare better. The last piece of a
 * pinned upload has a ticket. */
CUresult ob_parcel_upload_next(ob_thread *thread, const ob_parcel_upload *upload, size_t done, size_t *size,
                               bool *is_stalled);
