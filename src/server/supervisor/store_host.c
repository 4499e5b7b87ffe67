#include "server/supervisor/store_host.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "link/fd.h"
#include "server/supervisor/spawn.h"
#include "store/service/service.h"

enum { MAX_CLIENTS = 4096, MAX_CLIENTS_A_KEY = 2048 };
#define STOP_PATIENCE (2 * OB_SECOND)

typedef struct client {
    LIST_ENTRY(client) entry;
    ob_session session;
    struct event *left;
} client;

typedef struct ob_store_host {
    ob_store_setup setup;
    int folder;
    pid_t process; /* 0 when none is running */
    int channel;
    struct event *ended;
    LIST_HEAD(, client) clients;
} ob_store_host;

static void free_client(client *gone)
{
    LIST_REMOVE(gone, entry);
    if (gone->left != NULL)
        event_free(gone->left);
    close(gone->session.channel);
    explicit_bzero(gone, sizeof *gone);
    free(gone);
}

static void note_client_left(evutil_socket_t fd, short events, void *gone)
{
    (void)fd, (void)events;
    free_client(gone);
}

static void forget_process(ob_store_host *host)
{
    if (host->ended != NULL)
        event_free(host->ended);
    host->ended = NULL;
    close(host->channel);
    host->process = 0;
}

static void note_process_ended(evutil_socket_t fd, short events, void *host)
{
    (void)fd, (void)events;
    ob_log_with((ob_log_fields){.event = "store_died"},
                "the tensor store's process died; what was in no snapshot is lost, and the next client starts another");
    forget_process(host);
}

/* All is hidden that is hidden from a worker, but for the snapshots. */
static bool make_grant(const ob_supervisor *supervisor, ob_store_setup *setup)
{
    ob_error error;
    if (ob_grant_make(supervisor, TAILQ_FIRST(&supervisor->holders), &setup->grant, &error) == OB_OK) {
        setup->grant.own = (ob_path_list){0};
        if (setup->directory[0] == '\0' || ob_path_list_add(&setup->grant.own, setup->directory, &error) == OB_OK)
            return true;
    }
    ob_log("the tensor store could not start: %s", error.message);
    return false;
}

static bool start_process(ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    if (!make_grant(supervisor, &host->setup))
        return false;
    pid_t process = ob_spawn(OB_ROLE_STORE, supervisor->driver_path, &host->channel);
    if (process < 0)
        return false;
    host->process = process;
    host->ended = event_new(supervisor->loop, host->channel, EV_READ, note_process_ended, host);
    if (host->ended != NULL && event_add(host->ended, NULL) == 0 &&
        ob_fd_send_note(host->channel, &host->setup, sizeof host->setup, host->folder))
        return true;
    forget_process(host); /* it leaves when its channel closes */
    return false;
}

ob_status ob_store_host_configure(ob_supervisor *supervisor, const char *directory, const char *limit, ob_error *error)
{
    ob_store_host *host = supervisor->store = calloc(1, sizeof *host);
    if (host == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory; raise this process's limit");
    host->folder = -1;
    if (limit != NULL && (!ob_parse_size(limit, &host->setup.limit) || host->setup.limit == 0))
        return ob_error_set(error, OB_INVALID, "--store-limit is \"%.100s\"; write a size above 0, as in 64G", limit);
    if (directory == NULL)
        return OB_OK;
    ob_failure failure = {0};
    if ((host->folder = ob_folder_take(directory, &failure)) < 0)
        return ob_error_set(error, OB_INVALID, "--store-dir: %s", failure.message);
    snprintf(host->setup.directory, sizeof host->setup.directory, "%s", directory);
    if (ob_path_list_add(&supervisor->common.hidden, directory, error) != OB_OK)
        return error->status;
    start_process(supervisor); /* to load the snapshots; if it cannot, the first client hears why */
    return OB_OK;
}

static bool has_room(const ob_store_host *host, const ob_holder *holder, ob_error *error)
{
    size_t all = 0, own = 0;
    for (const client *each = LIST_FIRST(&host->clients); each != NULL; each = LIST_NEXT(each, entry), all++)
        own += each->session.holder == holder;
    if (all < MAX_CLIENTS && own < MAX_CLIENTS_A_KEY)
        return true;
    ob_error_set(error, OB_AGAIN, "its store is at the limit of %d clients, or %d for one key; close some", MAX_CLIENTS,
                 MAX_CLIENTS_A_KEY);
    return false;
}

static bool describe_tenant(const ob_holder *holder, ob_tenant *tenant)
{
    *tenant = (ob_tenant){OB_STORE_OWNER, ""};
    snprintf(tenant->name, sizeof tenant->name, "%s", holder->terms.name);
    return holder->is_owner || ob_holder_make_id(holder, tenant->id);
}

ob_session *ob_store_host_admit(ob_supervisor *supervisor, ob_holder *holder, const ob_transcript *transcript,
                                const ob_secret *secret, ob_error *error)
{
    ob_store_host *host = supervisor->store;
    if (!has_room(host, holder, error))
        return NULL;
    ob_tenant tenant;
    int ends[2];
    client *made = malloc(sizeof *made);
    if (made == NULL || !describe_tenant(holder, &tenant) || (host->process == 0 && !start_process(supervisor)) ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        ob_error_set(error, OB_SYSTEM, "its store could not start (%s); raise the server's limits", strerror(errno));
        free(made);
        return NULL;
    }
    *made = (client){.session = {.holder = holder,
                                 .request = OB_REQUEST_STORE,
                                 .id = transcript->server.session,
                                 .secret = *secret,
                                 .channel = ends[0]},
                     .left = event_new(supervisor->loop, ends[0], EV_READ, note_client_left, made)};
    LIST_INSERT_HEAD(&host->clients, made, entry);
    bool is_admitted = made->left != NULL && event_add(made->left, NULL) == 0 &&
                       ob_fd_send_note(host->channel, &tenant, sizeof tenant, ends[1]);
    close(ends[1]);
    if (is_admitted)
        return &made->session;
    free_client(made);
    ob_error_set(error, OB_AGAIN, "its store is taking no clients just now; try again");
    return NULL;
}

ob_session *ob_store_host_find(ob_supervisor *supervisor, const ob_session_id *id)
{
    client *each = LIST_FIRST(&supervisor->store->clients);
    while (each != NULL && memcmp(&each->session.id, id, sizeof *id) != 0)
        each = LIST_NEXT(each, entry);
    return each != NULL ? &each->session : NULL;
}

/* All of them, if `holder` is null. */
void ob_store_host_evict(ob_supervisor *supervisor, const ob_holder *holder)
{
    for (client *each = LIST_FIRST(&supervisor->store->clients), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        if (holder == NULL || each->session.holder == holder)
            free_client(each);
    }
}

ob_store_holding ob_store_host_measure(const ob_supervisor *supervisor, const ob_holder *holder)
{
    (void)holder;
    return (ob_store_holding){.limit = supervisor->store->setup.limit};
}

bool ob_store_host_stop(ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    if (host == NULL)
        return true;
    ob_store_host_evict(supervisor, NULL);
    pid_t process = host->process;
    if (process != 0)
        forget_process(host);
    int64_t deadline = ob_now() + STOP_PATIENCE;
    while (process != 0 && waitpid(process, NULL, WNOHANG) == 0) {
        if (ob_now() > deadline && kill(process, SIGKILL) == 0)
            break;
        ob_fd_poll(NULL, 0, ob_now() + OB_MILLISECOND);
    }
    if (host->folder >= 0)
        close(host->folder);
    free(host);
    supervisor->store = NULL;
    return true;
}
