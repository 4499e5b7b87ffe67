/* Descriptions of kernels, as the server gives them. The caller holds the client's lock. */
#pragma once

#include "client/model/function.h"

/* Loading this many kernels that may never be used costs less than one round trip. */
enum { OB_FEW_KERNELS = 8 };

/* Room for the kernels that come with a load or a look-up, if there are at most `most`. */
typedef struct ob_foresight {
    unsigned most;
    size_t size;
    uint8_t *list;
} ob_foresight;

ob_foresight ob_foresight_begin(const ob_thread *thread, unsigned most);

/* Lets their look-ups be posted, unless `code` is null. They were described in `context`, as it is now. */
void ob_foresight_end(ob_thread *thread, ob_foresight *foresight, ob_code *code, const ob_context *context);
