/* What the supervisor's children do once they have been executed. */
#pragma once

#include "link/link.h"

/* Makes the link to the client, or exits. From then on the process ends soon after the link is lost, whatever its
 * other threads are stuck in. */
ob_link *ob_child_open_link(void);

/* Runs one nvidia-smi query for the client. */
_Noreturn void ob_child_serve_smi(ob_link *link);

/* Loads the driver, counts its GPUs and tells the supervisor. */
_Noreturn void ob_child_probe(const char *driver_path);
