/* A gate holds a stream back while the worker queues a kernel and the events around it, so that an idle GPU finds the
 * three together, and does not count the time that the launch took to arrive. Any thread may call these. */
#pragma once

#include "protocol/cuda/types.h"

typedef struct ob_gate ob_gate;

bool ob_gates_start(void);

/* For the streams of the current context; null if there is no room. */
ob_gate *ob_gate_new(void);
void ob_gate_free(ob_gate *gate); /* once they have finished */

/* The stream waits here until the gate is opened. If the driver blocks meanwhile, that happens by itself. */
void ob_gate_close(ob_gate *gate, CUstream stream);
void ob_gate_open(ob_gate *gate);
