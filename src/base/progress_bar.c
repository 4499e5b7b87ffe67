#include "base/progress_bar.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/compiler.h"
#include "base/quantity.h"

#define QUIET_TIME (2 * OB_SECOND)
#define DRAW_INTERVAL (100 * OB_MILLISECOND)
#define WIPE_REST "\033[K"

enum { CELLS = 20, MAX_LINE = 160, USUAL_COLUMNS = 80 };

/* Zero if nothing is to be drawn. A terminal that is not the controlling one has no foreground to be out of. */
static size_t usable_columns(void)
{
    const char *terminal = getenv("TERM");
    struct winsize window;
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0 || (terminal != NULL && strcmp(terminal, "dumb") == 0))
        return 0;
    pid_t foreground = tcgetpgrp(STDERR_FILENO);
    if (foreground > 0 && foreground != getpgrp())
        return 0;
    return (window.ws_col > 0 ? window.ws_col : USUAL_COLUMNS) - 1U; /* the last column would wrap */
}

static void describe(char line[MAX_LINE], const char *label, uint64_t done, uint64_t total, double seconds)
{
    double rate = (double)done / seconds;
    if (total == 0 || done == 0 || done > total) {
        snprintf(line, MAX_LINE, "outboard: %s %s, %s/s", label, ob_format_decimal_size((double)done).text,
                 ob_format_decimal_size(rate).text);
        return;
    }
    char cells[CELLS + 1] = "";
    memset(cells, '-', CELLS);
    memset(cells, '#', (size_t)((double)done / (double)total * CELLS));
    snprintf(line, MAX_LINE, "outboard: %s [%s] %s of %s, %s/s, %.0f s left", label, cells,
             ob_format_decimal_size((double)done).text, ob_format_decimal_size((double)total).text,
             ob_format_decimal_size(rate).text, (double)(total - done) / rate);
}

/* The cursor goes back to the start, so that the program's own next line overwrites ours. */
static bool draw(const char *line, size_t columns)
{
    char text[MAX_LINE + sizeof "\r\r" WIPE_REST];
    int size = snprintf(text, sizeof text, "\r%.*s" WIPE_REST "\r", (int)columns, line);
    return write(STDERR_FILENO, text, (size_t)size) > 0;
}

void ob_progress_bar_start(ob_progress_bar *bar, const char *label)
{
    int64_t now = ob_now();
    *bar = (ob_progress_bar){.label = label, .started = now, .next_draw = now + QUIET_TIME};
}

void ob_progress_bar_update(ob_progress_bar *bar, uint64_t done, uint64_t total)
{
    int64_t now = ob_now();
    if (now < bar->next_draw)
        return;
    bar->next_draw = now + DRAW_INTERVAL;
    int saved_errno = errno;
    size_t columns = usable_columns();
    if (columns > 0) {
        char line[MAX_LINE];
        describe(line, bar->label, done, total, (double)(now - bar->started) / OB_SECOND);
        bar->drawn |= draw(line, columns);
    }
    errno = saved_errno;
}

void ob_progress_bar_finish(ob_progress_bar *bar)
{
    int saved_errno = errno;
    if (bar->drawn)
        draw("", 0);
    bar->drawn = false;
    errno = saved_errno;
}
