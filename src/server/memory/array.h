/* Arrays and mipmapped arrays inside the driver's structs. `handle` points at a handle of that `kind`. */
#pragma once

#include "generated/calls.h"

/* Makes it null if it was destroyed: textures and graph nodes go on naming such arrays. */
void ob_array_forget_if_dead(ob_handle_kind kind, void *handle);

/* Does that, and gives it the client's name. */
void ob_array_export(ob_handle_kind kind, void *handle);

/* Imports it if `type` says that it is an array of either kind. */
CUresult ob_array_import(CUresourcetype type, void *handle);
