/* Shareable handles. The driver's descriptor stays in the worker; the program gets a socket that holds a token for it,
 * and may pass that on as it would the real one. The caller holds the client's lock. */
#pragma once

#include "client/session/thread.h"

/* Writes at `out` what the program is to get for a handle that the worker exported. */
CUresult ob_shareable_hand_out(ob_thread *thread, const ob_shareable *shareable, CUmemAllocationHandleType type,
                               void *out);

/* The reverse, for what the program passes to an import call. */
CUresult ob_shareable_take_in(const ob_thread *thread, void *os_handle, CUmemAllocationHandleType type,
                              ob_shareable *shareable);

/* Returns `result`, which is that of an import, after saying what may lie behind a refusal. */
CUresult ob_shareable_note_import(const ob_thread *thread, CUresult result);

/* Has the worker close each descriptor whose stand-in every process has closed. A thread does so within moments; call
 * this where the memory that it frees must count at once. */
void ob_shareable_sweep(ob_thread *thread);
