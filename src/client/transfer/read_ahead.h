/* Lets reads in a row share a round trip, by fetching what is likely to be read next along with one that has to wait.
 * docs/internals/transfers.md gives the rules. The caller holds the client's lock, and nothing here pauses. */
#pragma once

#include "client/memory/place.h"

/* Call for each download, before it is queued. True if its bytes were here, and are now in place. */
bool ob_read_ahead_serve(ob_thread *thread, ob_stream *stream, const ob_place *to, const ob_place *from, size_t size,
                         bool blocking);
