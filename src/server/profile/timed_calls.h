/* The driver's functions that queue kernels, copies and memsets, wrapped so that events time them. */
#pragma once

/* Puts the wrappers in `ob_driver`, for good. */
void ob_timed_calls_install(void);
