/* Which devices a client sees. */
#pragma once

#include <stdbool.h>

/* Applies the client's CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER (null if unset) as if the machine had only the
 * devices that the server's own CUDA_VISIBLE_DEVICES shows. Call before cuInit; once it has succeeded, it does nothing.
 */
bool ob_visible_devices_narrow(const char *visible, const char *order);
