#include "cli/options/nearest.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/compiler.h"

/* Insertions, deletions, replacements and swaps of neighbours, whatever the letter case. */
static size_t count_edits(const char *a, const char *b)
{
    size_t rows = strnlen(a, OB_MAX_NAME - 1), columns = strnlen(b, OB_MAX_NAME - 1);
    size_t edits[OB_MAX_NAME][OB_MAX_NAME];
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            if (i == 0 || j == 0) {
                edits[i][j] = i + j;
                continue;
            }
            size_t differs = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
            edits[i][j] = ob_min(edits[i - 1][j - 1] + differs, ob_min(edits[i - 1][j], edits[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                edits[i][j] = ob_min(edits[i][j], edits[i - 2][j - 2] + 1);
        }
    }
    return edits[rows][columns];
}

void ob_nearest_offer(ob_nearest *nearest, const char *name)
{
    enum { SHORTEST_ABBREVIATION = 3, CUT_SHORT = 2 };
    size_t distance = count_edits(nearest->typed, name), length = strlen(nearest->typed);
    if (length >= SHORTEST_ABBREVIATION && strncasecmp(nearest->typed, name, length) == 0)
        distance = ob_min(distance, CUT_SHORT);
    if (nearest->name[0] == '\0' || distance < nearest->distance) {
        snprintf(nearest->name, sizeof nearest->name, "%s", name);
        nearest->distance = distance;
    }
}
