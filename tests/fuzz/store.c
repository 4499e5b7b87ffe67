/* The tensor store's wire, in both directions. The seeds are recorded from one program against real services. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "job/dial.h"
#include "library/library.h"
#include "library/wrap.h"
#include "link/state.h"
#include "store/client/handle.h"
#include "store/service/service.h"
#include "stub_link.h"

#define KEY "1111111111111111111111111111111111111111111111111111111111111111"

static int recording = -1;
static ob_buffer requests; /* what the client has sent to stub links */

static void keep_request(fuzz_input message)
{
    fuzz_take_part(&message, sizeof(ob_envelope));
    fuzz_append(&requests, message.bytes, message.size);
}

static fuzz_input unsent; /* of the bytes that the service is fed */
static uint64_t position;

/* With the tag that a large message has, so that its bytes may be placed. */
static void send_requests(ob_link *link)
{
    fuzz_input part = fuzz_take_part(&unsent, OB_PIECE_SIZE - sizeof(ob_envelope));
    if (part.size == 0) {
        ob_link_stop(link, "the input has ended");
        return;
    }
    ob_buffer message = {0};
    FUZZ_APPEND(&message, ob_envelope, .reply_to = position);
    fuzz_append(&message, part.bytes, part.size);
    fuzz_link_deliver(link, (fuzz_input){message.bytes, message.size},
                      ob_placing_tag(sizeof(ob_envelope), 0, position));
    position += part.size;
    ob_buffer_free(&message);
}

WRAP(ob_dial_store);
ob_status wrapped_ob_dial_store(const ob_address *server, const ob_key *key, ob_link **link, bool *was_refused,
                                ob_error *error)
{
    if (recording < 0) {
        *link = fuzz_link_new((fuzz_peer){fuzz_link_play, keep_request});
        return OB_OK;
    }
    CHECK(real_ob_dial_store(server, key, link, was_refused, error) == OB_OK);
    fuzz_link_record(*link, recording, NULL);
    return OB_OK;
}

/* On one thread, so that two servers' replies have one order. */
WRAP(ob_exchanges_each);
void wrapped_ob_exchanges_each(ob_exchange *exchanges, void (*job)(ob_exchange *exchange), bool is_long)
{
    (void)is_long;
    real_ob_exchanges_each(exchanges, job, false);
}

/* All memory must be given back. */
static bool parse_requests(fuzz_input input)
{
    ob_store_service *service =
        ob_service_new(&(ob_store_service_options){.limit = 1 << 20}, -1, NULL, &(ob_failure){0});
    unsent = input;
    position = 0;
    ob_endpoint *endpoint = ob_endpoint_wrap(fuzz_link_new((fuzz_peer){send_requests}));
    CHECK(ob_service_admit(service, endpoint, &(ob_key_identity){OB_STORE_OWNER, "tester"}, -1));
    ob_service_await_threads(service);
    ob_space *space = LIST_FIRST(&service->spaces);
    bool is_good = space != NULL && space->version > 0;
    if (space != NULL)
        ob_space_clear(space);
    CHECK(service->quota.used == 0);
    ob_store_service_destroy(service);
    return is_good;
}

static float values[4][2];
static const int64_t rows[] = {3, 0};

static ob_tensor make_table(void *data, const int64_t *chosen, uint8_t bits)
{
    return (ob_tensor){"table", data,
                       chosen,  .type = {OB_TYPE_FLOAT, bits, 1},
                       2,       .shape = {chosen != NULL ? OB_COUNT(rows) : OB_COUNT(values), 64 / bits}};
}

static bool read_into_new_memory(ob_store *store, const int64_t *chosen)
{
    ob_tensor wanted = {"table", .rows = chosen, .shape = {OB_COUNT(rows)}};
    if ((chosen != NULL ? ob_store_prefetch : ob_store_get)(store, &wanted, 1, NULL) != OB_STORE_OK)
        return false;
    fuzz_touch(wanted.data, ob_tensor_size(&wanted));
    ob_store_free(wanted.data);
    return true;
}

static bool read_tensors(ob_store *store)
{
    ob_tensor whole = make_table(values, NULL, 32), part = make_table(values, rows, 32);
    return ob_store_get(store, &whole, 1, NULL) == OB_STORE_OK &&
           ob_store_prefetch(store, &part, 1, NULL) == OB_STORE_OK && read_into_new_memory(store, NULL) &&
           read_into_new_memory(store, rows);
}

static bool describe(ob_store *store)
{
    ob_tensor *listed;
    size_t count;
    if (ob_store_describe(store, &(ob_tensor){"table"}, 1, NULL) != OB_STORE_OK ||
        ob_store_list(store, "t", &listed, &count, NULL) != OB_STORE_OK)
        return false;
    for (size_t i = 0; i < count; i++)
        CHECK(strlen(listed[i].name) > 0 && ob_tensor_size(&listed[i]) != SIZE_MAX);
    ob_store_free(listed);
    return ob_store_measure(store, &(ob_store_usage){sizeof(ob_store_usage)}) == OB_STORE_OK;
}

