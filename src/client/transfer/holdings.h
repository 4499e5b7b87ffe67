/* What the server's cache is believed to hold. A wrong belief costs a resend. Any thread may call these. */
#pragma once

#include "content/digest.h"
#include "link/link.h"
#include "protocol/messages.h"

/* Reads the body of an OB_PARCEL_HOLDINGS. */
ob_status ob_holdings_receive(ob_link *link, const ob_notice *notice);

bool ob_holdings_include(const ob_digest *digest);
void ob_holdings_add(const ob_digest *digest);
void ob_holdings_remove(const ob_digest *digest);
