/* The times of events that were recorded before a move. A driver cannot be given a time, so each is recorded anew, and
 * a wrapper in `ob_driver` corrects what is read of it until the program records it again. */
#pragma once

#include "server/handover/record.h"

void ob_events_forget_context(ob_handle context);

/* While no command runs. */
ob_status ob_events_send(ob_error *error);

void ob_events_take(ob_reader *record);
