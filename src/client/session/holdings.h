/* What the server's cache is believed to hold. A wrong belief costs a resend. Any thread may call these. */
#pragma once

#include <pthread.h>

#include "base/buffer.h"
#include "base/table.h"
#include "content/digest.h"
#include "link/link.h"
#include "protocol/messages.h"

typedef struct ob_holdings {
    pthread_mutex_t lock;
    ob_table keys; /* a set: each value points at the table */
} ob_holdings;

/* Reads the body of an OB_PARCEL_HOLDINGS. */
ob_status ob_holdings_receive(ob_holdings *held, ob_link *link, const ob_notice *notice);

bool ob_holdings_include(ob_holdings *held, const ob_digest *digest);
void ob_holdings_add(ob_holdings *held, const ob_digest *digest);
void ob_holdings_remove(ob_holdings *held, const ob_digest *digest);

/* Drops from a list of keys, as in an OB_PARCEL_HOLDINGS, those that are not held. */
void ob_holdings_filter(ob_holdings *held, ob_buffer *keys);
