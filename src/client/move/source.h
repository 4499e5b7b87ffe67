/* Talking to the worker that a session is leaving. One thread gives it orders; the thread that reads takes its
 * notices. */
#pragma once

#include <sys/queue.h>

#include "client/move/destination.h"

typedef struct ob_source {
    ob_session *session;
    pthread_mutex_t lock;
    ob_doorbell heard;
    _Atomic uint64_t attempt; /* notices of an earlier one are dropped */
    STAILQ_HEAD(, ob_relayed_record) records;
    _Atomic unsigned record_count;

    _Atomic uint32_t answer; /* an ob_move_notice, or zero; it is written last */
    uint64_t detail;
    char reason[OB_MOVE_MAX_REASON];
} ob_source;

void ob_source_init(ob_source *from, ob_session *session);

/* For any OB_NOTICE_MOVE but OB_MOVE_WANTED. */
ob_status ob_source_receive(ob_source *from, const ob_notice *notice);

/* Gives an order and waits for its answer, whose detail is then in `from`. Records are passed on meanwhile, and after
 * an order that sends any, this waits until `to` has them all. OB_AGAIN: the worker is busy. */
ob_status ob_source_ask(ob_source *from, ob_move_message what, ob_move_order order, ob_destination *to,
                        ob_error *error);

/* Ends the attempt with OB_MOVE_START_OVER, OB_MOVE_STAY or OB_MOVE_LEAVE. */
void ob_source_conclude(ob_source *from, ob_move_message what, const char *text);
