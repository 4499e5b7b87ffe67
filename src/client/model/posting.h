/* What lets a call that makes or destroys a handle be posted. The caller holds the client's lock. */
#pragma once

#include "client/model/context.h"

/* Picks the name of the handle that the command which is posted next will make. */
CUresult ob_name_next(ob_thread *thread, ob_handle *name);

/* Whether a call that frees something of `context` may be posted. The driver may first wait for all the context's work,
 * so that work must neither wait for the program nor be able to show it anything. */
bool ob_may_destroy_ahead(ob_thread *thread, const ob_context *context);

/* For a handle that the program made by itself in the current context, unlike an array's level or a library's module.
 */
ob_how ob_how_to_destroy(ob_thread *thread, int kind, const void *handle);
