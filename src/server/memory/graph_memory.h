/* Memory that a graph allocates. The driver denies knowing it until the graph has run, so the worker must know it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* False when out of memory. */
bool ob_graph_memory_note(uint64_t address, uint64_t size);

/* Whether these addresses are all the driver's, whatever it says of them. */
bool ob_graph_memory_covers(uint64_t address, uint64_t size);
