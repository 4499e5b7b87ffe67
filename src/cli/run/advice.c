#include "cli/run/advice.h"

#include <fnmatch.h>
#include <string.h>

#include "cli/options/flags.h"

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

/* Wherever the package is, since it may be a checkout. */
static bool is_file(const char *wanted, const char *path)
{
    bool found = wanted == NULL;
    for (const char *slash = strchr(path, '/'); !found && slash != NULL; slash = strchr(slash + 1, '/'))
        found = fnmatch(wanted, slash + 1, FNM_EXTMATCH) == 0;
    return found;
}

static bool fits(const pattern *known, const ob_frame *frame)
{
    return is_file(known->file, frame->file) && matches(known->function, frame->function) &&
           matches(known->source, frame->source);
}

static bool fits_any_frame(const pattern *known, const ob_place *place)
{
    if (known->file == NULL) /* if a library waits below the program's line, that line's text is not the cause */
        return (known->source == NULL || place->library.file[0] == '\0') && fits(known, &place->own);
    return fits(known, &place->library) || fits(known, &place->caller) || fits(known, &place->own);
}

const char *ob_advice_for(const ob_place *place)
{
    for (const pattern *each = patterns; each < patterns + OB_COUNT(patterns); each++) {
        if ((place->cost.round_trips >= FEWEST_ROUND_TRIPS || each->makes_no_round_trips) &&
            !(each->needs_relaxed && ob_flags.relaxed != NULL) && matches(each->call, place->call) &&
            fits_any_frame(each, place))
            return each->advice;
    }
    return NULL;
}
