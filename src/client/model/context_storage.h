/* Values that NVIDIA's libraries keep in a context, each under a key of its own: the three functions of an undocumented
 * table. A null context means the current one. They take the client's lock themselves where they need it. */
#pragma once

#include "client/model/context.h"

typedef void (*ob_storage_destructor)(CUcontext context, void *key, void *value);

CUresult ob_context_storage_put(CUcontext context, void *key, void *value, ob_storage_destructor destructor);
CUresult ob_context_storage_delete(CUcontext context, void *key);
CUresult ob_context_storage_get(void **value, CUcontext context, void *key);

/* Runs the destructors, and pauses while they run. */
void ob_context_storage_destroy(ob_context *context);
