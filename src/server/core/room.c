#include "server/core/room.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/quantity.h"
#include "server/core/outbox.h"
#include "server/core/worker_config.h"

#define ANSWER_PATIENCE (5 * OB_SECOND)
#define ROOM_PATIENCE (600 * OB_SECOND)
#define ALLOCATOR_PATIENCE (5 * OB_SECOND) /* a load may wait for a kernel that never ends */

enum { RETRY_MICROSECONDS = 100000, LAST_TRIES = 10, QUIET_TRIES = 50 };

static int supervisor = -1, lock_file = -1;

void ob_room_join(int channel, int locks)
{
    supervisor = channel;
    lock_file = locks;
}

void ob_room_tell_user(const char *format, ...)
{
    char what[400], line[sizeof what + sizeof "outboard: \n"];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    size_t size = (size_t)snprintf(line, sizeof line, "outboard: %s\n", what);
    ob_outbox_send((ob_notice){.type = OB_NOTICE_OUTPUT, .subject = STDERR_FILENO, .size = size}, line);
}

/* ---- Asking ---- */

static ob_room_answer ask(ob_resource of, const char *gpu, uint64_t bytes)
{
    static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER;
    ob_shortage shortage;
    memset(&shortage, 0, sizeof shortage);
    shortage.bytes = bytes;
    shortage.of = of;
    snprintf(shortage.gpu, sizeof shortage.gpu, "%s", gpu != NULL ? gpu : "");
    pthread_mutex_lock(&asking);
    ob_own_account->room_answer = OB_ROOM_UNANSWERED;
    int64_t deadline = ob_now() + ANSWER_PATIENCE;
    bool is_asked = ob_fd_send_note(supervisor, &shortage, sizeof shortage, -1);
    while (is_asked && ob_own_account->room_answer == OB_ROOM_UNANSWERED && ob_now() < deadline)
        usleep(50);
    ob_room_answer answer = ob_own_account->room_answer;
    pthread_mutex_unlock(&asking);
    return answer;
}

bool ob_room_ask(ob_resource of, const char *gpu, uint64_t bytes)
{
    ob_room_answer answer = ask(of, gpu, bytes);
    return answer == OB_ROOM_COMING || answer == OB_ROOM_RECALLED;
}

/* The program hears only of a lack of memory, and would look for it on the GPU. */
static void explain_host_limit(void)
{
    static atomic_bool has_explained;
    if (!atomic_exchange(&has_explained, true))
        ob_room_tell_user("the key %s may hold %s of the server's host memory, and this program needs more; free "
                          "pinned or managed memory, or ask the server's owner to raise the key's host-memory",
                          ob_worker_config_get()->key_name, ob_format_size(ob_accounting_host_limit()).text);
}

bool ob_room_await(ob_room_wait *wait, ob_resource of, const char *gpu, uint64_t bytes)
{
    bool is_patient = wait->since == 0 || ob_now() - wait->since < ROOM_PATIENCE;
    ob_room_answer answer = is_patient ? ask(of, gpu, bytes) : OB_ROOM_NONE;
    if (answer == OB_ROOM_RECALLED ? wait->quiet_tries < QUIET_TRIES : answer == OB_ROOM_PERHAPS && !wait->has_paused) {
        wait->quiet_tries++;
        wait->has_paused = answer == OB_ROOM_PERHAPS;
    } else if (answer == OB_ROOM_COMING) {
        if (wait->since == 0) {
            wait->since = ob_now();
            ob_room_tell_user("waiting for memory that another session is giving up");
        }
    } else if (wait->since == 0 || wait->last_tries++ == LAST_TRIES) { /* the driver may free after the process ends */
        if (of == OB_RESOURCE_KEY_HOST)
            explain_host_limit();
        return false;
    }
    usleep(RETRY_MICROSECONDS);
    return true;
}

bool ob_room_take_host_memory(uint64_t bytes)
{
    for (ob_room_wait wait = {0}; !ob_accounting_charge_host(bytes);) {
        if (!ob_room_await(&wait, OB_RESOURCE_KEY_HOST, NULL, ob_accounting_host_lack(bytes)))
            return false;
    }
    return true;
}

/* ---- Taking turns. The lock is the process's, and ends with it. ---- */

static pthread_mutex_t counting = PTHREAD_MUTEX_INITIALIZER;
static size_t allocators;
static _Thread_local bool is_exchanging;

/* False if another holds it, or a signal came. */
static bool set_lock(int command, short type)
{
    return fcntl(lock_file, command, &(struct flock){.l_type = type}) == 0 ||
           (errno != EAGAIN && errno != EACCES && errno != EINTR);
}

void ob_room_begin_allocating(void)
{
    if (is_exchanging)
        return;
    pthread_mutex_lock(&counting);
    for (bool is_held = allocators++ > 0; !is_held;)
        is_held = set_lock(F_SETLKW, F_RDLCK);
    pthread_mutex_unlock(&counting);
}

void ob_room_end_allocating(void)
{
    if (is_exchanging)
        return;
    pthread_mutex_lock(&counting);
    if (--allocators == 0)
        set_lock(F_SETLK, F_UNLCK);
    pthread_mutex_unlock(&counting);
}

void ob_room_begin_restoring(void)
{
    for (int64_t started = ob_now(); !set_lock(F_SETLK, F_WRLCK) && ob_now() - started < ALLOCATOR_PATIENCE;)
        usleep(200);
}

void ob_room_end_restoring(void)
{
    set_lock(F_SETLK, F_UNLCK);
}

void ob_room_begin_exchange(void)
{
    pthread_mutex_lock(&counting);
    for (int64_t started = ob_now(); allocators > 0 && ob_now() - started < ALLOCATOR_PATIENCE;) {
        pthread_mutex_unlock(&counting);
        usleep(200);
        pthread_mutex_lock(&counting);
    }
    is_exchanging = true;
    ob_room_begin_restoring();
}

void ob_room_end_exchange(void)
{
    is_exchanging = false;
    set_lock(F_SETLK, allocators > 0 ? F_RDLCK : F_UNLCK);
    pthread_mutex_unlock(&counting);
}
