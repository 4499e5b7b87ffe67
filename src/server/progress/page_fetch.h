/* Sends the client the pages that its program has touched. It calls the driver only while the device is idle, because
 * work that waits for that program could block the call. */
#pragma once

#include "mirror/page_server.h"

/* These two are for the receiving thread. */
void ob_page_fetch_take(ob_replica *replica, const ob_page_request *request);
void ob_page_fetch_note_commands(void);

/* Whether every request has been answered. */
bool ob_page_fetch_is_idle(void);
