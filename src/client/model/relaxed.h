/* `outboard run --relaxed`: a synchronize that has nothing to do with the host's memory is *settled* on the worker,
 * which runs no later command until it is over, and returns here at once. docs/use/relaxed.md has the rules. The caller
 * holds the client's lock. */
#pragma once

#include "client/model/event.h"

extern bool ob_is_relaxed;

/* Call before there can be any work. The functions below are only for when `ob_is_relaxed`. */
void ob_relaxed_read_setting(void);

/* The stream's latest work is that of the calling thread's latest command. */
void ob_relaxed_note_work(ob_stream *stream);

/* Each stands in for the program's synchronize, and sets `*result`. False if the call must be made as usual. */
bool ob_relaxed_synchronize_stream(ob_thread *thread, ob_stream *stream, CUresult *result);
bool ob_relaxed_synchronize_context(ob_thread *thread, ob_context *context, CUresult *result);
bool ob_relaxed_synchronize_event(ob_thread *thread, const ob_event *event, CUresult *result);

/* For a query: whether a ticket is done, or must count as done because a synchronize has returned. Where that is in
 * doubt, they pause until the synchronize is really over. */
bool ob_relaxed_mark_is_done(ob_thread *thread, const ob_stream *stream);
bool ob_relaxed_event_is_done(ob_thread *thread, const ob_event *event);

/* A kernel may write any mirror, so a synchronize waits while there is one. But libraries keep a mapped word that they
 * seldom use, so such a word counts only once its address has gone to the device. The first function is for pinned
 * memory that got its mirror by being asked for its address; the second is for bytes on their way to device code. */
void ob_relaxed_note_mapped(const ob_thread *thread, uint64_t base, size_t size);
void ob_relaxed_scan(const ob_thread *thread, const void *bytes, size_t size);
