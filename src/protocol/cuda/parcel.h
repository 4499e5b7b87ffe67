/* Parcels: pieces of uploads and of module images that travel beside the commands, so that helper threads can replace
 * them with their digests or compress them. Each command here takes the next parcel; they are numbered from zero. */
#pragma once

#include "content/digest.h"
#include "content/link_meter.h"
#include "protocol/cuda/types.h"

enum {
    OB_PARCEL_WINDOW = 192, /* parcels not yet taken. The client keeps their bytes, in case the cache lets it down */
    OB_MAX_HOLDINGS = 1 << 18,
    OB_DOWNLOAD_PART = 256 << 10,
    OB_MAX_DOWNLOAD_PARTS = 32,
};

/* The `subject` of an OB_MESSAGE_PARCEL. */
typedef enum ob_parcel_message {
    OB_PARCEL_WISHES = 1, /* ob_parcel_wishes; once */
    OB_PARCEL_REFERENCE,  /* ob_parcel_label: the bytes are in the cache */
    OB_PARCEL_LABEL,      /* ob_parcel_label: the bytes are in the next BODY */
    OB_PARCEL_PROBE,      /* the next BODY is only to be timed */
    OB_PARCEL_BODY,
    OB_PARCEL_METER,     /* ob_link_meter, of downloads */
    OB_PARCEL_SLICE,     /* the next bytes of a BODY, which then has only the last */
    OB_PARCEL_ABANDONED, /* ob_parcel_label: the bytes of an upload will never come */
} ob_parcel_message;

typedef struct ob_parcel_wishes {
    uint32_t cache, compression;
    uint64_t helpers;
} ob_parcel_wishes;

typedef struct ob_parcel_label {
    uint64_t serial;
    uint32_t size;
    uint16_t packing;
    uint16_t keep; /* it is for the cache, which checks `digest` first */
    ob_digest digest;
} ob_parcel_label;

/* The `code` of an OB_NOTICE_PARCEL. */
typedef enum ob_parcel_notice {
    OB_PARCEL_HOLDINGS = 1, /* subject: whether there is a cache; detail: helpers; body: 64 bits of each entry's name */
    OB_PARCEL_MISSING,      /* subject: the serial of a reference, whose bytes must follow */
    OB_PARCEL_TAKEN,        /* subject: serial; detail: whether the cache takes more; body: ob_link_meter */
    OB_PARCEL_CLOCK_START,
    OB_PARCEL_CLOCK_STOP, /* detail: bytes of download since the start */
    OB_PARCEL_TIMED,      /* body: ob_link_meter, as soon as a BODY has added to it. May be left out */
} ob_parcel_notice;

/* The body of an OB_NOTICE_DONE whose `detail` is not zero: one of these for each part of the download, and then the
 * parts. Each is packed by itself, so that both ends can share them out. */
typedef struct ob_packed_part {
    uint32_t packing, size;
} ob_packed_part;

static inline size_t ob_download_part_count(size_t size)
{
    return size / OB_DOWNLOAD_PART + (size % OB_DOWNLOAD_PART != 0);
}

/* As obUpload. The stream is not translated on the way in, since the parcel must be taken even if it is stale.
 * In the `background`, later commands do not wait for the parcel: the stream does. */
CUresult obUploadParcel(CUdeviceptr to, size_t size, ob_handle stream, ob_ticket ticket, int background);

/* Adds `size` bytes to an image that a later load names as `image`. */
CUresult obImageParcel(ob_handle image, size_t image_size, size_t size);
