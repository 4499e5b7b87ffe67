/* Holds downloads back until the link has room for them, so that the client can still abandon them. */
#pragma once

#include "link/link.h"
#include "protocol/messages.h"

/* For the thread that reads the link: the `size` bytes of an OB_MESSAGE_ABANDON. */
ob_status ob_download_flow_receive(ob_link *link, size_t size);

/* Call before queueing a ticket's notice, from one thread at a time. Waits for room. False if the download was
 * abandoned, in which case this has queued a notice that says so. */
bool ob_download_flow_admit(ob_notice done);
