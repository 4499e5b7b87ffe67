/* Descriptions of 3D copies, between the client's form and the driver's. */
#pragma once

#include "generated/calls.h"

/* Readies a client's description for the driver, in place: imports its arrays, and refuses it if an end could reach the
 * worker's own memory. Host ends must be mirrored. */
CUresult ob_pitched_copy_import(CUDA_MEMCPY3D *copy);

/* Gives the arrays in a description from the driver their client's names, in place. */
void ob_pitched_copy_export(CUDA_MEMCPY3D *copy);
