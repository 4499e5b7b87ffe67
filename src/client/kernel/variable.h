/* Finding the variables of modules and libraries. The caller holds the client's lock.
 *
 * Only the driver knows a variable's address. XLA loads one small module again for each kernel that it tunes, and finds
 * a variable in it, so such a module is loaded several times at once, and the *copies* serve the next loads. */
#pragma once

#include "client/kernel/images.h"

/* Gives a recorded copy, if the module with this `identity` has been loaded and searched before. May pause. */
bool ob_module_take_copy(ob_thread *thread, const ob_images *images, uint64_t identity, ob_handle *module);
