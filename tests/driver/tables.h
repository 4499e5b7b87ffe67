/* What generate.py derives from NVIDIA's headers. */
#pragma once

#include "driver.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* the table lists those too */

typedef struct td_error {
    CUresult code;
    const char *name, *text;
} td_error;

typedef struct td_entry_point {
    const char *name;
    int version;
    bool per_thread;
    void *address; /* null if the test driver lacks it */
} td_entry_point;

/* Each ends with a null name. Entry points are sorted by version. */
extern const td_error td_errors[];
extern const td_entry_point td_entry_points[];
