/* Keeps the addresses that the server uses clear of the program's own memory. The whole window is reserved, unless
 * `ulimit -v` would count that; then each piece is reserved as it comes into use. The caller holds the session's lock,
 * except where it says otherwise. */
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "protocol/window.h"

/* Both set the session's window. They come before there is a session, and so need no lock. */
ob_status ob_window_choose(ob_error *error);
bool ob_window_take(ob_window window);

/* Whether an address is one that a server's driver hands out, and not the program's own. */
bool ob_window_is_servers(uint64_t address);

/* Makes sure that the program has nothing at these addresses of the server's, now or later. Says so if it has. */
bool ob_window_claim(uint64_t address, size_t size);

/* Whether `address` is outside the window, and was claimed. Call without the lock. */
bool ob_window_has_claimed(uint64_t address);

/* Gives back the memory at claimed addresses, and keeps them reserved. */
void ob_window_clear(uint64_t address, size_t size);

/* Zeroed pages in the host zone. */
bool ob_window_map(uint64_t address, size_t size);
void ob_window_unmap(uint64_t address, size_t size);

/* Returns `result`, of a call that makes the driver reserve addresses, after naming a small window as a likely cause.
 */
CUresult ob_window_explain(CUresult result);
