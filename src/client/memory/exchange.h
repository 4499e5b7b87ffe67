/* Keeps a session's mirrors alike: sends what the program changes, and stores what its kernels do. */
#pragma once

#include "client/model/ranges.h"
#include "mirror/pager.h"

typedef struct ob_mirrors {
    ob_session *session;
    ob_replica *replica;
    _Atomic(ob_pager *) pager;     /* null until a range is paged: see paging.h */
    bool may_page;                 /* until that has failed */
    _Atomic bool has_unpaged;      /* a range may be waiting to be paged */
    _Atomic size_t compared_bytes; /* of the ranges over a page long that are not paged */
    _Atomic size_t wide_count;     /* of those that could hold an address: cuBLAS has one that cannot */
    _Atomic uint32_t last_id;
    _Atomic(ob_context *) last_context; /* of a mirror */

    _Atomic int64_t last_sending, last_change;
    int64_t idle_since;  /* the polling thread's: a sending after which no work was left */
    ob_doorbell stirred; /* rung when `last_sending` changes */

    _Atomic bool is_next_diff_in_turn; /* see kernel/delay_kernel.h */

    /* One thread at a time receives. */
    ob_buffer arriving;
    ob_page_reply reply; /* whose pages are yet to come */

    /* For ranges whose addresses turn up in mirrored memory. */
    ob_buffer escaped; /* their starts */
    pthread_mutex_t escaped_lock;
    _Atomic bool has_escaped;
    _Atomic uint64_t openings; /* each makes a publish that was kept back try again */
    _Atomic bool is_opened, may_await_downloads;
    CUresult opening_result;
} ob_mirrors;

/* Makes the session's, unless it has one. The caller holds the client's lock. */
CUresult ob_exchange_start(ob_session *session);

/* The rest need no lock. */

/* As ob_replica_add takes them, and as obMirrorOpen does. */
unsigned ob_exchange_traits(const ob_range *range);
unsigned ob_exchange_flags(const ob_range *range);

/* What a mirror covers: the whole pages of memory that is ours and could be paged. */
size_t ob_exchange_size(const ob_range *range);

/* Records that the range has this mirror, or no longer has one. */
void ob_exchange_attach(ob_session *session, ob_range *range, uint32_t id, ob_context *context);
uint32_t ob_exchange_detach(ob_session *session, ob_range *range);

/* Sends what the program has changed. Called before each run of commands, and after each host function. */
void ob_exchange_publish(ob_session *session, bool is_before_commands);

/* Gives a mirror to each range that these bytes point into. For the thread that runs host functions. */
void ob_exchange_scan_upload(ob_session *session, const void *bytes, size_t size);

void *ob_exchange_place_pages(ob_session *session, size_t size);
ob_status ob_exchange_receive(ob_session *session, const ob_notice *notice);

/* Whether the session's device is known to have no work. It takes the client's lock only if that is free. */
bool ob_exchange_is_idle(ob_session *session);
