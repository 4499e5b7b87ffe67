/* The places in a job's programs that waited, made readable: with their source lines or symbols, and any advice. */
#pragma once

#include "job/job.h"

typedef struct ob_frame {
    char file[sizeof((ob_job_place *)NULL)->frames]; /* empty if the frame is not known */
    uint64_t position;                               /* the line, or for native code the offset */
    char function[256], source[256];                 /* either may be empty */
} ob_frame;

typedef struct ob_place {
    uint8_t kind;
    char call[OB_JOB_MAX_NAME];
    ob_job_cost cost;
    ob_frame own;     /* the innermost in the program's own code */
    ob_frame library; /* the innermost of all, if that is in a library */
    ob_frame caller;  /* the first in another Python package, between those two */
    const char *advice;
} ob_place;

typedef struct ob_places {
    size_t count;
    ob_place *all; /* the one that lost most to the link first */
} ob_places;

/* Out of memory, it gives none. The caller frees `all`. */
ob_places ob_places_read(const ob_job_counters *total);

bool ob_frame_is_same(const ob_frame *a, const ob_frame *b);

/* The greater loss to the link sorts first. */
int ob_cost_compare(const ob_job_cost *a, const ob_job_cost *b);
