/* Each event is a line of Chrome's trace format, added to the job's spool with one write. So nothing piles up here, and
 * a process that is killed loses only its last slice of each track. */
#include "client/session/timeline.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/table.h"
#include "client/session/session.h"
#include "job/trace_spool.h"

#define MAX_BYTES ((size_t)256 << 20)
#define JOINED_WITHIN (100 * OB_MICROSECOND)
#define LONGEST_JOINED OB_MILLISECOND

enum {
    FIRST_TRACK = 1 << 30, /* no thread has such an id */
    FIRST_STREAM_TRACK = FIRST_TRACK + OB_MAX_SERVERS * OB_TRACKS,
    LONGEST_NAME = 512,
};

static const struct {
    const char *name, *slice;
} tracks[OB_TRACKS] = {{"batches of commands", "batch"}, {"uploads", "upload"}, {"downloads", "download"}};

int ob_timeline_fd = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t written;
static pid_t pid;
static ob_table stream_tracks;

static long id_of(const ob_session *session, ob_track track)
{
    return FIRST_TRACK + (long)session->number * OB_TRACKS + track;
}

/* The caller holds the lock. */
static OB_PRINTF(2, 3) void add_event(long track, const char *format, ...)
{
    if (written >= MAX_BYTES)
        return;
    char fields[LONGEST_NAME + 320], line[sizeof fields + 64];
    va_list values;
    va_start(values, format);
    vsnprintf(fields, sizeof fields, format, values);
    va_end(values);
    int size = snprintf(line, sizeof line, "{\"pid\":%d,\"tid\":%ld,%s}\n", pid, track, fields), saved_errno = errno;
    if (write(ob_timeline_fd, line, (size_t)size) != size) {
        ob_log("the trace of process %d stops here, because the folder for temporary files is full", pid);
        written = MAX_BYTES;
    } else if ((written += (size_t)size) >= MAX_BYTES) {
        ob_log("the trace of process %d stops here, at %zu MiB; trace a shorter run", pid, MAX_BYTES >> 20);
    }
    errno = saved_errno;
}

/* Whole numbers, since the program's locale may write a comma for the point. */
#define TIME "%" PRId64 ".%03d"
#define MICROSECONDS(time) (time) / OB_MICROSECOND, (int)((time) % OB_MICROSECOND)
#define SLICE "\"ph\":\"X\",\"name\":\"%s\",\"cat\":\"%s\",\"ts\":" TIME ",\"dur\":" TIME

static void close_slice(ob_session *session, ob_track track)
{
    ob_slice *slice = &session->slices[track];
    if (slice->messages > 0)
        add_event(id_of(session, track), SLICE ",\"args\":{\"messages\":%zu,\"bytes\":%zu}", tracks[track].slice,
                  track == OB_TRACK_BATCHES ? "batch" : "transfer", MICROSECONDS(slice->from),
                  MICROSECONDS(slice->until - slice->from), slice->messages, slice->bytes);
    slice->messages = slice->bytes = 0;
}

__attribute__((destructor)) static void close_slices(void)
{
    if (!ob_timeline_is_on() || pid != getpid())
        return;
    pthread_mutex_lock(&lock);
    OB_EACH_SESSION (session)
        for (ob_track track = 0; track < OB_TRACKS; track++)
            close_slice(session, track);
    pthread_mutex_unlock(&lock);
}

void ob_timeline_add_bytes(ob_session *session, ob_track track, int64_t from, int64_t until, size_t size)
{
    pthread_mutex_lock(&lock);
    ob_slice *slice = &session->slices[track];
    if (from - slice->until > JOINED_WITHIN || until - slice->from > LONGEST_JOINED)
        close_slice(session, track);
    if (slice->messages++ == 0) /* slices of one track may not overlap */
        slice->from = from > slice->until ? from : slice->until;
    slice->until = until > slice->until ? until : slice->until;
    slice->bytes += size;
    pthread_mutex_unlock(&lock);
}

void ob_timeline_add_wait(const char *name, int64_t from, int64_t until, const int64_t parts[OB_CAUSES])
{
    pthread_mutex_lock(&lock);
    add_event(syscall(SYS_gettid),
              SLICE ",\"args\":{\"gpu_us\":" TIME ",\"network_us\":" TIME ",\"transfers_us\":" TIME "}", name, "wait",
              MICROSECONDS(from), MICROSECONDS(until - from), MICROSECONDS(parts[OB_CAUSE_GPU]),
              MICROSECONDS(parts[OB_CAUSE_NETWORK]), MICROSECONDS(parts[OB_CAUSE_TRANSFERS]));
    pthread_mutex_unlock(&lock);
}

static void add_name(long track, const char *of_what, const char *name)
{
    add_event(track, "\"ph\":\"M\",\"name\":\"%s_name\",\"args\":{\"name\":\"%s\"}", of_what, name);
}

/* Leaves nothing that JSON would need escaped. */
static void copy_plainly(char *to, size_t size, const char *text)
{
    snprintf(to, size, "%s", text);
    for (char *c = to; *c != '\0'; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            *c = '?';
}

/* The caller holds the lock. */
static long track_of_stream(int device, uint32_t stream)
{
    uint64_t key = (uint64_t)(device + 1) << 32 | stream;
    long track = (long)ob_table_get(&stream_tracks, key);
    if (track != 0 || written >= MAX_BYTES)
        return track;
    track = FIRST_STREAM_TRACK + (long)stream_tracks.count;
    ob_table_put(&stream_tracks, key, ob_pointer_to((uint64_t)track));
    char name[48];
    snprintf(name, sizeof name, "GPU %d, stream %" PRIu32, device, stream);
    add_name(track, "thread", name);
    return track;
}

void ob_timeline_add_gpu_slice(const ob_gpu_slice *slice)
{
    char name[LONGEST_NAME];
    copy_plainly(name, sizeof name, slice->name);
    pthread_mutex_lock(&lock);
    add_event(track_of_stream(slice->device, slice->stream), SLICE ",\"args\":{%s}", name, slice->category,
              MICROSECONDS(slice->from), MICROSECONDS(slice->until - slice->from), slice->details);
    pthread_mutex_unlock(&lock);
}

void ob_timeline_start(const ob_session *session)
{
    if (!ob_timeline_is_on() && (ob_timeline_fd = ob_trace_spool_join()) < 0)
        return;
    if (pid != getpid()) /* the child of a fork starts over */
        pthread_mutex_init(&lock, NULL);
    pthread_mutex_lock(&lock);
    pid = getpid();
    char program[64];
    copy_plainly(program, sizeof program, program_invocation_short_name);
    add_name(pid, "process", program);
    for (ob_track track = 0; track < OB_TRACKS; track++)
        add_name(id_of(session, track), "thread", tracks[track].name);
    pthread_mutex_unlock(&lock);
}
