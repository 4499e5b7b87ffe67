/* Moving the worker's copy of the host memory that kernels can reach. The client's end stays as it is. */
#pragma once

#include "server/handover/record.h"

/* While no command runs, and after all changes have been exchanged. */
ob_status ob_mirrors_send(ob_error *error);

void ob_mirrors_take(ob_reader *record);
void ob_mirrors_take_bytes(ob_reader *record);
void ob_mirrors_take_exchange(ob_reader *record);
