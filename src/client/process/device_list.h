/* Making the program's list of devices out of those that the servers offer. */
#pragma once

#include "client/model/model.h"

typedef struct ob_offered_devices {
    ob_session *session;
    int count;
    ob_device_facts facts[OB_MAX_DEVICES];
} ob_offered_devices;

/* Fills `ob_devices` from an offer for each session. A failure has been logged. The caller holds the lock. */
CUresult ob_device_list_make(const ob_offered_devices *offered);
