/* Which transport carries each scheme. */
#pragma once

#include "link/core/transport.h"

/* By `ob_address.scheme`; null for a number that names none. */
const ob_transport *ob_transport_for(unsigned scheme);

/* For after a listener's socket has been closed. */
void ob_transport_clean_up(const ob_address *address);
