#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/thread.h"
#include "store/service/guest.h"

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
    space->visitors += runs;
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
    service->budget.limit = options->limit != 0 ? options->limit : ob_service_default_limit();
    service->disk.save_within =
        options->save_within_ms != 0 ? options->save_within_ms * OB_MILLISECOND : OB_USUAL_SAVE_WITHIN;
    service->host = host != NULL ? *host : (ob_service_host){0};
    service->books = host != NULL ? host->books : &service->only_book;
    service->book_count = host != NULL ? host->book_count : 1;
    ob_keys_take_over(service);
    bool succeeds = getentropy(&service->id, sizeof service->id) == 0;
    if (succeeds && options->directory != NULL)
        succeeds = service->directory != NULL &&
                   (folder >= 0 || (service->folder = ob_folder_take(service->directory, failure)) >= 0);
    if (succeeds && host == NULL)
        succeeds =
            ob_service_set_keys(service, &(ob_key_limit){{OB_STORE_OWNER, OB_STORE_OWNER}, service->budget.limit}, 1);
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
    for (ob_guest *each = LIST_FIRST(&service->guests); each != NULL; each = LIST_NEXT(each, entry))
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

static unsigned most_on_duty(const ob_store_service *service, ob_duty duty)
{
    const ob_store_service_options *options = &service->options;
    return duty == OB_DUTY_SEND  ? options->send_threads
           : duty == OB_DUTY_GET ? options->get_threads
                                 : options->prefetch_threads;
}

void ob_service_begin_duty(ob_store_service *service, ob_duty duty)
{
    if (most_on_duty(service, duty) == 0)
        return;
    pthread_mutex_lock(&service->lock);
    while (service->on_duty[duty] >= most_on_duty(service, duty))
        pthread_cond_wait(&service->changed, &service->lock);
    service->on_duty[duty]++;
    pthread_mutex_unlock(&service->lock);
}

void ob_service_end_duty(ob_store_service *service, ob_duty duty)
{
    if (most_on_duty(service, duty) == 0)
        return;
    pthread_mutex_lock(&service->lock);
    service->on_duty[duty]--;
    pthread_cond_broadcast(&service->changed);
    pthread_mutex_unlock(&service->lock);
}

ob_space *ob_service_find_space(ob_store_service *service, ob_key_book *book, const char *stem, ob_failure *failure)
{
    size_t owned = 0;
    for (ob_space *each = LIST_FIRST(&service->spaces); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->purse.key != &book->budget)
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
    ob_space *space = ob_space_new(&service->budget, &book->budget, book->id, stem);
    if (space == NULL) {
        ob_fail_exhausted(failure);
        return NULL;
    }
    book->users++;
    space->service = service;
    space->is_kept = service->folder >= 0;
    space->lost_at = ob_keys_was_written(space) ? service->started_at : 0;
    LIST_INSERT_HEAD(&service->spaces, space, entry);
    return space;
}

void ob_service_free_if_unused(ob_space *space)
{
    ob_key_book *book = ob_keys_book_of(space);
    if (space->visitors > 0 || (book->budget.is_listed && (space->version > 0 || space->share_count > 0)))
        return;
    LIST_REMOVE(space, entry);
    ob_space_free(space);
    ob_keys_release(book);
}

void ob_service_release_space(ob_store_service *service, ob_space *space)
{
    pthread_mutex_lock(&service->lock);
    space->visitors--;
    ob_service_free_if_unused(space);
    pthread_mutex_unlock(&service->lock);
}

