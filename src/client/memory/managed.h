/* Managed memory. It has a mirror from the start; the caller holds the client's lock. */
#pragma once

#include "client/model/ranges.h"

/* Records a module's variable, which dies with `owner`. If it is __managed__, the program can then use it in place. */
CUresult ob_variable_record(ob_thread *thread, ob_node *owner, uint64_t address, size_t size, bool is_managed);
