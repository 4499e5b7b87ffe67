/* An ordinary user's userfaultfd does not hold the kernel's own faults, so a system call on an absent page would fail
 * with EFAULT. These hooks on the C library hold such pages for the length of the call. */
#pragma once

#include "mirror/pager.h"

/* Hooks the libraries that are loaded, and later ones. False if it cannot, or if the program is in Go or has begun to
 * use io_uring or asynchronous I/O, whose buffers no hook sees: nothing more may be paged then. It waits for the
 * loader's lock. */
bool ob_system_calls_follow(ob_pager *pager);

/* Whether a library is loaded that may hand pinned memory to the kernel unseen. */
bool ob_system_calls_may_bypass(void);