/* The same answer whether or not there is such a space. */
static ob_space *find_shared(ob_guest *guest, const char *owner_name, const char *stem)
{
    for (ob_space *each = LIST_FIRST(&guest->service->spaces); each != NULL; each = LIST_NEXT(each, entry)) {
        if (strcmp(each->stem, stem) == 0 && strcmp(each->owner_name, owner_name) == 0 && each->purse.key->is_listed &&
            ob_space_access(each, &guest->tenant) != OB_ACCESS_NONE)
            return each;
    }
    ob_fail(&guest->failure, OB_STORE_DENIED, "the key \"%s\" has shared no space \"%s\" with this key, \"%s\"",
            owner_name, guest->space_name, guest->tenant.name);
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

static void enter_space(ob_guest *guest, const char *owner_name, const char *stem)
{
    ob_store_service *service = guest->service;
    bool is_own = strcmp(owner_name, guest->tenant.name) == 0;
    pthread_mutex_lock(&service->lock);
    while (service->loaders > 0 || is_being_read(service, stem))
        pthread_cond_wait(&service->changed, &service->lock);
    ob_space *space = is_own ? ob_service_find_space(service, guest->book, stem, &guest->failure)
                             : find_shared(guest, owner_name, stem);
    if (space != NULL)
        space->visitors++;
    if (space != NULL && ob_folder_read_space(service, space, &guest->failure) &&
        (space->purse.key->is_listed ||
         ob_fail(&guest->failure, OB_STORE_DENIED, "the space's key has been revoked"))) {
        if (is_own)
            memcpy(space->owner_name, guest->tenant.name, sizeof space->owner_name);
        if (space->name[0] == '\0')
            memcpy(space->name, guest->space_name, sizeof space->name);
        guest->space = space;
    }
    pthread_mutex_unlock(&service->lock);
    if (space != NULL && guest->space == NULL)
        ob_service_release_space(service, space);
    if (guest->space == NULL)
        return;
    ob_shares_bind(service, space);
    pthread_mutex_lock(&guest->space->meeting);
    LIST_INSERT_HEAD(&guest->space->guests, guest, space_entry);
    pthread_mutex_unlock(&guest->space->meeting);
    pthread_rwlock_rdlock(&guest->space->lock);
    ob_space_check_shard(guest->space, guest->shard, &guest->failure);
    guest->answer.version = ob_space_next_version(guest->space);
    pthread_rwlock_unlock(&guest->space->lock);
    guest->answer.flags = guest->space->is_kept ? 0 : OB_TERM_MEMORY_ONLY;
    guest->answer.usage.lost_at = guest->space->lost_at;
    ob_guest_answer_limit(guest);
}

void ob_serve_hello(ob_guest *guest)
{
    const ob_head *head = &guest->connection.head;
    const ob_store_service_options *options = &guest->service->options;
    ob_failure *failure = &guest->failure;
    char stem[OB_MAX_STEM];
    guest->shard = head->terms.shard;
    guest->answer.number = guest->service->id;
    if (head->terms.number != OB_STORE_FORMAT) {
        ob_fail(failure, OB_STORE_REFUSED,
                "the server speaks version %d of the store's protocol and this client version %" PRIu64
                "; upgrade Outboard on the %s",
                OB_STORE_FORMAT, head->terms.number, head->terms.number < OB_STORE_FORMAT ? "client" : "server");
    } else if (head->count < 1 || head->count > 2 || guest->shard.index >= guest->shard.count ||
               guest->shard.count > OB_STORE_MAX_SERVERS ||
               !ob_name_check(head->items[0].name, OB_STORE_MAX_LABEL, "space", failure)) {
        ob_connection_refuse(&guest->connection);
    } else if (guest->shard.count > 1 && (options->on_send || options->on_get || options->on_prefetch)) {
        ob_fail(failure, OB_STORE_UNSUPPORTED, "a service with handlers cannot be one of several servers");
    } else if (!ob_folder_make_stem(head->items[0].name, stem)) {
        ob_fail_exhausted(failure);
    } else {
        snprintf(guest->space_name, sizeof guest->space_name, "%s", head->items[0].name);
        enter_space(guest, head->count == 2 ? head->items[1].name : guest->tenant.name, stem);
    }
}

static void leave_space(ob_guest *guest)
{
    ob_space *space = guest->space;
    pthread_mutex_lock(&space->meeting);
    LIST_REMOVE(guest, space_entry);
    pthread_mutex_unlock(&space->meeting);
    ob_service_release_space(guest->service, space);
}

static void give_notice(int notice)
{
    if (notice < 0)
        return;
    shutdown(notice, SHUT_RDWR);
    close(notice);
}

static void free_guest(ob_guest *guest)
{
    pthread_mutex_lock(&guest->service->lock);
    if (guest->book != NULL) {
        LIST_REMOVE(guest, entry);
        guest->book->guests--;
        ob_keys_release(guest->book);
    }
    pthread_mutex_unlock(&guest->service->lock);
    if (guest->space != NULL)
        leave_space(guest);
    ob_connection_close(&guest->connection);
    give_notice(guest->notice);
    if (guest->door >= 0)
        close(guest->door);
    ob_buffer_free(&guest->reply);
    ob_buffer_free(&guest->scratch);
    free(guest);
}

static void *run_guest(void *argument)
{
    ob_guest *guest = argument;
    ob_store_service *service = guest->service;
    ob_guest_serve(guest);
    free_guest(guest);
    ob_service_note_thread_left(service);
    return NULL;
}

/* False if its key has no book. */
static bool add_guest(ob_store_service *service, ob_guest *guest)
{
    pthread_mutex_lock(&service->lock);
    if ((guest->book = ob_keys_find(service, guest->tenant.id)) != NULL) {
        guest->book->users++;
        guest->book->guests++;
        guest->purse = (ob_purse){.budget = &service->budget, .key = &guest->book->budget};
        LIST_INSERT_HEAD(&service->guests, guest, entry);
    }
    pthread_mutex_unlock(&service->lock);
    return guest->book != NULL;
}

bool ob_service_admit(ob_store_service *service, ob_endpoint *endpoint, const ob_tenant *tenant, int notice)
{
    ob_guest *guest = malloc(sizeof *guest);
    if (guest != NULL) {
        *guest = (ob_guest){.service = service, .tenant = *tenant, .door = -1, .notice = notice};
        if (ob_connection_open(&guest->connection, endpoint) && add_guest(service, guest) &&
            ob_service_start_thread(service, "ob-store", run_guest, guest))
            return true;
        ob_endpoint_abort(guest->connection.endpoint); /* so that closing does not wait */
        free_guest(guest);
    } else {
        ob_endpoint_abort(endpoint);
        ob_endpoint_close(endpoint);
        give_notice(notice);
    }
    return false;
}
