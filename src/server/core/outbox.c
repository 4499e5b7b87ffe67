#include "server/core/outbox.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "link/pacer.h"
#include "server/core/accounting.h"

enum { GATHERED = 64 << 10, SMALLEST_LENT = 256 << 10, FAREWELL_SECONDS = 1 };

typedef struct loan {
    STAILQ_ENTRY(loan) entry;
    uint64_t message;
    ob_lease lease;
} loan;

static ob_link *client;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t gathered[GATHERED + sizeof(ob_notice)];
static size_t gathered_size;
static ob_flight latest; /* of the long messages, unless the pacer has it */

/* With a lock of its own, because the other is held while the link is full. */
static pthread_mutex_t loans_lock = PTHREAD_MUTEX_INITIALIZER;
static STAILQ_HEAD(, loan) loans = STAILQ_HEAD_INITIALIZER(loans);

void ob_outbox_start(ob_link *link)
{
    client = link;
}

/* The caller holds the lock. */
static uint64_t send_long(const struct iovec parts[2], ob_link_terms terms)
{
    terms.deadline = OB_NO_DEADLINE;
    latest = (ob_flight){.sent_at = ob_now(), .size = parts[0].iov_len + parts[1].iov_len};
    ob_link_submit(client, parts, 2, terms, &latest.number);
    return latest.number;
}

/* The caller holds the lock. A dead link is for the receiving thread to notice. */
static void send_gathered(const void *tail, size_t tail_size)
{
    struct iovec parts[] = {{gathered, gathered_size}, {(void *)tail, tail_size}};
    if (tail_size > 0)
        send_long(parts, (ob_link_terms){0});
    else if (gathered_size > 0)
        ob_link_send(client, parts, 1);
    ob_account_add(&ob_own_account->sent, gathered_size + tail_size);
    gathered_size = 0;
}

void ob_outbox_add(ob_notice notice, const void *body)
{
    pthread_mutex_lock(&lock);
    memcpy(gathered + gathered_size, &notice, sizeof notice);
    gathered_size += sizeof notice;
    if (gathered_size + notice.size > GATHERED) {
        send_gathered(body, notice.size);
    } else if (notice.size > 0) {
        memcpy(gathered + gathered_size, body, notice.size);
        gathered_size += notice.size;
    }
    pthread_mutex_unlock(&lock);
}

/* The caller holds `loans_lock`. */
static void end_leases(uint64_t last_message)
{
    for (loan *oldest; (oldest = STAILQ_FIRST(&loans)) != NULL && oldest->message <= last_message; free(oldest)) {
        STAILQ_REMOVE_HEAD(&loans, entry);
        ob_staging_end_lease(&oldest->lease);
    }
}

void ob_outbox_end_acknowledged_leases(void)
{
    pthread_mutex_lock(&loans_lock);
    end_leases(ob_link_acknowledged(client));
    pthread_mutex_unlock(&loans_lock);
}

void ob_outbox_end_all_leases(void)
{
    pthread_mutex_lock(&loans_lock);
    ob_link_recall(client);
    end_leases(UINT64_MAX);
    pthread_mutex_unlock(&loans_lock);
}

bool ob_outbox_has_loans(void)
{
    pthread_mutex_lock(&loans_lock);
    bool has_any = !STAILQ_EMPTY(&loans);
    pthread_mutex_unlock(&loans_lock);
    return has_any;
}

void ob_outbox_add_download(ob_notice notice, const ob_lease *lease)
{
    loan *lent = notice.size >= SMALLEST_LENT ? malloc(sizeof *lent) : NULL;
    if (lent == NULL) {
        ob_outbox_add(notice, lease->bytes);
        ob_staging_end_lease(lease);
        return;
    }
    *lent = (loan){.lease = *lease};
    ob_link_terms terms = {.tag = notice.subject, .loan = OB_LINK_RECALLABLE};
    pthread_mutex_lock(&lock);
    send_gathered(NULL, 0);
    ob_account_add(&ob_own_account->sent, sizeof notice + notice.size);
    lent->message = send_long((struct iovec[]){{&notice, sizeof notice}, {lease->bytes, notice.size}}, terms);
    pthread_mutex_lock(&loans_lock);
    STAILQ_INSERT_TAIL(&loans, lent, entry);
    end_leases(ob_link_acknowledged(client));
    pthread_mutex_unlock(&loans_lock);
    pthread_mutex_unlock(&lock);
}

uint64_t ob_outbox_lend(ob_notice notice, const void *body, uint64_t tag)
{
    pthread_mutex_lock(&lock);
    send_gathered(NULL, 0);
    ob_account_add(&ob_own_account->sent, sizeof notice + notice.size);
    uint64_t message = send_long((struct iovec[]){{&notice, sizeof notice}, {(void *)body, notice.size}},
                                 (ob_link_terms){.tag = tag, .loan = OB_LINK_LENT, .urgent = true});
    pthread_mutex_unlock(&lock);
    return message;
}

void ob_outbox_await_return(uint64_t message)
{
    ob_link_await_acknowledgement(client, message, OB_NO_DEADLINE);
}

void ob_outbox_await_room(void)
{
    static ob_pacer pacer;
    pthread_mutex_lock(&lock);
    if (latest.size > 0)
        ob_pacer_note_sent(&pacer, latest.number, latest.size, latest.sent_at);
    latest.size = 0;
    pthread_mutex_unlock(&lock);
    ob_pacer_await_room(&pacer, client, OB_LONG_QUEUE);
}

void ob_outbox_send_express(ob_notice notice, const void *body)
{
    ob_link_submit(client, (struct iovec[]){{&notice, sizeof notice}, {(void *)body, notice.size}}, 2,
                   (ob_link_terms){.deadline = OB_NO_DEADLINE, .express = true}, NULL);
}

void ob_outbox_flush(void)
{
    pthread_mutex_lock(&lock);
    send_gathered(NULL, 0);
    pthread_mutex_unlock(&lock);
}

void ob_outbox_give_up(const char *format, ...)
{
    char reason[512];
    va_list values;
    va_start(values, format);
    vsnprintf(reason, sizeof reason, format, values);
    va_end(values);
    ob_log("ending a session: %s", reason);

    alarm(FAREWELL_SECONDS + 1); /* in case the client has stopped reading */
    ob_outbox_send((ob_notice){.type = OB_NOTICE_FATAL, .size = strlen(reason)}, reason);
    /* Closing with unread bytes resets the connection, which could overtake the reason. */
    usleep(FAREWELL_SECONDS * 1000000 / 10);
    _exit(EXIT_FAILURE);
}

static ssize_t forward_output(void *cookie, const char *text, size_t size)
{
    const int *fd = cookie;
    size = ob_min(size, OB_MAX_MESSAGE_BODY);
    ob_outbox_send((ob_notice){.type = OB_NOTICE_OUTPUT, .subject = (uint64_t)*fd, .size = size}, text);
    return (ssize_t)size;
}

static void forward(FILE **stream, int *fd)
{
    FILE *forwarded = fopencookie(fd, "w", (cookie_io_functions_t){.write = forward_output});
    if (forwarded != NULL && setvbuf(forwarded, NULL, _IONBF, 0) == 0)
        *stream = forwarded;
}

/* The driver prints through the C library, and glibc lets a program assign its standard streams. */
void ob_outbox_forward_stdio(void)
{
    static int out = STDOUT_FILENO, err = STDERR_FILENO;
    forward(&stdout, &out);
    forward(&stderr, &err);
}
