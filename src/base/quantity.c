#include "base/quantity.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "base/text.h"

#define DAY (24 * 3600.0)

typedef struct unit {
    double size;
    const char *names[6]; /* the first is the one to print */
} unit;

static const unit sizes[] = {{1, {"B", ""}},
                             {0x1p10, {"KiB", "K", "KB", "Ki"}},
                             {0x1p20, {"MiB", "M", "MB", "Mi"}},
                             {0x1p30, {"GiB", "G", "GB", "Gi"}},
                             {0x1p40, {"TiB", "T", "TB", "Ti"}}};
static const unit times[] = {{1, {"s", "", "sec", "second", "seconds"}},
                             {60, {"m", "min", "minute", "minutes"}},
                             {3600, {"h", "hour", "hours"}},
                             {DAY, {"d", "day", "days"}},
                             {7 * DAY, {"w", "week", "weeks"}}};

/* By hand, because the program's locale may write a comma for the point. Negative if it is no quantity. */
static double parse(const char *text, const unit *units, size_t count)
{
    text += ob_text_span_spaces(text);
    if (!isdigit((unsigned char)*text))
        return -1;
    double number = 0, divisor = 1;
    while (isdigit((unsigned char)*text))
        number = number * 10 + (*text++ - '0');
    for (bool has_point = *text == '.'; has_point && isdigit((unsigned char)*++text);) {
        number = number * 10 + (*text - '0');
        divisor *= 10;
    }
    text += ob_text_span_spaces(text);
    size_t length = 0;
    while (isalpha((unsigned char)text[length]))
        length++;
    if (text[length + ob_text_span_spaces(text + length)] != '\0')
        return -1;
    for (const unit *each = units; each < units + count; each++) {
        for (const char *const *name = each->names; *name != NULL; name++) {
            if (strlen(*name) == length && strncasecmp(text, *name, length) == 0)
                return number * each->size / divisor;
        }
    }
    return -1;
}

bool ob_parse_size(const char *text, uint64_t *bytes)
{
    double parsed = parse(text, sizes, OB_COUNT(sizes));
    bool is_valid = parsed >= 0 && parsed <= 0x1p60;
    if (is_valid)
        *bytes = (uint64_t)parsed;
    return is_valid;
}

bool ob_parse_duration(const char *text, int64_t *nanoseconds)
{
    double parsed = parse(text, times, OB_COUNT(times));
    bool is_valid = parsed >= 0 && parsed <= 36525 * DAY;
    if (is_valid)
        *nanoseconds = (int64_t)(parsed * (double)OB_SECOND);
    return is_valid;
}

bool ob_parse_count(const char *text, uint64_t most, uint64_t *count)
{
    double parsed = parse(text, &(unit){1, {""}}, 1);
    bool is_valid = parsed >= 0 && parsed <= (double)most && parsed == (double)(uint64_t)parsed;
    if (is_valid)
        *count = (uint64_t)parsed;
    return is_valid;
}

ob_quantity_text ob_format_size(uint64_t bytes)
{
    size_t i = OB_COUNT(sizes) - 1;
    while (i > 0 && (double)bytes < sizes[i].size)
        i--;
    ob_quantity_text result;
    snprintf(result.text, sizeof result.text, "%.4g %s",
             (double)(uint64_t)(10 * (double)bytes / sizes[i].size + 0.5) / 10, sizes[i].names[0]);
    return result;
}

ob_quantity_text ob_format_decimal_size(double bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    size_t unit = 0;
    for (; bytes >= 999.5 && unit + 1 < OB_COUNT(units); unit++)
        bytes /= 1000;
    ob_quantity_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0 && bytes < 99.95, bytes, units[unit]);
    return size;
}

ob_quantity_text ob_format_duration(int64_t nanoseconds)
{
    double seconds = (double)nanoseconds / (double)OB_SECOND;
    size_t i = OB_COUNT(times) - 2; /* no weeks */
    while (i > 0 && seconds < 2 * times[i].size)
        i--;
    ob_quantity_text result;
    snprintf(result.text, sizeof result.text, "%lld%s", (long long)(seconds / times[i].size), times[i].names[0]);
    return result;
}
