/* Mappings that leave Linux no large gap, so that the driver gets the one that is opened next. */
#pragma once

#include <stddef.h>

/* Fills every gap of at least that size. Smaller ones stay, for the other threads. */
void ob_stoppers_add(size_t least);
void ob_stoppers_remove(void);
