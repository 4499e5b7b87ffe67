/* The service's life, and how clients come, find their space and leave. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/thread.h"
#include "store/service/client.h"

bool ob_service_start_thread(ob_store_service *service, const char *name, void *(*run)(void *), void *argument)
{
    pthread_mutex_lock(&service->lock);
    bool runs = !service->is_shut_down && ob_thread_start(name, run, argument);
    service->threads += runs;
    pthread_mutex_unlock(&service->lock);
    return runs;
}

void ob_service_note_thread_left(ob_store_service *service)
{
    pthread_mutex_lock(&service->lock);
    service->threads--;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->lock);
}

bool ob_service_start_space_thread(ob_store_service *service, ob_space *space, const char *name, void *(*run)(void *))
{
    pthread_mutex_lock(&service->lock);
    bool runs = !service->is_shut_down && ob_thread_start(name, run, space);
    service->threads += runs;
    space->references += runs;
    pthread_mutex_unlock(&service->lock);
    return runs;
}

uint64_t ob_service_default_limit(void)
{
    uint64_t memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize();
    char text[32] = "";
    FILE *file = fopen("/sys/fs/cgroup/memory.max", "re"); /* a container's own */
    if (file != NULL) {
        uint64_t allowed = fgets(text, sizeof text, file) != NULL ? strtoull(text, NULL, 10) : 0;
        memory = allowed > 0 ? ob_min(memory, allowed) : memory;
        fclose(file);
    }
    return memory / 2;
}

ob_store_service *ob_service_new(const ob_store_service_options *options, int folder, const ob_service_host *host,
                                 ob_failure *failure)
{
    ob_store_service *service = calloc(1, sizeof *service);
    if (service == NULL) {
        ob_fail_exhausted(failure);
        return NULL;
    }
    ob_cond_init(&service->changed);
    service->options = *options;
    service->directory = options->directory != NULL ? strdup(options->directory) : NULL;
    service->folder = folder;
    service->started_at = time(NULL);
    service->quota.limit = options->limit != 0 ? options->limit : ob_service_default_limit();
    service->disk.save_within =
        options->save_within_ms != 0 ? options->save_within_ms * OB_MILLISECOND : OB_USUAL_SAVE_WITHIN;
    service->host = host != NULL ? *host : (ob_service_host){0};
    service->key_records = host != NULL ? host->key_records : &service->only_key_record;
    service->key_record_count = host != NULL ? host->key_record_count : 1;
    ob_keys_take_over(service);
    bool succeeds = getentropy(&service->id, sizeof service->id) == 0;
    if (succeeds && options->directory != NULL)
        succeeds = service->directory != NULL &&
                   (folder >= 0 || (service->folder = ob_folder_take(service->directory, failure)) >= 0);
    if (succeeds && host == NULL)
        succeeds =
            ob_service_set_keys(service, &(ob_key_limit){{OB_STORE_OWNER, OB_STORE_OWNER}, service->quota.limit}, 1);
    if (succeeds)
        return service;
    ob_fail_exhausted(failure);
    ob_store_service_destroy(service);
    return NULL;
}

void ob_store_service_shutdown(ob_store_service *service)
{
    if (service == NULL)
        return;
    pthread_mutex_lock(&service->lock);
    service->is_shut_down = true;
    for (ob_client *each = LIST_FIRST(&service->clients); each != NULL; each = LIST_NEXT(each, entry))
        ob_endpoint_shutdown(each->connection.endpoint);
    ob_store_listener *listener = service->listener;
    service->listener = NULL;
    service->threads++; /* keeps the service while the listener stops, whose thread may want the lock */
    pthread_mutex_unlock(&service->lock);
    ob_handshake_stop(listener);
    ob_service_note_thread_left(service);
}

void ob_service_await_threads(ob_store_service *service)
{
    pthread_mutex_lock(&service->lock);
    while (service->threads > 0)
        pthread_cond_wait(&service->changed, &service->lock);
    pthread_mutex_unlock(&service->lock);
}

bool ob_service_finish(ob_store_service *service)
{
    ob_store_service_shutdown(service);
    ob_service_await_threads(service);
    return !service->disk.has_lost;
}

void ob_store_service_destroy(ob_store_service *service)
{
    if (service == NULL)
        return;
    ob_service_finish(service);
    for (ob_space *each = LIST_FIRST(&service->spaces), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        ob_space_free(each);
    }
    if (service->folder >= 0)
        close(service->folder);
    free(service->directory);
    free(service);
}

static unsigned slot_limit(const ob_store_service *service, ob_request_class request_class)
{
    const ob_store_service_options *options = &service->options;
    return request_class == OB_CLASS_SEND  ? options->send_threads
           : request_class == OB_CLASS_GET ? options->get_threads
                                           : options->prefetch_threads;
}

