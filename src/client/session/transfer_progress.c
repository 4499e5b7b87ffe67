#include "client/session/transfer_progress.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/progress_bar.h"
#include "job/environment.h"

/* Copies make one transfer, as a model's tensors do, while the pauses between them stay this small a part of it. */
enum { PAUSE_SHARE = 10 };

#define LONG_TIME OB_SECOND
#define FIRST_PIECE_QUIET (300 * OB_MILLISECOND)

static struct transfer {
    ob_progress_bar bar;
    uint64_t done, total;
    int64_t paused_since, paused;
} transfers[2];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool is_shown;
static _Atomic uint64_t bytes_left, finished_count;
static int64_t moving_time, timed_until;

/* Call before each change. A download that has not begun may be waiting for kernels. */
static void update_moving_time(void)
{
    const struct transfer *up = &transfers[OB_UP], *down = &transfers[OB_DOWN];
    int64_t now = ob_now();
    if (up->done < up->total || (down->done > 0 && down->done < down->total))
        moving_time += now - timed_until;
    timed_until = now;
}

int64_t ob_transfer_time(void)
{
    pthread_mutex_lock(&lock);
    update_moving_time();
    int64_t time = moving_time;
    pthread_mutex_unlock(&lock);
    return time;
}

void ob_transfer_progress_start(void)
{
    is_shown = isatty(STDERR_FILENO) && !ob_environment_is_on(OB_ENV_NO_PROGRESS);
}

void ob_transfer_expect(ob_direction direction, size_t size)
{
    pthread_mutex_lock(&lock);
    update_moving_time();
    struct transfer *t = &transfers[direction];
    if (t->done == t->total) {
        int64_t now = ob_now();
        t->paused += now - t->paused_since;
        if (t->paused > (now - t->bar.started) / PAUSE_SHARE) {
            *t = (struct transfer){0};
            ob_progress_bar_start(&t->bar, direction == OB_UP ? "sending" : "receiving");
        }
    }
    t->total += size;
    bytes_left += size;
    pthread_mutex_unlock(&lock);
}

/* Until its first piece a download may have waited for kernels, so its rate counts from here. But that piece may also
 * have been slow, behind those on other lanes, so the quiet time does not start over. */
static void note_first_piece(ob_progress_bar *bar)
{
    bar->started = ob_now();
    if (bar->next_draw < bar->started + FIRST_PIECE_QUIET)
        bar->next_draw = bar->started + FIRST_PIECE_QUIET;
}

void ob_transfer_advance(ob_direction direction, size_t size)
{
    pthread_mutex_lock(&lock);
    update_moving_time();
    struct transfer *t = &transfers[direction];
    if (direction == OB_DOWN && t->done == 0)
        note_first_piece(&t->bar);
    size = ob_min(size, t->total - t->done);
    t->done += size;
    bytes_left -= size;
    finished_count += bytes_left == 0;
    if (is_shown && t->total > 0)
        ob_progress_bar_update(&t->bar, t->done, t->done < t->total ? t->total : 0);
    if (t->done == t->total) {
        t->paused_since = ob_now();
        ob_progress_bar_finish(&t->bar);
    }
    pthread_mutex_unlock(&lock);
}

ob_transfer_outlook ob_transfer_look_ahead(void)
{
    if (bytes_left == 0)
        return (ob_transfer_outlook){0};
    pthread_mutex_lock(&lock);
    ob_transfer_outlook outlook = {.number = finished_count, .bytes = bytes_left};
    for (const struct transfer *t = transfers; t < transfers + OB_COUNT(transfers); t++) {
        int64_t elapsed = ob_now() - t->bar.started;
        int64_t time = t->done > 0 ? (int64_t)((double)(t->total - t->done) / (double)t->done * (double)elapsed) : 0;
        outlook.time = time > outlook.time ? time : outlook.time;
        outlook.is_long |= t->done < t->total && (t->done > 0 ? time : elapsed) >= LONG_TIME;
    }
    pthread_mutex_unlock(&lock);
    return outlook;
}

void ob_transfer_say(const char *format, ...)
{
    char text[OB_LOG_MAX_TEXT];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    pthread_mutex_lock(&lock);
    ob_progress_bar_finish(&transfers[OB_UP].bar);
    ob_progress_bar_finish(&transfers[OB_DOWN].bar);
    ob_log("%s", text);
    pthread_mutex_unlock(&lock);
}

bool ob_transfer_is_shown(void)
{
    return is_shown;
}
