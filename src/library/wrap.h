/* An endpoint for a link that no hub has set up, as when `outboard serve` has admitted a client of its store. */
#pragma once

#include <outboard/link.h>

#include "link/link.h"

/* Takes over `link`, even on failure. Null without memory. It takes one `ob_endpoint_close`. */
ob_endpoint *ob_endpoint_wrap(ob_link *link);
