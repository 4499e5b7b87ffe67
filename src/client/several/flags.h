/* Words of mirrored host memory, at which a stream waits for another server. A change to such memory passes the
 * commands that the wait is holding up, and the wait occupies no thread of the driver's, so waits cannot block each
 * other. */
#pragma once

#include "client/several/route.h"

typedef struct ob_flag ob_flag;

/* A flag only counts up, so it can be used again before the stream has seen it raised. */
typedef struct ob_flag_terms {
    CUdeviceptr address;
    uint32_t value; /* at least this, once it is raised */
} ob_flag_terms;

/* For streams of the current context. Blocks while all its flags are taken. */
CUresult ob_flag_take(ob_flag **flag);

ob_flag_terms ob_flag_terms_of(const ob_flag *flag);

/* An ob_watch_handler. After a failure the stream goes on too, and the next wait on its server reports it. */
void ob_flag_raise(void *flag, ob_session *session, CUresult outcome);
