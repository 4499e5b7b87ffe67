/* Moving graphs. The driver can describe a graph, so nothing of how one was made is kept. It cannot describe an
 * executable graph, so wrappers in `ob_driver` keep a plan of each. */
#pragma once

#include "server/handover/record.h"

void ob_graphs_start(void);

/* Does not call the driver. */
ob_status ob_graphs_check(ob_error *error);

/* While no command runs. */
ob_status ob_graphs_send(ob_error *error);

void ob_graphs_take_graph(ob_reader *record);
void ob_graphs_take_exec(ob_reader *record);
