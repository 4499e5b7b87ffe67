/* Compressing downloads, when that wins on the link as the client has timed it. */
#pragma once

#include "protocol/cuda/parcel.h"
#include "protocol/messages.h"

void ob_packed_download_start(const ob_parcel_wishes *wishes);
void ob_packed_download_note_meter(const ob_link_meter *meter);

/* One thread at a time brackets each OB_NOTICE_DONE with these. If the first returns true it has put the notice in the
 * outbox, with its bytes unless they were abandoned; otherwise the caller does. It waits as download_flow.h says. */
bool ob_packed_download_begin(ob_notice done, const uint8_t *bytes);
void ob_packed_download_end(void);

/* The same pair for one other thread, and a notice that is no ticket's. `*timed` starts as zero. */
bool ob_packed_download_try(ob_notice notice, const uint8_t *bytes, size_t *timed);
void ob_packed_download_stop_clock(size_t timed);