static bool keep_versions(ob_store *store)
{
    ob_store_pin *pin;
    ob_tensor part = make_table(values, rows, 32), whole = make_table(values, NULL, 32);
    if (ob_store_pin_newest(store, &pin) != OB_STORE_OK)
        return false;
    bool is_good = ob_store_put(store, &part, 1, NULL) == OB_STORE_OK &&
                   ob_store_remove(store, &whole.name, 1, NULL) == OB_STORE_OK &&
                   ob_store_get(store, &whole, 1, &(ob_store_call){sizeof(ob_store_call), pin}) == OB_STORE_OK;
    ob_store_pin_release(pin);
    return is_good && ob_store_wait(store, 0, 0, NULL) == OB_STORE_OK &&
           ob_store_share(store, "other", OB_ACCESS_READ) == OB_STORE_OK &&
           ob_store_snapshot(store, NULL) == OB_STORE_UNSUPPORTED;
}

static bool train(ob_store *store)
{
    ob_tensor part = make_table(values, rows, 16), whole = make_table(values, NULL, 16);
    ob_store_update update = {sizeof update, OB_UPDATE_ADAGRAD, .learning_rate = 0.1};
    ob_store_call in_round = {sizeof in_round, .flags = OB_CALL_IN_ROUND};
    return ob_store_put(store, &whole, 1, NULL) == OB_STORE_OK &&
           ob_store_send(store, &part, 1, &update, NULL) == OB_STORE_OK &&
           ob_store_join(store, (const char *[]){"alone"}, 1, 0) == OB_STORE_OK &&
           ob_store_send(store, &whole, 1, &update, &in_round) == OB_STORE_OK &&
           ob_store_barrier(store, -1, NULL) == OB_STORE_OK;
}

static bool (*const scenes[])(ob_store *store) = {read_tensors, describe, keep_versions, train};

static bool run_client(const char *servers, size_t scene)
{
    ob_store *store;
    ob_tensor table = make_table(values, NULL, 32);
    if (ob_store_open(&(ob_store_options){sizeof(ob_store_options), servers, KEY, .timeout_ms = 60000}, &store) !=
        OB_STORE_OK)
        return false;
    bool is_good = ob_store_put(store, &table, 1, NULL) == OB_STORE_OK && scenes[scene](store);
    ob_store_close(store);
    return is_good;
}

/* A byte chooses the scene, and one server or two. They share the tape that follows. */
static bool parse_replies(fuzz_input input)
{
    uint8_t choice = fuzz_take_byte(&input);
    fuzz_tape = input;
    requests.size = 0;
    return run_client(choice % 2 == 0 ? "stub" : "stub,other", choice / 2 % OB_COUNT(scenes));
}

fuzz_parser *const fuzz_parsers[] = {parse_requests, parse_replies, NULL};

static void record(uint8_t choice)
{
    ob_store_service *services[2] = {0};
    char servers[128] = "";
    for (size_t i = 0; i <= choice % 2; i++) {
        CHECK(ob_store_service_start(&(ob_store_service_options){sizeof(ob_store_service_options), .key = KEY},
                                     &services[i]) == OB_STORE_OK);
        sprintf(servers + strlen(servers), "%s%s", i > 0 ? "," : "", ob_store_service_address(services[i]));
    }
    recording = fuzz_memory_file(&choice, 1);
    CHECK(lseek(recording, 0, SEEK_END) == 1 && run_client(servers, choice / 2));
    for (size_t i = 0; i < OB_COUNT(services); i++)
        ob_store_service_destroy(services[i]);
    ob_buffer tape = fuzz_read_back(recording);
    recording = -1;
    fuzz_seed_buffer(parse_replies, &tape);
}

/* Those that only several servers, or a CUDA worker, are sent. */
static void add_rare_requests(void)
{
    static const ob_opcode opcodes[] = {OB_OPCODE_LOCK, OB_OPCODE_COMMIT, OB_OPCODE_SETTLE, OB_OPCODE_UNLOCK,
                                        OB_OPCODE_SIDE_CHANNEL};
    ob_buffer request = {0};
    for (size_t i = 0; i < OB_COUNT(opcodes); i++) {
        CHECK(ob_header_begin(&request, &(ob_params){0}, NULL));
        ob_header_seal(&request, opcodes[i], 1, 0);
        fuzz_append(&requests, request.bytes, request.size);
    }
    ob_buffer_free(&request);
}

void fuzz_make_seeds(void)
{
    for (size_t scene = 0; scene < OB_COUNT(scenes); scene++) {
        record(2 * scene + 1);
        record(2 * scene);
        add_rare_requests();
        fuzz_seed_buffer(parse_requests, &requests);
    }
}
