/* Writes the frames of a place. */
#pragma once

#include <stdio.h>
#include <string.h>

#include "job/job.h"

/* A frame that does not fit is left out. */
static inline void ob_frames_append(ob_job_place *place, const char *file, uint64_t position, const char *function)
{
    char number[24];
    snprintf(number, sizeof number, "%ju", (uintmax_t)position);
    const char *fields[] = {file, number, function};
    size_t used = strlen(place->frames);
    if (strlen(file) + strlen(number) + strlen(function) + OB_COUNT(fields) >= sizeof place->frames - used)
        return;
    for (size_t i = 0; i < OB_COUNT(fields); i++) {
        for (const char *c = fields[i]; *c != '\0'; c++)
            place->frames[used++] = (char)(*c == '\t' || *c == '\n' ? '?' : *c);
        place->frames[used++] = i + 1 < OB_COUNT(fields) ? '\t' : '\n';
    }
    place->frames[used] = '\0';
}
