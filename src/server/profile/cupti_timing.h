/* Timing with the server's own copy of NVIDIA's CUPTI. */
#pragma once

#include "protocol/cuda/types.h"

/* A guess that loads nothing. */
bool ob_cupti_timing_seems_possible(void);

/* False if the server has none that works with its driver. The others need it to have been true. */
bool ob_cupti_timing_attach(void);

bool ob_cupti_timing_switch(bool is_on);

/* CUPTI's number for the stream, which need not be the driver's. */
bool ob_cupti_timing_stream_id(CUstream stream, uint32_t *id);

/* Adds the records that CUPTI will part with. Returns whether it holds more. */
bool ob_cupti_timing_collect(bool is_forced);
