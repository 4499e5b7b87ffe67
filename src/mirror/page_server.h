/* The device's side of paged ranges. */
#pragma once

#include "mirror/pages.h"
#include "mirror/replica.h"

/* Carries out a request that is no fetch. OB_INVALID: it is malformed. One for a range that has gone is ignored. */
ob_status ob_page_server_watch(ob_replica *replica, const ob_page_request *request);

typedef struct ob_page_sender {
    /* For OB_PAGES_FETCH_IDLE: whether the device can have begun no work since the request arrived. */
    bool (*is_still_idle)(void *context);
    /* For managed memory while it is idle: copies it to `buffer`. False has it read in place. */
    bool (*copy)(void *context, uintptr_t start, size_t size);
    void (*send)(void *context, const ob_page_reply *reply); /* the changed pages are in `buffer` */
    uint8_t *buffer;                                         /* for OB_FETCH_MAX_PAGES */
    void *context;
} ob_page_sender;

/* The same for a fetch, which may take long, and sends. */
ob_status ob_page_server_fetch(ob_replica *replica, const ob_page_request *request, const ob_page_sender *sender);
