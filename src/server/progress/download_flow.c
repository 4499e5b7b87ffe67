#include "server/progress/download_flow.h"

#include <pthread.h>
#include <stdlib.h>

#include "protocol/cuda/copy.h"
#include "server/core/outbox.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_ticket *abandoned; /* sorted. No ticket is used twice, so they can stay until the next list comes */
static size_t abandoned_count;

static int compare(const void *a, const void *b)
{
    ob_ticket first = *(const ob_ticket *)a, second = *(const ob_ticket *)b;
    return (first > second) - (first < second);
}

ob_status ob_download_flow_receive(ob_link *link, size_t size)
{
    if (size == 0 || size % sizeof(ob_ticket) != 0)
        ob_outbox_give_up("the client sent a malformed list of downloads");
    ob_ticket *tickets = malloc(size);
    if (tickets == NULL)
        ob_outbox_give_up("the server is out of memory");
    ob_status status = ob_link_read(link, tickets, size);
    size_t count = status == OB_OK ? size / sizeof *tickets : 0;
    qsort(tickets, count, sizeof *tickets, compare);
    pthread_mutex_lock(&lock);
    free(abandoned);
    abandoned = tickets;
    abandoned_count = count;
    pthread_mutex_unlock(&lock);
    return status;
}

static bool is_abandoned(ob_ticket ticket)
{
    pthread_mutex_lock(&lock);
    bool is_listed = abandoned != NULL && bsearch(&ticket, abandoned, abandoned_count, sizeof ticket, compare) != NULL;
    pthread_mutex_unlock(&lock);
    return is_listed;
}

bool ob_download_flow_admit(ob_notice done)
{
    if (ob_likely(done.size < OB_TRANSFER_MIN))
        return true;
    if (!is_abandoned(done.subject)) {
        ob_outbox_await_room();
        return true;
    }
    ob_outbox_add((ob_notice){.type = OB_NOTICE_DONE, .code = OB_ABANDONED, .subject = done.subject}, NULL);
    return false;
}
