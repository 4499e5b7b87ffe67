/* The client's side of headroom (protocol/cuda/headroom.h). An allocation that fits in it is posted. One that does not
 * waits, and asks for more, in proportion to what the program has allocated of late. The caller holds the client's
 * lock. */
#pragma once

#include "base/clock.h"
#include "client/model/context.h"

/* Memory is held ahead for this long after the last allocation that could have used it. */
#define OB_AHEAD_LIFE (2 * OB_SECOND)

/* Takes `size` out of the device's headroom, if it is there. The caller then posts the command that draws it. */
bool ob_headroom_take(CUdevice device, size_t size);

/* What a waited allocation should ask for. */
uint64_t ob_headroom_wish(CUdevice device);

/* Such an allocation, of `size`, has succeeded. */
void ob_headroom_note_grant(ob_thread *thread, CUdevice device, size_t size, ob_headroom_grant grant);

/* Of another allocation that waited. */
void ob_headroom_note_allowance(ob_thread *thread, CUdevice device, uint64_t allowance);

/* Has a thread give back the session's headroom and spares in good time. False if there can be no such thread. */
bool ob_headroom_keep_watch(const ob_thread *thread);

/* Whether `size` is little beside what the device has free. Nobody then misses it while its free is on the way. */
bool ob_headroom_is_little(CUdevice device, size_t size);

/* Gives back all that this call's session has. True if any has gone back since the thread last asked. */
bool ob_headroom_give_back(ob_thread *thread);

/* Runs without the lock. */
ob_status ob_headroom_receive_recall(ob_session *session, const ob_notice *notice);