void ob_service_acquire_slot(ob_store_service *service, ob_request_class request_class)
{
    if (slot_limit(service, request_class) == 0)
        return;
    pthread_mutex_lock(&service->lock);
    while (service->busy_slots[request_class] >= slot_limit(service, request_class))
        pthread_cond_wait(&service->changed, &service->lock);
    service->busy_slots[request_class]++;
    pthread_mutex_unlock(&service->lock);
}

void ob_service_release_slot(ob_store_service *service, ob_request_class request_class)
{
    if (slot_limit(service, request_class) == 0)
        return;
    pthread_mutex_lock(&service->lock);
    service->busy_slots[request_class]--;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->lock);
}

ob_space *ob_service_find_space(ob_store_service *service, ob_key_record *key_record, const char *stem,
                                ob_failure *failure)
{
    size_t owned = 0;
    for (ob_space *each = LIST_FIRST(&service->spaces); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->account.key != &key_record->quota)
            continue;
        if (strcmp(each->stem, stem) == 0)
            return each;
        owned++;
    }
    if (owned >= OB_MAX_SPACES_A_KEY) {
        ob_fail(failure, OB_STORE_INVALID, "this key is at the limit of %d spaces; use one of them",
                OB_MAX_SPACES_A_KEY);
        return NULL;
    }
    ob_space *space = ob_space_new(&service->quota, &key_record->quota, key_record->id, stem);
    if (space == NULL) {
        ob_fail_exhausted(failure);
        return NULL;
    }
    key_record->users++;
    space->service = service;
    space->is_persistent = service->folder >= 0;
    space->lost_at = ob_keys_was_written(space) ? service->started_at : 0;
    LIST_INSERT_HEAD(&service->spaces, space, entry);
    return space;
}

void ob_service_free_if_unused(ob_space *space)
{
    ob_key_record *key_record = ob_keys_record_of(space);
    if (space->references > 0 || (key_record->quota.is_listed && (space->version > 0 || space->share_count > 0)))
        return;
    LIST_REMOVE(space, entry);
    ob_space_free(space);
    ob_keys_release(key_record);
}

void ob_service_release_space(ob_store_service *service, ob_space *space)
{
    pthread_mutex_lock(&service->lock);
    space->references--;
    ob_service_free_if_unused(space);
    pthread_mutex_unlock(&service->lock);
}

/* The same answer whether or not there is such a space. */
static ob_space *find_shared(ob_client *client, const char *owner_name, const char *stem)
{
    for (ob_space *each = LIST_FIRST(&client->service->spaces); each != NULL; each = LIST_NEXT(each, entry)) {
        if (strcmp(each->stem, stem) == 0 && strcmp(each->owner_name, owner_name) == 0 &&
            each->account.key->is_listed && ob_space_access(each, &client->identity) != OB_ACCESS_NONE)
            return each;
    }
    ob_fail(&client->failure, OB_STORE_DENIED, "the key \"%s\" has shared no space \"%s\" with this key, \"%s\"",
            owner_name, client->space_name, client->identity.name);
    return NULL;
}

/* Of any key: whose a shared space is, only its files say. */
static bool is_being_read(const ob_store_service *service, const char *stem)
{
    const ob_space *each = LIST_FIRST(&service->spaces);
    while (each != NULL && !(each->is_being_read && strcmp(each->stem, stem) == 0))
        each = LIST_NEXT(each, entry);
    return each != NULL;
}

static void enter_space(ob_client *client, const char *owner_name, const char *stem)
{
    ob_store_service *service = client->service;
    bool is_own = strcmp(owner_name, client->identity.name) == 0;
    pthread_mutex_lock(&service->lock);
    while (service->loaders > 0 || is_being_read(service, stem))
        pthread_cond_wait(&service->changed, &service->lock);
    ob_space *space = is_own ? ob_service_find_space(service, client->key_record, stem, &client->failure)
                             : find_shared(client, owner_name, stem);
    if (space != NULL)
        space->references++;
    if (space != NULL && ob_folder_read_space(service, space, &client->failure) &&
        (space->account.key->is_listed ||
         ob_fail(&client->failure, OB_STORE_DENIED, "the space's key has been revoked"))) {
        if (is_own)
            memcpy(space->owner_name, client->identity.name, sizeof space->owner_name);
        if (space->name[0] == '\0')
            memcpy(space->name, client->space_name, sizeof space->name);
        client->space = space;
    }
    pthread_mutex_unlock(&service->lock);
    if (space != NULL && client->space == NULL)
        ob_service_release_space(service, space);
    if (client->space == NULL)
        return;
    ob_shares_bind(service, space);
    pthread_mutex_lock(&client->space->clients_lock);
    LIST_INSERT_HEAD(&client->space->clients, client, space_entry);
    pthread_mutex_unlock(&client->space->clients_lock);
    pthread_rwlock_rdlock(&client->space->lock);
    ob_space_check_shard(client->space, client->shard, &client->failure);
    client->answer.version = ob_space_next_version(client->space);
    pthread_rwlock_unlock(&client->space->lock);
    client->answer.flags = client->space->is_persistent ? 0 : OB_PARAM_MEMORY_ONLY;
    client->answer.usage.lost_at = client->space->lost_at;
    ob_client_answer_limit(client);
}

