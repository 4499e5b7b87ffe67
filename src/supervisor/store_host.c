#include "supervisor/store_host.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/quantity.h"
#include "supervisor/cache/cache_folder.h"
#include "supervisor/child/store_notes.h"
#include "supervisor/process/spawn.h"

enum { REVIEW_MICROSECONDS = 250000 };
#define STOP_PATIENCE (2 * OB_SECOND)
#define KEY_RECORDS_SIZE (OB_STORE_KEY_RECORDS * sizeof(ob_key_record))

/* A key's usual limit is a quarter of the memory, and of the disk, where its files may take four times as much. */
enum { USUAL_PART_OF_MEMORY = 4, USUAL_PART_OF_DISK = 16 };

typedef struct client {
    LIST_ENTRY(client) entry;
    ob_session session;
    struct event *left;
} client;

typedef struct ob_store_host {
    ob_store_setup setup;
    uint64_t usual_key_limit;
    int folder;
    int key_records_fd;
    const ob_key_record *key_records; /* the process writes there, so nothing in them can be trusted */
    bool has_lost;

    pid_t process; /* 0 when none is running */
    int channel;
    struct event *heard, *review;
    ob_settings_note settings; /* as it was last told */
    bool has_stopped;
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

static bool identify(const ob_principal *principal, ob_key_identity *identity)
{
    *identity = (ob_key_identity){OB_STORE_OWNER, ""};
    snprintf(identity->name, sizeof identity->name, "%s", principal->terms.name);
    return principal->is_owner || ob_principal_make_id(principal, identity->id);
}

static uint64_t limit_of(const ob_store_host *host, const ob_principal *principal)
{
    if (principal->is_owner)
        return host->setup.limit;
    return principal->terms.store != 0 ? ob_min(principal->terms.store, host->setup.limit) : host->usual_key_limit;
}

/* Unless the process has them. A key that is left out loses its tensors, so it is all of them or nothing. */
static bool send_settings(const ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    ob_settings_note settings;
    memset(&settings, 0, sizeof settings);
    settings.kind = OB_NOTE_SETTINGS;
    /* Whoever has asked the server to stop may kill it at any time from now on. */
    settings.save_within = supervisor->is_draining ? 0 : supervisor->options.store_save_within;
    for (const ob_principal *each = TAILQ_FIRST(&supervisor->principals); each != NULL;
         each = TAILQ_NEXT(each, entry)) {
        if (each->is_revoked)
            continue;
        ob_key_limit *key = &settings.keys[settings.key_count];
        if (settings.key_count++ == OB_COUNT(settings.keys) || !identify(each, &key->identity))
            return false;
        key->limit = limit_of(host, each);
    }
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c): the padding is zeroed */
    if (memcmp(&settings, &host->settings, sizeof settings) != 0 &&
        !ob_fd_send_note(host->channel, &settings, sizeof settings, -1))
        return false;
    memcpy(&host->settings, &settings, sizeof settings);
    return true;
}

static void review(evutil_socket_t fd, short events, void *supervisor)
{
    (void)fd, (void)events;
    send_settings(supervisor);
}

static void forget_process(ob_store_host *host)
{
    if (host->heard != NULL)
        event_free(host->heard);
    if (host->review != NULL)
        event_free(host->review);
    host->heard = host->review = NULL;
    close(host->channel);
    host->process = 0;
}

/* False once the process has ended. */
static bool take_report(const ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    ob_store_report report;
    int socket;
    if (!ob_store_note_peek(host->channel, &report.kind))
        return false;
    if (!ob_fd_receive_note(host->channel, &report, sizeof report, &socket))
        return true;
    host->has_stopped |= report.kind == OB_NOTE_STOPPED;
    host->has_lost |= report.kind == OB_NOTE_STOPPED && !report.has_saved_all;
    if (socket < 0)
        return true;
    if (report.kind == OB_NOTE_ROOM &&
        ob_cache_folder_give_way(&supervisor->common.cache, host->folder, report.bytes) > 0)
        ob_fd_send(socket, "", 1, 0);
    close(socket);
    return true;
}

