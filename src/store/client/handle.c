/* Opening and closing a handle. */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/sized.h"
#include "job/servers.h"
#include "store/client/handle.h"
#include "store/handshake.h"

#define ENV_STORE "OUTBOARD_STORE"

static unsigned fork_depth; /* changed only in a new child, which has one thread */

static void note_fork(void)
{
    fork_depth++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

bool ob_store_is_inherited(const ob_store *store)
{
    return store->fork_depth != fork_depth;
}

static bool parse_servers(const char *list, ob_address *addresses, uint32_t *count, ob_failure *failure)
{
    ob_error error;
    *count = 0;
    list = list != NULL ? list : ob_environment_get(ENV_STORE);
    list = list != NULL ? list : ob_environment_get(OB_ENV_SERVER);
    if (list == NULL) {
        *count = 1;
        return ob_environment_server(NULL, addresses, &error) == OB_OK ||
               ob_fail(failure, OB_STORE_INVALID, "no server is named; give its address, or set " OB_ENV_SERVER);
    }
    for (const char *at = list;; at++) {
        char text[OB_MAX_ADDRESS_TEXT];
        size_t length = strcspn(at, ",");
        if (*count == OB_STORE_MAX_SERVERS || length >= sizeof text)
            return ob_fail(failure, OB_STORE_INVALID, "an address is too long, or there are over %d servers",
                           OB_STORE_MAX_SERVERS);
        *(char *)mempcpy(text, at, length) = '\0';
        if (ob_environment_server(text, &addresses[(*count)++], &error) != OB_OK)
            return ob_fail(failure, OB_STORE_INVALID,
                           "\"%.100s\" is not a server's address; write HOST, HOST:PORT or unix:///PATH", text);
        if (*(at += length) == '\0')
            return true;
    }
}

static void take_greeting(const ob_exchange *exchange)
{
    ob_store *store = exchange->operation->store;
    const ob_params *reply = &exchange->reply;
    bool is_memory_only = (reply->flags & OB_PARAM_MEMORY_ONLY) != 0;
    store->limit += reply->usage.limit;
    store->least_version = ob_max(store->least_version, reply->version);
    struct tm parts;
    char when[32];
    if (reply->usage.lost_at == 0)
        return;
    if (gmtime_r(&(time_t){reply->usage.lost_at}, &parts) == NULL ||
        strftime(when, sizeof when, "%F %T UTC", &parts) == 0)
        when[0] = '\0';
    ob_fail(&store->loss, OB_STORE_DISK,
            is_memory_only ? "the space \"%s\" at %.150s lost its tensors when the store's process died, before %s; "
                             "the server has no --store-dir"
                           : "the space \"%s\" at %.150s may have lost its last writes: the store ended before it had "
                             "saved them, as was found at %s. Check its tensors; a snapshot ends this notice",
            exchange->operation->tensors->name, exchange->server->address.text, when);
}

static void greet(ob_operation *operation)
{
    ob_exchange one, *exchanges = ob_exchanges_make(operation, &one);
    uint32_t count = exchanges != NULL ? operation->store->server_count : 0;
    for (uint32_t i = 0; i < count; i++)
        ob_exchange_ask(&exchanges[i], OB_OPCODE_HELLO,
                        &(ob_params){.number = OB_STORE_FORMAT, .shard = exchanges[i].server->shard}, true);
    if (exchanges != NULL && ob_exchanges_settle(exchanges)) {
        for (uint32_t i = 0; i < count; i++) {
            take_greeting(&exchanges[i]);
            for (uint32_t j = 0; j < i; j++) {
                if (exchanges[i].reply.number == exchanges[j].reply.number)
                    ob_fail(&operation->failure, OB_STORE_INVALID, "%.200s and %.200s are one server; list it once",
                            exchanges[j].server->address.text, exchanges[i].server->address.text);
            }
        }
    }
    ob_exchanges_free(exchanges, &one);
}

static void destroy(ob_store *store)
{
    ob_operations_stop(store);
    for (uint32_t i = 0; i < store->server_count; i++)
        ob_endpoint_shutdown(store->servers[i].connection.endpoint); /* all first, so that their waits overlap */
    for (uint32_t i = 0; i < store->server_count; i++) {
        ob_connection_close(&store->servers[i].connection);
        ob_buffer_free(&store->servers[i].request);
    }
    for (ob_store_pin *each = LIST_FIRST(&store->pins), *next; each != NULL; each = next) {
        next = LIST_NEXT(each, entry);
        free(each);
    }
    free(store);
}

/* Under `outboard run` with several servers, each has a key of its own. */
static bool find_job_key(const ob_address_text *address, ob_key *key)
{
    ob_servers *job = malloc(sizeof *job);
    ob_error error;
    bool has_keys = job != NULL && ob_servers_read(NULL, job, &error) == OB_OK && job->count > 1 &&
                    ob_servers_load_keys(NULL, job, &error) == OB_OK;
    size_t index = 0;
    while (has_keys && index < job->count && strcmp(ob_address_format(&job->addresses[index]).text, address->text) != 0)
        index++;
    if (has_keys)
        *key = job->keys[index < job->count ? index : 0];
    if (job != NULL)
        explicit_bzero(job, sizeof *job);
    free(job);
    return has_keys;
}

/* A key for all is read once, since its file may be a pipe. */
static bool find_key(const ob_store_options *options, const ob_address_text *address, ob_key *key, bool *is_common,
                     ob_failure *failure)
{
    ob_error error;
    if (*is_common || (options->key == NULL && options->key_file == NULL && find_job_key(address, key)))
        return true;
    *is_common = true;
    return ob_key_load_given(options->key, options->key_file, key, &error) == OB_OK ||
           ob_handshake_fail(&error, false, failure);
}

static ob_store *connect_all(const ob_store_options *options, ob_failure *failure)
{
    ob_address addresses[OB_STORE_MAX_SERVERS];
    uint32_t count;
    if (!parse_servers(options->servers, addresses, &count, failure))
        return NULL;
    ob_key key;
    bool has_common_key = false;
    ob_store *store = calloc(1, sizeof *store + count * sizeof *store->servers);
    if (store == NULL) {
        ob_fail_exhausted(failure);
        return NULL;
    }
    store->fork_depth = fork_depth;
    ob_cond_init(&store->work);
    TAILQ_INIT(&store->waiting);
    int64_t deadline = ob_deadline_after(options->timeout_ms);
    for (uint32_t i = 0; store != NULL && i < count; i++) {
        ob_server *server = &store->servers[i];
        server->shard = (ob_shard){i, count};
        server->address = ob_address_format(&addresses[i]);
        TAILQ_INIT(&server->exchanges);
        if (find_key(options, &server->address, &key, &has_common_key, failure) &&
            ob_connection_open(&server->connection, ob_handshake_dial(&addresses[i], &key, deadline, failure))) {
            store->server_count++;
        } else {
            ob_fail_exhausted(failure); /* unless it has a cause already */
            destroy(store);
            store = NULL;
        }
    }
    explicit_bzero(&key.secret, sizeof key.secret);
    return store;
}

ob_store_result ob_store_open(const ob_store_options *given, ob_store **store)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    ob_operation hello = {.run = greet};
    ob_failure *failure = &hello.failure;
    ob_store_options options;
    if (store == NULL)
        ob_fail(failure, OB_STORE_INVALID, "ob_store_open was given a null pointer");
    if (store == NULL || !ob_struct_import(&options, sizeof options, OB_SIZE_THROUGH(ob_store_options, reserved), given,
                                           "ob_store_options", failure))
        return ob_failure_report(failure);
    if ((options.flags & ~(uint64_t)OB_OPEN_QUIETLY) != 0)
        return ob_failure_report(&(ob_failure){OB_STORE_INVALID, "the options have a flag that this library lacks"});
    ob_tensor names[] = {{.name = options.space != NULL ? options.space : "default"}, {.name = options.owner}};
    if (!ob_name_check(names[0].name, OB_STORE_MAX_LABEL, "space", failure) ||
        (options.owner != NULL && !ob_name_check(options.owner, OB_STORE_MAX_LABEL, "key", failure)) ||
        (hello.store = connect_all(&options, failure)) == NULL)
        return ob_failure_report(failure);
    hello.tensors = names;
    hello.count = options.owner != NULL ? 2 : 1;
    if (ob_operation_perform(&hello) != OB_STORE_OK) {
        destroy(hello.store);
        return failure->result;
    }
    if (ob_store_loss(hello.store) != NULL && !(options.flags & OB_OPEN_QUIETLY))
        ob_log("warning: %s", ob_store_loss(hello.store));
    *store = hello.store;
    return OB_STORE_OK;
}

const char *ob_store_loss(const ob_store *store)
{
    return store != NULL && store->loss.result != OB_STORE_OK ? store->loss.message : NULL;
}

void ob_store_shutdown(ob_store *store)
{
    if (store == NULL || ob_store_is_inherited(store))
        return;
    atomic_store(&store->is_shut_down, true);
    for (uint32_t i = 0; i < store->server_count; i++)
        ob_endpoint_shutdown(store->servers[i].connection.endpoint);
}

void ob_store_close(ob_store *store)
{
    if (store == NULL || ob_store_is_inherited(store))
        return;
    ob_store_shutdown(store);
    destroy(store);
}

void ob_store_free(void *memory)
{
    free(memory);
}
