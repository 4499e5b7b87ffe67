/* What the client knows of arrays: enough to be sure of a copy. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

/* The bytes in one element; zero for a format of blocks or planes. */
CUresult ob_array_element_size(ob_thread *thread, CUarray handle, size_t *size);

/* The size of the array's elements if the driver is known to accept it as this end of a copy in `context`; else zero.
 */
size_t ob_array_accepts(const ob_box *box, const ob_box_end *end, const ob_context *context);