void ob_serve_hello(ob_client *client)
{
    const ob_header *header = &client->connection.header;
    const ob_store_service_options *options = &client->service->options;
    ob_failure *failure = &client->failure;
    char stem[OB_MAX_STEM];
    client->shard = header->params.shard;
    client->answer.number = client->service->id;
    if (header->params.number != OB_STORE_FORMAT) {
        ob_fail(failure, OB_STORE_REFUSED,
                "the server speaks version %d of the store's protocol and this client version %" PRIu64
                "; upgrade Outboard on the %s",
                OB_STORE_FORMAT, header->params.number, header->params.number < OB_STORE_FORMAT ? "client" : "server");
    } else if (header->count < 1 || header->count > 2 || client->shard.index >= client->shard.count ||
               client->shard.count > OB_STORE_MAX_SERVERS ||
               !ob_name_check(header->items[0].name, OB_STORE_MAX_LABEL, "space", failure)) {
        ob_connection_refuse(&client->connection);
    } else if (client->shard.count > 1 && (options->on_send || options->on_get || options->on_prefetch)) {
        ob_fail(failure, OB_STORE_UNSUPPORTED, "a service with handlers cannot be one of several servers");
    } else if (!ob_folder_make_stem(header->items[0].name, stem)) {
        ob_fail_exhausted(failure);
    } else {
        snprintf(client->space_name, sizeof client->space_name, "%s", header->items[0].name);
        enter_space(client, header->count == 2 ? header->items[1].name : client->identity.name, stem);
    }
}

static void leave_space(ob_client *client)
{
    ob_space *space = client->space;
    pthread_mutex_lock(&space->clients_lock);
    LIST_REMOVE(client, space_entry);
    pthread_mutex_unlock(&space->clients_lock);
    ob_service_release_space(client->service, space);
}

static void signal_exit(int exit_socket)
{
    if (exit_socket < 0)
        return;
    shutdown(exit_socket, SHUT_RDWR);
    close(exit_socket);
}

static void free_client(ob_client *client)
{
    pthread_mutex_lock(&client->service->lock);
    if (client->key_record != NULL) {
        LIST_REMOVE(client, entry);
        client->key_record->clients--;
        ob_keys_release(client->key_record);
    }
    pthread_mutex_unlock(&client->service->lock);
    if (client->space != NULL)
        leave_space(client);
    ob_connection_close(&client->connection);
    signal_exit(client->exit_socket);
    if (client->side_channel >= 0)
        close(client->side_channel);
    ob_buffer_free(&client->reply);
    ob_buffer_free(&client->scratch);
    free(client);
}

static void *run_client(void *argument)
{
    ob_client *client = argument;
    ob_store_service *service = client->service;
    ob_client_serve(client);
    free_client(client);
    ob_service_note_thread_left(service);
    return NULL;
}

/* False if its key has no key record. */
static bool add_client(ob_store_service *service, ob_client *client)
{
    pthread_mutex_lock(&service->lock);
    if ((client->key_record = ob_keys_find(service, client->identity.id)) != NULL) {
        client->key_record->users++;
        client->key_record->clients++;
        client->account = (ob_memory_account){.quota = &service->quota, .key = &client->key_record->quota};
        LIST_INSERT_HEAD(&service->clients, client, entry);
    }
    pthread_mutex_unlock(&service->lock);
    return client->key_record != NULL;
}

bool ob_service_admit(ob_store_service *service, ob_endpoint *endpoint, const ob_key_identity *identity,
                      int exit_socket)
{
    ob_client *client = malloc(sizeof *client);
    if (client != NULL) {
        *client =
            (ob_client){.service = service, .identity = *identity, .side_channel = -1, .exit_socket = exit_socket};
        if (ob_connection_open(&client->connection, endpoint) && add_client(service, client) &&
            ob_service_start_thread(service, "ob-store", run_client, client))
            return true;
        ob_endpoint_abort(client->connection.endpoint); /* so that closing does not wait */
        free_client(client);
    } else {
        ob_endpoint_abort(endpoint);
        ob_endpoint_close(endpoint);
        signal_exit(exit_socket);
    }
    return false;
}
