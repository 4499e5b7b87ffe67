#include "cli/run/advice.h"

#include <fnmatch.h>
#include <string.h>

#include "cli/options/flags.h"
#include "job/python_path.h"

/* A wait or two is no pattern, and nothing to change a program for. */
enum { FEWEST_ROUND_TRIPS = 8 };

typedef struct pattern {
    const char *file, *function, *source, *call, *advice;
    bool needs_relaxed, makes_no_round_trips;
} pattern;

static const pattern patterns[] = {
#include "cli/run/advice.def"
};

static bool matches(const char *wanted, const char *text)
{
    return wanted == NULL || fnmatch(wanted, text, FNM_EXTMATCH) == 0;
}

static bool fits(const pattern *known, const ob_frame *frame)
{
    const char *in_library = ob_python_path_in_library(frame->file);
    return matches(known->file, in_library != NULL ? in_library : "") && matches(known->function, frame->function) &&
           matches(known->source, frame->source);
}

const char *ob_advice_for(const ob_place *place)
{
    for (const pattern *each = patterns; each < patterns + OB_COUNT(patterns); each++) {
        if ((place->cost.round_trips >= FEWEST_ROUND_TRIPS || each->makes_no_round_trips) &&
            !(each->needs_relaxed && ob_flags.relaxed != NULL) && matches(each->call, place->call) &&
            (fits(each, &place->library) || fits(each, &place->caller) || fits(each, &place->own)))
            return each->advice;
    }
    return NULL;
}
