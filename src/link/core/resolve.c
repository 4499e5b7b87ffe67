#include "link/core/resolve.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/thread.h"

/* Owned by the caller and the thread together, because the caller may give up first. */
typedef struct lookup {
    ob_address address;
    struct addrinfo *found;
    atomic_int result; /* EAI_INPROGRESS until the thread publishes `found` */
    int done_fd;
    atomic_int owners;
} lookup;

static int look_up(const ob_address *address, int flags, struct addrinfo **found)
{
    char port[sizeof "65535"];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    return getaddrinfo(address->host, port, &hints, found);
}

static void release(lookup *job)
{
    if (atomic_fetch_sub(&job->owners, 1) > 1)
        return;
    if (job->found != NULL)
        freeaddrinfo(job->found);
    close(job->done_fd);
    free(job);
}

static void *run_lookup(void *argument)
{
    lookup *job = argument;
    atomic_store(&job->result, look_up(&job->address, 0, &job->found));
    eventfd_write(job->done_fd, 1);
    release(job);
    return NULL;
}

static int look_up_in_thread(const ob_address *address, int64_t deadline, struct addrinfo **found)
{
    lookup *job = malloc(sizeof *job);
    if (job == NULL)
        return EAI_MEMORY;
    *job = (lookup){.address = *address, .result = EAI_INPROGRESS, .owners = 2};
    job->done_fd = ob_fd_above_stdio(eventfd(0, EFD_CLOEXEC));
    if (job->done_fd < 0 || !ob_thread_start("ob-resolve", run_lookup, job)) {
        job->owners = 1;
        release(job);
        return look_up(address, 0, found);
    }
    ob_fd_poll(&(struct pollfd){.fd = job->done_fd, .events = POLLIN}, 1, deadline);
    int result = atomic_load(&job->result);
    if (result == 0) {
        *found = job->found;
        job->found = NULL;
    }
    release(job);
    return result;
}

ob_status ob_resolve(const ob_address *address, int64_t deadline, struct addrinfo **found, ob_error *error)
{
    int result = look_up(address, AI_NUMERICHOST, found);
    if (result != 0)
        result = look_up_in_thread(address, deadline, found);
    if (result == 0)
        return OB_OK;
    return ob_error_set(error, OB_UNREACHABLE, "cannot find the host %s (%s); check the name, or give its IP address",
                        address->host, result == EAI_INPROGRESS ? "the lookup timed out" : gai_strerror(result));
}
