/* Sending large pieces as parcels: by digest if the server has them, else compressed if that wins. See
 * docs/internals/cache.md. The calling thread only copies a piece. Helper threads hash and compress it, and one thread
 * sends the parcels, at the link's pace. */
#pragma once

#include "client/session/session.h"

typedef struct ob_parcel_plan {
    const uint8_t *bytes;
    size_t size;  /* at most OB_CONTENT_PIECE */
    size_t total; /* of all the pieces */
    bool cached;
    bool is_trial;     /* of the link's rate: it goes as it is */
    size_t timed;      /* bytes that must cross the link, to measure it */
    ob_thread *poster; /* of an upload: who hears if it is abandoned */
    ob_handle stream;  /* of a background upload, for whose bytes only that stream waits */
} ob_parcel_plan;

typedef struct ob_parcels ob_parcels;

/* Null when out of memory. */
ob_parcels *ob_parcels_create(ob_session *session);

/* Asks what the server holds, without waiting for the answer. Call once the driver has started: until then the child of
 * a fork may start afresh, which nothing here can. */
void ob_parcels_start(ob_parcels *all);

/* For a process that is exiting: lets the promised parcels reach the cache, for as long as they keep moving. */
void ob_parcels_finish(ob_parcels *all);

/* Any thread may ask these three. The rate is in bytes a second, and zero until it is known. */
bool ob_parcels_may_compress(const ob_parcels *all);
bool ob_parcels_pack_commands(ob_parcels *all); /* whether the link is slow enough that batches gain by it */
double ob_parcels_link_rate(ob_parcels *all);

/* The caller of these holds the client's lock. */

/* Waits, without the lock, for room for a parcel. False if the worker has stopped taking them: it may be stuck behind
 * work that waits for the program, which an asynchronous copy must then not hold up. */
bool ob_parcels_are_moving(ob_parcels *all, bool background);

/* Whether a piece of an upload of `total` bytes gains by being a parcel. If so, it must be sent as one. */
bool ob_parcel_plan_upload(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total, ob_parcel_plan *plan);
ob_parcel_plan ob_parcel_plan_image(ob_parcels *all, const uint8_t *bytes, size_t size, size_t total);

/* Call after posting the command that takes the parcel, and before any pause; this pauses. The bytes are free on
 * return. They count as the transfer's progress once the worker has taken them. */
CUresult ob_parcel_send(ob_parcels *all, const ob_parcel_plan *plan);

/* The serial that the next parcel gets. */
uint64_t ob_parcels_next_serial(const ob_parcels *all);

/* Whether the unsent parcels, of the `background` too or not, will have left within a moment. */
bool ob_parcels_leave_soon(ob_parcels *all, bool background);

/* Pauses until those that are not in the background will. That depends on the link alone, never on the driver. */
void ob_parcels_await_leaving(ob_parcels *all);

/* The program is about to be told that the thread's parcels from `first` on have arrived, so none may be abandoned. */
void ob_parcels_promise(ob_parcels *all, const ob_thread *poster, uint64_t first);

/* Gives up every upload's parcel that is neither sent nor promised, and tells its poster. Returns their size. */
uint64_t ob_parcels_abandon(ob_parcels *all);

/* Whether the worker has taken every parcel. */
bool ob_parcels_are_taken(ob_parcels *all);

/* Leaves in `keys`, which are as in OB_PARCEL_HOLDINGS, only those of pieces that this session has sent or named. It
 * must have a standby. */
void ob_parcels_keep_own(ob_parcels *all, ob_buffer *keys);

/* For a session that has just moved, with all of them taken: forgets the old server and its link. */
void ob_parcels_forget_server(ob_parcels *all);

ob_status ob_parcel_receive(ob_session *session, const ob_notice *notice);
