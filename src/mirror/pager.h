/* The host's side of paged ranges. The host has only the pages that the program has lately touched, and both parties
 * compare only those. A touch of another page sleeps until the device has sent it. docs/internals/host-memory.md tells
 * more. Any thread may make any call. */
#pragma once

#include "mirror/pages.h"
#include "mirror/replica.h"

typedef struct ob_pager ob_pager;

/* Each gets the replica's context. */
typedef struct ob_pager_hooks {
    ob_status (*send)(void *context, const ob_page_request *requests, size_t count);
    bool (*is_idle)(void *context); /* the device is known to have no work, and its changes have arrived. No waiting */
    bool (*has_ended)(void *context); /* no page will arrive again */
    void (*note_wait)(void *context, int64_t nanoseconds, bool was_round_trip);
} ob_pager_hooks;

/* Starts a thread, and lasts as long as the process. Null if this kernel cannot page. */
ob_pager *ob_pager_create(ob_replica *replica, const ob_pager_hooks *hooks, int64_t round_trip);

/* Without the right to handle the kernel's own faults, a system call on an absent page fails unless it is held. */
bool ob_pager_holds_system_calls(const ob_pager *pager);

/* Pages a range of the replica's that is private and anonymous. If the kernel refuses, all of it stays resident. */
ob_status ob_pager_adopt(ob_pager *pager, uint32_t id);

/* In place of `ob_replica_remove`. The pages that are absent read as zeros afterwards. */
void ob_pager_remove(ob_pager *pager, uint32_t id);

/* Evicts the pages whose time is up. Call before each `ob_replica_publish`, which sends their last changes. */
void ob_pager_evict(ob_pager *pager, ob_replica_urgency urgency);

/* Memory for changed pages that are on their way, from which `ob_pager_receive` can move them into place; or null. It
 * does not block. */
void *ob_pager_land(ob_pager *pager, size_t size);

/* `changed_pages` has `ob_page_reply_bytes`. OB_INVALID: it answers no request. */
ob_status ob_pager_receive(ob_pager *pager, const ob_page_reply *reply, const void *changed_pages);

/* Whether any of these addresses may be paged. Takes no lock. */
bool ob_pager_may_cover(const ob_pager *pager, uintptr_t start, size_t size);

/* The program is likely to read these addresses soon. */
void ob_pager_expect(ob_pager *pager, uintptr_t start, size_t size);

/* Waits until the pages at these addresses are resident, and keeps them so until the same are released. */
void ob_pager_hold(ob_pager *pager, uintptr_t start, size_t size);
void ob_pager_release(ob_pager *pager, uintptr_t start, size_t size);

/* The same for good: for those pages, or for the whole of each range that the addresses touch. */
void ob_pager_keep_pages(ob_pager *pager, uintptr_t start, size_t size);
void ob_pager_keep(ob_pager *pager, uintptr_t start, size_t size);

/* With OUTBOARD_TEST_HASTY_PAGING=1, all that can be paged is, and pages are evicted as soon as they can be. */
bool ob_pager_is_hasty(void);
