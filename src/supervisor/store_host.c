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
#include "supervisor/shared_layouts.h"

enum { REVIEW_MICROSECONDS = 250000 };
#define STOP_PATIENCE (2 * OB_SECOND)
#define ENDING_THE_PROCESS                                                                                             \
    "first end its process, %d, with SIGTERM, which loses the tensors unless it has a --store-dir"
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

    pid_t process;          /* 0 when none is running */
    uint64_t process_limit; /* with which it was started */
    int channel;
    struct event *heard, *review;
    ob_settings_note settings; /* as it was last told */
    bool has_stopped;
    LIST_HEAD(, client) clients;
} ob_store_host;

static const ob_field host_fields[] = {
    OB_FIELD("has_lost", FLAG, ob_store_host, has_lost),
    OB_FIELD("process", NUMBER, ob_store_host, process),
    OB_FIELD("limit", NUMBER, ob_store_host, process_limit),
    OB_FIELD("has_stopped", FLAG, ob_store_host, has_stopped),
    {.name = NULL},
};

static const ob_field client_fields[] = {
    OB_FIELD("id", BYTES, ob_session, id),
    OB_FIELD("secret", BYTES, ob_session, secret),
    {.name = NULL},
};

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

/* Takes over `fd`. */
static bool map_key_records(ob_store_host *host, int fd, bool is_sized)
{
    const void *key_records = is_sized ? mmap(NULL, KEY_RECORDS_SIZE, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (key_records != MAP_FAILED) {
        host->key_records = key_records;
        host->key_records_fd = fd;
    } else if (fd >= 0) {
        close(fd);
    }
    return key_records != MAP_FAILED;
}

/* Sealed, so that the process cannot shrink them under the supervisor. */
static bool make_key_records(ob_store_host *host)
{
    int fd = memfd_create("outboard-store-keys", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return map_key_records(host, fd,
                           fd >= 0 && ftruncate(fd, KEY_RECORDS_SIZE) == 0 &&
                               fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
}

static bool watch_process(ob_supervisor *supervisor)
{
    ob_store_host *host = supervisor->store;
    host->heard = event_new(supervisor->loop, host->channel, EV_READ | EV_PERSIST, hear, supervisor);
    host->review = event_new(supervisor->loop, -1, EV_PERSIST, review, supervisor);
    return host->heard != NULL && event_add(host->heard, NULL) == 0 && host->review != NULL &&
           event_add(host->review, &(struct timeval){.tv_usec = REVIEW_MICROSECONDS}) == 0;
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
    host->process_limit = host->setup.limit;
    host->settings.key_count = 0;
    if (watch_process(supervisor) && ob_fd_send_note(host->channel, "", 1, host->folder) &&
        ob_fd_send_note(host->channel, &host->setup, sizeof host->setup, -1) &&
        ob_fd_send_note(host->channel, &(ob_store_note_kind){OB_NOTE_KEY_RECORDS}, sizeof(ob_store_note_kind),
                        host->key_records_fd) &&
        send_settings(supervisor))
        return true;
    forget_process(host); /* it leaves when its channel closes */
    return false;
}

/* Either may be none. */
static bool is_same_folder(int folder, const char *path)
{
    struct stat open, named;
    if (folder < 0 || path == NULL)
        return folder < 0 && path == NULL;
    return fstat(folder, &open) == 0 && stat(path, &named) == 0 && open.st_dev == named.st_dev &&
           open.st_ino == named.st_ino;
}

static ob_status inherit(ob_supervisor *supervisor, const char *directory, ob_error *error)
{
    ob_store_host *host = supervisor->store;
    yyjson_val *from = yyjson_obj_get(supervisor->options.bequest->root, "store");
    const char *change = ob_shared_layouts_find_change(supervisor->options.bequest, OB_STORE_PROCESS);
    bool keeps_folder = is_same_folder(ob_bequest_descriptor(from, "folder"), directory);
    ob_bequest_get(from, host_fields, host);
    if (host->process != 0 && change != NULL)
        return ob_error_set(error, OB_VERSION,
                            "release " OB_VERSION_STRING " cannot look after the running tensor store, because its "
                            "%.60s differs; " ENDING_THE_PROCESS,
                            change, host->process);
    if (host->process != 0 && !keeps_folder)
        return ob_error_set(error, OB_INVALID, "--store-dir cannot change under a running store; " ENDING_THE_PROCESS,
                            host->process);
    bool keeps_records = change == NULL && keeps_folder && ob_bequest_descriptor(from, "key_records") >= 0;
    if ((keeps_folder && directory != NULL && (host->folder = ob_bequest_copy_descriptor(from, "folder")) < 0) ||
        (keeps_records && !map_key_records(host, ob_bequest_copy_descriptor(from, "key_records"), true)) ||
        (host->process != 0 &&
         ((host->channel = ob_bequest_copy_descriptor(from, "channel")) < 0 || !watch_process(supervisor))))
        return ob_error_set(error, OB_SYSTEM, "the store could not be taken over (%s); raise the server's limits",
                            strerror(errno));
    return OB_OK;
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
    if (supervisor->options.bequest != NULL && inherit(supervisor, directory, error) != OB_OK)
        return error->status;
    if (directory == NULL)
        return OB_OK;
    ob_failure failure = {0};
    if (host->folder < 0 && (host->folder = ob_folder_take(directory, &failure)) < 0)
        return ob_error_set(error, OB_INVALID, "--store-dir: %s", failure.message);
    struct statvfs disk;
    if (fstatvfs(host->folder, &disk) == 0 && disk.f_blocks >= USUAL_PART_OF_DISK)
        host->usual_key_limit = ob_min(host->usual_key_limit, disk.f_blocks / USUAL_PART_OF_DISK * disk.f_frsize);
    snprintf(host->setup.directory, sizeof host->setup.directory, "%s", directory);
    if (ob_path_list_add(&supervisor->common.hidden, directory, error) != OB_OK)
        return error->status;
    if (supervisor->options.bequest == NULL)
        start_process(supervisor); /* to load the snapshots; if it cannot, the first client hears why */
    return OB_OK;
}

void ob_store_host_take_over(ob_supervisor *supervisor)
{
    const ob_store_host *host = supervisor->store;
    if (host->process == 0 && host->folder >= 0)
        start_process(supervisor);
    else if (host->process != 0 && host->process_limit != host->setup.limit)
        ob_log("warning: the tensor store keeps its limit of %s until its process starts again",
               ob_format_size(host->process_limit).text);
}

void ob_store_host_bequeath(const ob_supervisor *supervisor, ob_bequest_draft *draft)
{
    const ob_store_host *host = supervisor->store;
    yyjson_mut_val *made = yyjson_mut_obj_add_obj(draft->json.doc, draft->root, "store");
    ob_bequest_put(draft, made, host_fields, host);
    ob_bequest_put_descriptor(draft, made, "folder", host->folder);
    ob_bequest_put_descriptor(draft, made, "key_records", host->key_records != NULL ? host->key_records_fd : -1);
    ob_bequest_put_descriptor(draft, made, "channel", host->process != 0 ? host->channel : -1);
}

void ob_store_host_bequeath_clients(const ob_supervisor *supervisor, const ob_principal *principal,
                                    ob_bequest_draft *draft, yyjson_mut_val *list)
{
    const client *each;
    LIST_FOREACH (each, &supervisor->store->clients, entry) {
        if (each->session.principal != principal)
            continue;
        yyjson_mut_val *made = yyjson_mut_arr_add_obj(draft->json.doc, list);
        ob_bequest_put(draft, made, client_fields, &each->session);
        ob_bequest_put_descriptor(draft, made, "channel", each->session.channel);
    }
}

bool ob_store_host_inherit_client(ob_supervisor *supervisor, ob_principal *principal, yyjson_val *from)
{
    int channel = ob_bequest_copy_descriptor(from, "channel");
    client *made = channel >= 0 ? malloc(sizeof *made) : NULL;
    if (made == NULL)
        return false;
    *made = (client){.session = {.principal = principal, .request = OB_REQUEST_STORE, .channel = channel},
                     .left = event_new(supervisor->loop, channel, EV_READ, note_client_left, made)};
    ob_bequest_get(from, client_fields, &made->session);
    LIST_INSERT_HEAD(&supervisor->store->clients, made, entry);
    return made->left != NULL && event_add(made->left, NULL) == 0;
}

bool ob_store_host_has_clients(const ob_supervisor *supervisor)
{
    return !LIST_EMPTY(&supervisor->store->clients);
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
