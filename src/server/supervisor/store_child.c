/* The tensor store's process. This thread turns the supervisor's sockets into links, and the service does the rest. */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/log.h"
#include "link/admit.h"
#include "link/fd.h"
#include "server/supervisor/confine.h"
#include "server/supervisor/spawn.h"
#include "server/supervisor/store_host.h"
#include "store/service/service.h"

enum { TRIMMED_FROM = 8 << 20 };
#define CHORE_INTERVAL OB_SECOND

typedef struct client {
    ob_tenant tenant;
    ob_link *link; /* null before its first socket */
} client;

/* Entry 0 of each is the supervisor's channel. */
static ob_buffer waits, clients;

static size_t count_clients(void)
{
    return waits.size / sizeof(struct pollfd);
}

static struct pollfd *wait_at(size_t index)
{
    return (struct pollfd *)waits.bytes + index;
}

static client *client_at(size_t index)
{
    return (client *)clients.bytes + index;
}

static void report_shortage(void)
{
    ob_log("the tensor store dropped a client for lack of memory, threads or descriptors; raise the server's limits");
}

static void add_client(int channel, const ob_tenant *tenant)
{
    size_t index = count_clients();
    clients.size = index * sizeof(client);
    if (ob_buffer_extend(&clients, sizeof(client)) == NULL || ob_buffer_extend(&waits, sizeof(struct pollfd)) == NULL) {
        report_shortage();
        close(channel);
        return;
    }
    *client_at(index) = (client){.tenant = *tenant};
    *wait_at(index) = (struct pollfd){.fd = channel, .events = POLLIN};
}

static void remove_client(size_t index)
{
    if (client_at(index)->link != NULL) {
        if (ob_link_ran_out(client_at(index)->link))
            report_shortage();
        ob_link_shutdown(client_at(index)->link);
        ob_link_release(client_at(index)->link);
    }
    close(wait_at(index)->fd);
    waits.size -= sizeof(struct pollfd);
    *wait_at(index) = *wait_at(count_clients());
    *client_at(index) = *client_at(count_clients());
}

/* False once the client has left or been evicted. */
static bool take_socket(ob_store_service *service, client *to, const struct pollfd *channel)
{
    ob_handover handover;
    int socket = -1;
    if (channel->revents != POLLIN || !ob_fd_receive_note(channel->fd, &handover, sizeof handover, &socket))
        return false;
    if (socket >= 0 && to->link != NULL) {
        ob_link_adopt(to->link, socket, handover.lane, &handover.secret);
    } else if (socket >= 0) {
        int notice = fcntl(channel->fd, F_DUPFD_CLOEXEC, 0);
        if (notice < 0)
            close(socket);
        else if ((to->link = ob_link_accept(socket, handover.scheme, &handover.secret, &handover.settings)) == NULL)
            close(notice);
        bool is_admitted = false;
        if (to->link != NULL) {
            ob_link_hold(to->link);
            is_admitted = ob_service_admit(service, to->link, &to->tenant, notice);
        }
        if (!is_admitted)
            report_shortage();
    }
    explicit_bzero(&handover, sizeof handover);
    return to->link != NULL;
}

/* False only once the supervisor has gone, because leaving loses all that is in no snapshot. */
static bool take_client(void)
{
    ob_tenant tenant;
    int channel;
    if (!ob_fd_receive_note(OB_CHILD_CHANNEL_FD, &tenant, sizeof tenant, &channel))
        return wait_at(0)->revents == POLLIN;
    if (channel >= 0)
        add_client(channel, &tenant);
    return true;
}

static void do_chores(ob_store_service *service)
{
    static bool is_loaded;
    ob_store_result result = is_loaded ? OB_STORE_OK : ob_store_service_wait_ready(service, OB_NO_WAIT);
    is_loaded = result != OB_STORE_AGAIN;
    if (is_loaded && result != OB_STORE_OK)
        ob_log_with((ob_log_fields){.event = "store_damaged"}, "warning: %s", ob_last_error());
    if (service->budget.returned >= TRIMMED_FROM) {
        service->budget.returned = 0;
        malloc_trim(0);
    }
}

static ob_store_service *start_service(void)
{
    ob_store_setup setup;
    int folder;
    ob_fd_poll(&(struct pollfd){.fd = OB_CHILD_CHANNEL_FD, .events = POLLIN}, 1, OB_NO_DEADLINE);
    if (!ob_fd_receive_note(OB_CHILD_CHANNEL_FD, &setup, sizeof setup, &folder)) {
        if (errno == EBADF || errno == ENOTSOCK) /* else the supervisor reports it */
            ob_log("only `outboard serve` can start the tensor store");
        return NULL;
    }
    if (setup.grant.logs_json)
        ob_log_as_json((ob_log_fields){0});
    ob_error error;
    if (!setup.grant.is_unconfined && ob_confine(&setup.grant, &error) != OB_OK) {
        ob_log("the tensor store could not start: %s", error.message);
        return NULL;
    }
    ob_failure failure = {0};
    ob_store_service_options options = {.directory = setup.directory[0] != '\0' ? setup.directory : NULL,
                                        .limit = setup.limit};
    ob_store_service *service = ob_service_new(&options, folder, &failure);
    if (service == NULL)
        ob_log("the tensor store could not start: %s", failure.message);
    return service;
}

void ob_child_serve_store(void)
{
    prctl(PR_SET_NAME, "outboard-store");
    ob_store_service *service = start_service();
    add_client(OB_CHILD_CHANNEL_FD, &(ob_tenant){0});
    if (service == NULL || count_clients() == 0)
        _exit(EXIT_FAILURE);
    int64_t next_chores = 0;
    do {
        if (ob_now() >= next_chores) {
            do_chores(service);
            next_chores = ob_now() + CHORE_INTERVAL;
        }
        ob_fd_poll(wait_at(0), count_clients(), next_chores);
        for (size_t i = count_clients(); i-- > 1;) {
            if (wait_at(i)->revents != 0 && !take_socket(service, client_at(i), wait_at(i)))
                remove_client(i);
        }
    } while (wait_at(0)->revents == 0 || take_client());
    ob_store_service_destroy(service); /* clients behind a relay learn of the end only so */
    _exit(EXIT_SUCCESS);
}
