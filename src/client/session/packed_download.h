/* Downloads that come compressed, and timing the link for the worker, which decides. For the thread that reads. */
#pragma once

#include "client/session/tickets.h"

/* Null when out of memory. */
struct ob_downlink *ob_downlink_create(ob_session *session);

/* Reads the body of an OB_NOTICE_DONE whose `detail` is not zero, and puts the bytes where the terms say. */
ob_status ob_packed_download_receive(ob_session *session, const ob_notice *notice, const ob_ticket_terms *terms);

ob_status ob_packed_download_clock(ob_session *session, const ob_notice *notice);
