/* Connecting to the servers, which some calls need before cuInit. */
#pragma once

#include "client/model/model.h"

/* Fixed once connected. */
typedef struct ob_driver_facts {
    int version; /* that of the oldest driver, and no newer than this build's headers */
    char oldest_server[sizeof ob_sessions->connection.server];
    char error_texts[OB_MAX_ERROR_TEXTS + 2]; /* as obHello gives them, with NULs for the newlines and one more */
} ob_driver_facts;

extern ob_driver_facts ob_driver;

/* Opens every session, if that is still to do. The caller does not hold the lock. */
CUresult ob_connect(ob_thread *thread);
