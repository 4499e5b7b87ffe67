/* Device memory that the worker has allocated ahead: more blocks of the sizes that a program repeats, and an assortment
 * if it mixes them. Each spare is a whole cuMemAlloc of its own, so handing it out takes no message. It may be a little
 * larger than the program asked, which only the client's record hides. Large blocks of any size are posted instead, on
 * a runway (protocol/cuda/runway.h). The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

/* As cuMemAlloc, in the current context. */
CUresult ob_spares_allocate(ob_thread *thread, CUdeviceptr *address, size_t size);

/* What is held on a device, which the program is to see as free. */
size_t ob_spares_size(const ob_thread *thread, CUdevice device);

/* Gives back those that have not been wanted for a while, or sets `spares_are_due` if the device is busy. Returns
 * whether any are left. */
bool ob_spares_give_back_stale(ob_thread *thread);

/* Makes them all stale. */
void ob_spares_recall(const ob_thread *thread);

/* Gives them all back. False if that frees nothing. */
bool ob_spares_make_room(ob_thread *thread);

/* The same, if the thread's waited command ran out of memory and can be sent again. */
bool ob_spares_give_way(ob_thread *thread);

/* The session has another worker. */
void ob_spares_forget_runway(const ob_session *session);
