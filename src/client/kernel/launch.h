/* A launch's configuration, as it crosses the wire. */
#pragma once

#include "client/model/function.h"
#include "generated/calls.h"

/* The bytes of its value that mean something. */
size_t ob_launch_attribute_size(CUlaunchAttributeID id);

/* Copies `config`, leaving out the bytes of each attribute that mean nothing, so that equal ones compare equal. */
CUresult ob_launch_read_config(const CUlaunchConfig *config, ob_launch_shape *shape,
                               CUlaunchAttribute attributes[OB_MAX_LAUNCH_ATTRIBUTES]);

/* Whether the function's description leaves the driver nothing to object to in a launch with no attributes and `size`
 * bytes of parameters. */
bool ob_launch_is_plain(const ob_launch_shape *shape, size_t size, const ob_function *function,
                        const ob_context *context);
