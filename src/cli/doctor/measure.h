/* Uses a server's first GPU through the client library, as a program would, and times that. */
#pragma once

#include "job/key.h"
#include "link/core/address.h"

typedef struct ob_measures {
    int cuda_version, gpu_count;
    char gpu_name[128];
    size_t free_memory, total_memory;
    double round_trip;       /* seconds to read four bytes; the median */
    double upload, download; /* bytes a second */
    char failure[200];       /* empty if all went well */
} ob_measures;

ob_measures ob_measure(const ob_address *server, const ob_key *key, const char *shim);
