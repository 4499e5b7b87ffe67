/* The driver that this worker loaded. */
#pragma once

#include "base/error.h"
#include "generated/server_calls.h"

/* A function that the driver lacks returns CUDA_ERROR_NOT_SUPPORTED. */
typedef struct ob_driver_functions {
#define OB_DECLARE(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)
    OB_DRIVER_FUNCTIONS(OB_DECLARE)
#undef OB_DECLARE
} ob_driver_functions;

extern ob_driver_functions ob_driver;

/* Fails, with the cure, for a CUDA version that cannot be served. The message follows words that name the server. */
ob_status ob_driver_check_version(int version, ob_error *error);

ob_status ob_driver_load(const char *path, ob_error *error);

/* Writes what stands for the device in CUDA_VISIBLE_DEVICES: OB_GPU_NAME_SIZE bytes. */
bool ob_device_name(int device, char *name);

/* Frees this thread from the ban on allocation during a capture, for work of our own that the program did not ask for.
 * Returns the mode to hand to `ob_driver_restore_mode`. */
CUstreamCaptureMode ob_driver_relax_mode(void);
void ob_driver_restore_mode(CUstreamCaptureMode mode);
