/* The tensor store's process. This thread turns the supervisor's sockets into links, and the service does the rest. */
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "library/wrap.h"
#include "link/admit.h"
#include "link/tls.h"
#include "supervisor/child/child.h"
#include "supervisor/child/store_notes.h"
#include "supervisor/process/confine.h"
#include "supervisor/process/spawn.h"

enum { TRIMMED_FROM = 8 << 20, SPARE_CLIENTS = 64 };
#define HOUSEKEEPING_INTERVAL OB_SECOND

typedef struct client {
    ob_key_identity identity;
    ob_link *link; /* null before its first socket */
} client;

/* The first entries of each are no clients. */
enum { SUPERVISOR, SIGNALS, FIRST_CLIENT };
static ob_buffer waits, clients;

static ob_settings_note settings;
static bool are_settings_pending;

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

static void add_client(int channel, const ob_key_identity *identity)
{
    size_t index = count_clients();
    clients.size = index * sizeof(client);
    if (ob_buffer_extend(&clients, sizeof(client)) == NULL || ob_buffer_extend(&waits, sizeof(struct pollfd)) == NULL) {
        report_shortage();
        close(channel);
        return;
    }
    *client_at(index) = (client){.identity = *identity};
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
        int exit_socket = fcntl(channel->fd, F_DUPFD_CLOEXEC, 0);
        if (exit_socket < 0)
            close(socket);
        else if ((to->link = ob_link_accept(socket, handover.scheme, &handover.secret, &handover.settings)) == NULL)
            close(exit_socket);
        bool is_admitted = false;
        if (to->link != NULL) {
            ob_link_hold(to->link);
            is_admitted = ob_service_admit(service, ob_endpoint_wrap(to->link), &to->identity, exit_socket);
        }
        if (!is_admitted)
            report_shortage();
    }
    explicit_bzero(&handover, sizeof handover);
    return to->link != NULL;
}

static void apply_settings(ob_store_service *service)
{
    service->disk.save_within = settings.save_within;
    are_settings_pending = !ob_service_set_keys(service, settings.keys, settings.key_count);
}

/* False only once the supervisor has closed the channel, or gone. */
static bool take_note(ob_store_service *service)
{
    ob_store_note_kind kind;
    ob_client_note note;
    int channel;
    if (!ob_store_note_peek(OB_CHILD_CHANNEL_FD, &kind))
        return false;
    if (kind == OB_NOTE_SETTINGS && ob_fd_receive_note(OB_CHILD_CHANNEL_FD, &settings, sizeof settings, &channel))
        apply_settings(service);
    if (kind == OB_NOTE_CLIENT && ob_fd_receive_note(OB_CHILD_CHANNEL_FD, &note, sizeof note, &channel) && channel >= 0)
        add_client(channel, &note.identity);
    return true;
}

/* On any thread. This process cannot reach the caches. */
static bool ask_for_room(uint64_t bytes)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    ob_store_report request = {OB_NOTE_ROOM, .bytes = bytes};
    ob_fd_send_note(OB_CHILD_CHANNEL_FD, &request, sizeof request, ends[1]);
    close(ends[1]);
    bool has_room = ob_fd_receive(ends[0], &(char){0}, 1, OB_NO_DEADLINE) == OB_OK;
    close(ends[0]);
    return has_room;
}

static void do_housekeeping(ob_store_service *service)
{
    if (are_settings_pending)
        apply_settings(service);
    ob_evict_over_client_limit(service, OB_STORE_MAX_CLIENTS - SPARE_CLIENTS,
                               OB_STORE_MAX_CLIENTS_A_KEY - SPARE_CLIENTS);
    if (service->quota.returned >= TRIMMED_FROM) {
        service->quota.returned = 0;
        malloc_trim(0);
    }
}

