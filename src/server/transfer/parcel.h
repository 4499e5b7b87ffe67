/* Receiving parcels. Helper threads unpack them, or find them in the cache, ahead of the commands that take them. */
#pragma once

#include "link/link.h"
#include "server/transfer/copy.h"

/* For the thread that reads the link: the `size` bytes of an OB_MESSAGE_PARCEL. */
ob_status ob_parcel_receive(ob_link *link, uint32_t subject, size_t size);

/* For the dispatcher: waits for the next parcel, whose `size` bytes last until `ob_parcel_finish`. */
const uint8_t *ob_parcel_take(size_t size);
void ob_parcel_finish(void);

/* As obUploadParcel, to wherever `move` copies. */
CUresult ob_parcel_upload(ob_mover move, const void *to, size_t size, ob_handle stream, ob_ticket ticket,
                          bool background);

/* For a session that moves, while no parcel is on its way. */
uint64_t ob_parcel_taken_count(void);
void ob_parcel_go_on_from(uint64_t count);
