/* Green contexts. */
#pragma once

#include "generated/calls.h"

/* Destroys those of a context that is about to end, and lets go of what was kept for those destroyed earlier. */
void ob_green_wind_up(ob_handle primary);
