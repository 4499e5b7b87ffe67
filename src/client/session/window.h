/* Keeps the addresses that the servers use clear of the program's own memory. Each session's window (protocol/window.h)
 * is reserved whole, unless `ulimit -v` would count that; then each piece is reserved as it comes into use. The caller
 * holds the lock, except where it says otherwise. */
#pragma once

#include "client/session/session.h"

/* Gives a window to a session that is about to open, as one of `count`. Needs no lock. */
ob_status ob_window_choose(ob_session *session, unsigned count, ob_error *error);

/* For the child of a fork that starts afresh, perhaps with other servers. */
void ob_window_release(ob_session *session);

/* With several servers, the session in whose window a handle or an address lies, or null. Needs no lock. */
static inline ob_session *ob_window_owner(uint64_t address)
{
    uint64_t number = (address - OB_FIRST_WINDOW) / OB_WINDOW_SIZE;
    return number < ob_session_count ? &ob_sessions[number] : NULL;
}

/* With several servers, the session whose driver hands out this address, or null. Call without the lock. */
ob_session *ob_window_holder(uint64_t address);

/* Whether an address is one that a server's driver hands out, and not the program's own. */
bool ob_window_is_servers(uint64_t address);

/* Makes sure that the program has nothing at these addresses of the server's, now or later. Says so if it has. */
bool ob_window_claim(ob_session *session, uint64_t address, size_t size);

/* Gives back the memory at claimed addresses, and keeps them reserved. */
void ob_window_clear(uint64_t address, size_t size);

/* Zeroed pages in a window, below its worker zone. */
bool ob_window_map(uint64_t address, size_t size);
void ob_window_unmap(uint64_t address, size_t size);

/* Returns `result`, of a call that makes the driver reserve addresses, after naming a small window as a likely cause.
 */
CUresult ob_window_explain(const ob_session *session, CUresult result);
