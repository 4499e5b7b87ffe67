/* A launch's configuration, as it crosses the wire. */
#pragma once

#include "generated/calls.h"

/* Copies `config`, leaving out the bytes of each attribute that mean nothing, so that equal ones compare equal. */
CUresult ob_launch_read_config(const CUlaunchConfig *config, ob_launch_shape *shape,
                               CUlaunchAttribute attributes[OB_MAX_LAUNCH_ATTRIBUTES]);
