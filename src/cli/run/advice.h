/* What to change where a known pattern waits. advice.def has the patterns. */
#pragma once

#include "cli/run/places.h"

/* Null if there is none. */
const char *ob_advice_for(const ob_place *place);