static bool await_note(void *note, size_t size, int *attached)
{
    ob_fd_poll(&(struct pollfd){.fd = OB_CHILD_CHANNEL_FD, .events = POLLIN}, 1, OB_NO_DEADLINE);
    return ob_fd_receive_note(OB_CHILD_CHANNEL_FD, note, size, attached);
}

static ob_store_service *start_service(void)
{
    ob_store_setup setup;
    int folder, key_records, unused;
    if (!await_note(&(char){0}, 1, &folder) ||
        ob_fd_receive(OB_CHILD_CHANNEL_FD, &setup, sizeof setup, OB_NO_DEADLINE) != OB_OK ||
        !await_note(&(ob_store_note_kind){0}, sizeof(ob_store_note_kind), &key_records) ||
        !await_note(&settings, sizeof settings, &unused)) {
        if (errno == EBADF || errno == ENOTSOCK) /* else the supervisor reports it */
            ob_log("only `outboard serve` can start the tensor store");
        return NULL;
    }
    if (setup.config.logs_json)
        ob_log_as_json((ob_log_fields){0});
    ob_error error;
    if (!setup.config.is_unconfined && ob_confine(&setup.config, &error) != OB_OK) {
        ob_log("the tensor store could not start: %s", error.message);
        return NULL;
    }
    ob_failure failure = {0};
    ob_store_service_options options = {.directory = setup.directory[0] != '\0' ? setup.directory : NULL,
                                        .limit = setup.limit};
    ob_service_host host = {
        mmap(NULL, OB_STORE_KEY_RECORDS * sizeof(ob_key_record), PROT_READ | PROT_WRITE, MAP_SHARED, key_records, 0),
        OB_STORE_KEY_RECORDS, ask_for_room};
    close(key_records);
    bool has_room = (host.key_records != MAP_FAILED && ob_tls_rehearse()) || ob_fail_exhausted(&failure);
    ob_store_service *service = has_room ? ob_service_new(&options, folder, &host, &failure) : NULL;
    if (service == NULL) {
        ob_log("the tensor store could not start: %s", failure.message);
        return NULL;
    }
    if (options.directory == NULL)
        ob_log("the tensor store has started without --store-dir, so its tensors end with the server");
    apply_settings(service);
    return service;
}

/* Whatever ends the server, or all of its processes at once, this one saves first. */
static void watch_for_the_end(void)
{
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGTERM);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGHUP);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, 0);
    add_client(OB_CHILD_CHANNEL_FD, &(ob_key_identity){0});
    int signals = signalfd(-1, &endings, SFD_CLOEXEC);
    if (signals >= 0)
        add_client(signals, &(ob_key_identity){0});
    else
        ob_log("the tensor store could not start: %s; raise the server's limits", strerror(errno));
}

void ob_child_serve_store(void)
{
    prctl(PR_SET_NAME, "outboard-store");
    ob_store_service *service = start_service();
    if (service != NULL)
        watch_for_the_end();
    if (count_clients() < FIRST_CLIENT)
        _exit(EXIT_FAILURE);
    int64_t next_housekeeping = 0;
    do {
        if (ob_now() >= next_housekeeping) {
            do_housekeeping(service);
            next_housekeeping = ob_now() + HOUSEKEEPING_INTERVAL;
        }
        ob_fd_poll(wait_at(0), count_clients(), next_housekeeping);
        for (size_t i = count_clients(); i-- > FIRST_CLIENT;) {
            if (wait_at(i)->revents != 0 && !take_socket(service, client_at(i), wait_at(i)))
                remove_client(i);
        }
    } while (wait_at(SIGNALS)->revents == 0 && (wait_at(SUPERVISOR)->revents == 0 || take_note(service)));
    /* Clients behind a relay learn of the end only so. */
    ob_store_report report = {OB_NOTE_STOPPED, .has_saved_all = ob_service_finish(service)};
    ob_fd_send_note(OB_CHILD_CHANNEL_FD, &report, sizeof report, -1);
    _exit(EXIT_SUCCESS);
}
