/* Moving user objects. The driver does not say who holds references to one, so wrappers in `ob_driver` count them. A
 * holder is a graph or an executable graph, by the driver's handle. */
#pragma once

#include "server/handover/record.h"

void ob_user_objects_start(void);

/* For the wrappers of graphs.c. The last two give up on the objects whose references no document accounts for. */
void ob_user_objects_note_copy(const void *copy, CUgraph original);
void ob_user_objects_note_end(const void *holder);
void ob_user_objects_note_update(CUgraphExec updated, CUgraph graph);
void ob_user_objects_note_embedded(CUgraph child);

/* OB_AGAIN while a destructor is due or running. Does not call the driver. */
ob_status ob_user_objects_check(ob_error *error);

/* While no command runs, and before the graphs. */
ob_status ob_user_objects_send(ob_error *error);

void ob_user_objects_take(ob_reader *record);

/* Gives `graph` the references of the executable graph of that name, so that it can pass them on, or takes them back.
 */
void ob_user_objects_lend(ob_handle exec, CUgraph graph, bool is_lent);

/* After the graphs. */
void ob_user_objects_end_arrival(void);
