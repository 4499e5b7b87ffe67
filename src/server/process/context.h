/* The life of a context, for every kind of context. */
#pragma once

#include "generated/calls.h"

/* Enters a new context under the client's name for it, and describes it. */
CUresult ob_context_adopt(ob_handle handle, CUcontext context, ob_context_facts *facts);

/* Call before the driver destroys a context: waits for its work, and lets go of all that will be freed with it. The
 * handle itself stays. */
void ob_context_wind_up(ob_handle handle, CUcontext context);