static void report_death(const ob_store_host *host)
{
    ob_log_with((ob_log_fields){.event = "store_died"}, "the tensor store's process died; %s",
                host->folder >= 0 ? "the clients of a space that lost its last writes will be told"
                                  : "without --store-dir, its tensors are lost");
}

static void hear(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    const ob_supervisor *supervisor = argument;
    if (take_report(supervisor))
        return;
    if (supervisor->store->has_stopped)
        ob_log("the tensor store's process has stopped on a signal; the next client starts another");
    else
        report_death(supervisor->store);
    forget_process(supervisor->store);
}

/* All is hidden that is hidden from a worker, but for the snapshots. */
static bool make_config(const ob_supervisor *supervisor, ob_store_setup *setup)
{
    ob_error error;
    if (ob_worker_config_make(supervisor, TAILQ_FIRST(&supervisor->principals), &setup->config, &error) == OB_OK) {
        setup->config.own = (ob_path_list){0};
        if (setup->directory[0] == '\0' || ob_path_list_add(&setup->config.own, setup->directory, &error) == OB_OK)
            return true;
    }
    ob_log("the tensor store could not start: %s", error.message);
    return false;
}

/* Sealed, so that the process cannot shrink them under the supervisor. */
static bool make_key_records(ob_store_host *host)
{
    int fd = memfd_create("outboard-store-keys", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool is_sized = fd >= 0 && ftruncate(fd, KEY_RECORDS_SIZE) == 0 &&
                    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
    const void *key_records = is_sized ? mmap(NULL, KEY_RECORDS_SIZE, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (key_records != MAP_FAILED) {
        host->key_records = key_records;
        host->key_records_fd = fd;
    } else if (fd >= 0) {
        close(fd);
    }
    return key_records != MAP_FAILED;
}

static bool start_process(ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    if ((host->key_records == NULL && !make_key_records(host)) || !make_config(supervisor, &host->setup))
        return false;
    pid_t process = ob_spawn(OB_ROLE_STORE, supervisor->driver_path, &host->channel);
    if (process < 0)
        return false;
    host->process = process;
    host->has_stopped = false;
    host->settings.key_count = 0;
    host->heard = event_new(supervisor->loop, host->channel, EV_READ | EV_PERSIST, hear, supervisor);
    host->review = event_new(supervisor->loop, -1, EV_PERSIST, review, supervisor);
    if (host->heard != NULL && event_add(host->heard, NULL) == 0 && host->review != NULL &&
        event_add(host->review, &(struct timeval){.tv_usec = REVIEW_MICROSECONDS}) == 0 &&
        ob_fd_send_note(host->channel, "", 1, host->folder) &&
        ob_fd_send_note(host->channel, &host->setup, sizeof host->setup, -1) &&
        ob_fd_send_note(host->channel, &(ob_store_note_kind){OB_NOTE_KEY_RECORDS}, sizeof(ob_store_note_kind),
                        host->key_records_fd) &&
        send_settings(supervisor))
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
    host->setup.limit = limit != NULL ? host->setup.limit : ob_service_default_limit();
    host->usual_key_limit = ob_max(host->setup.limit / USUAL_PART_OF_MEMORY, 1);
    if (directory == NULL)
        return OB_OK;
    ob_failure failure = {0};
    if ((host->folder = ob_folder_take(directory, &failure)) < 0)
        return ob_error_set(error, OB_INVALID, "--store-dir: %s", failure.message);
    struct statvfs disk;
    if (fstatvfs(host->folder, &disk) == 0 && disk.f_blocks >= USUAL_PART_OF_DISK)
        host->usual_key_limit = ob_min(host->usual_key_limit, disk.f_blocks / USUAL_PART_OF_DISK * disk.f_frsize);
    snprintf(host->setup.directory, sizeof host->setup.directory, "%s", directory);
    if (ob_path_list_add(&supervisor->common.hidden, directory, error) != OB_OK)
        return error->status;
    start_process(supervisor); /* to load the snapshots; if it cannot, the first client hears why */
    return OB_OK;
}

static bool has_room(const ob_store_host *host, const ob_principal *principal, ob_error *error)
{
    size_t all = 0, own = 0;
    for (const client *each = LIST_FIRST(&host->clients); each != NULL; each = LIST_NEXT(each, entry), all++)
        own += each->session.principal == principal;
    if (all < OB_STORE_MAX_CLIENTS && own < OB_STORE_MAX_CLIENTS_A_KEY)
        return true;
    ob_error_set(error, OB_AGAIN, "its store is at the limit of %d clients, or %d for one key; close some",
                 OB_STORE_MAX_CLIENTS, OB_STORE_MAX_CLIENTS_A_KEY);
    return false;
}

ob_session *ob_store_host_admit(ob_supervisor *supervisor, ob_principal *principal, const ob_transcript *transcript,
                                const ob_secret *secret, ob_error *error)
{
    ob_store_host *host = supervisor->store;
    if (!has_room(host, principal, error))
        return NULL;
    ob_client_note note = {.kind = OB_NOTE_CLIENT};
    int ends[2];
    client *made = malloc(sizeof *made);
    if (made == NULL || !identify(principal, &note.identity) || (host->process == 0 && !start_process(supervisor)) ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        ob_error_set(error, OB_SYSTEM, "its store could not start (%s); raise the server's limits", strerror(errno));
        free(made);
        return NULL;
    }
    *made = (client){.session = {.principal = principal,
                                 .request = OB_REQUEST_STORE,
                                 .id = transcript->server.session,
                                 .secret = *secret,
                                 .channel = ends[0]},
                     .left = event_new(supervisor->loop, ends[0], EV_READ, note_client_left, made)};
    LIST_INSERT_HEAD(&host->clients, made, entry);
    bool is_admitted = made->left != NULL && event_add(made->left, NULL) == 0 && send_settings(supervisor) &&
                       ob_fd_send_note(host->channel, &note, sizeof note, ends[1]);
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

/* All of them, if `principal` is null. */
void ob_store_host_evict(ob_supervisor *supervisor, const ob_principal *principal)
{
    for (client *each = LIST_FIRST(&supervisor->store->clients), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        if (principal == NULL || each->session.principal == principal)
            free_client(each);
    }
}

ob_store_holding ob_store_host_measure(const ob_supervisor *supervisor, const ob_principal *principal)
{
    const ob_store_host *host = supervisor->store;
    ob_store_holding holding = {.limit = limit_of(host, principal)};
    ob_key_identity identity;
    if (host->process == 0 || !identify(principal, &identity))
        return holding;
    for (const ob_key_record *each = host->key_records; each < host->key_records + OB_STORE_KEY_RECORDS; each++) {
        if (strncmp(each->id, identity.id, sizeof each->id) == 0)
            holding.bytes = each->quota.used;
    }
    return holding;
}

/* Saving takes as long as it takes. A process with nothing to save has little time. */
static void stop_process(const ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    shutdown(host->channel, SHUT_WR);
    int64_t deadline = ob_now() + STOP_PATIENCE;
    for (bool runs = true; runs;) {
        if (ob_fd_poll(&(struct pollfd){host->channel, POLLIN, 0}, 1, deadline) != 0) {
            runs = take_report(supervisor);
        } else if (host->folder >= 0) {
            ob_log("stopping: the tensor store is saving its last writes");
            deadline = OB_NO_DEADLINE;
        } else {
            kill(host->process, SIGKILL);
            return;
        }
    }
    waitpid(host->process, NULL, 0); /* until then it holds the folder's lock */
    if (host->folder >= 0 && !host->has_stopped) {
        report_death(host);
        host->has_lost = true;
    }
}

bool ob_store_host_stop(ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    if (host == NULL)
        return true;
    ob_store_host_evict(supervisor, NULL);
    if (host->process != 0) {
        stop_process(supervisor);
        forget_process(host);
    }
    if (host->folder >= 0)
        close(host->folder);
    if (host->key_records != NULL) {
        munmap((void *)host->key_records, KEY_RECORDS_SIZE);
        close(host->key_records_fd);
    }
    bool has_saved_all = !host->has_lost;
    free(host);
    supervisor->store = NULL;
    return has_saved_all;
}
