/* /metrics for Prometheus, and /healthz. Neither asks for a key. */
#include <event2/buffer.h>
#include <event2/http.h>
#include <inttypes.h>
#include <unistd.h>

#include "base/clock.h"
#include "supervisor/http_limiter.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

enum { MAX_HEADERS = 8192, PATIENCE_SECONDS = 10 };

#define RECHECK_INTERVAL (10 * OB_SECOND)

typedef enum figure {
    SESSIONS,
    PARKED,
    CUT,
    MEMORY,
    PARKED_MEMORY,
    LIMIT,
    HOST_MEMORY,
    HOST_LIMIT,
    STORE,
    STORE_LIMIT,
    STARTED,
    RECEIVED,
    SENT,
    FIGURES
} figure;

typedef struct metric {
    const char *name, *type, *help;
} metric;

static const metric key_metrics[FIGURES] = {
    [SESSIONS] = {"sessions", "gauge", "CUDA sessions, parked and cut ones included."},
    [PARKED] = {"sessions_parked", "gauge", "Sessions whose GPU memory is in host memory."},
    [CUT] = {"sessions_cut", "gauge", "Sessions whose client is out of reach."},
    [MEMORY] = {"gpu_memory_bytes", "gauge", "GPU memory that sessions hold, parked ones left out."},
    [PARKED_MEMORY] = {"parked_memory_bytes", "gauge", "GPU memory that parked sessions will take back."},
    [LIMIT] = {"gpu_memory_limit_bytes", "gauge", "The limit on GPU memory, for keys that have one."},
    [HOST_MEMORY] = {"host_memory_bytes", "gauge", "The server's own memory that sessions hold, parked ones included."},
    [HOST_LIMIT] = {"host_memory_limit_bytes", "gauge", "The limit on host memory, for keys that have one."},
    [STORE] = {"store_bytes", "gauge", "The tensor store's memory that the key's spaces take."},
    [STORE_LIMIT] = {"store_limit_bytes", "gauge", "The limit on the store's memory."},
    [STARTED] = {"sessions_started_total", "counter", "CUDA sessions started."},
    [RECEIVED] = {"received_bytes_total", "counter", "Bytes of messages from CUDA clients."},
    [SENT] = {"sent_bytes_total", "counter", "Bytes of messages to CUDA clients."},
};

static void measure(const ob_supervisor *supervisor, const ob_principal *principal, uint64_t figures[FIGURES])
{
    figures[LIMIT] = principal->terms.memory;
    figures[HOST_MEMORY] = ob_principal_measure_host(supervisor, principal);
    figures[HOST_LIMIT] = ob_principal_host_limit(supervisor, principal);
    ob_store_holding stored = ob_store_host_measure(supervisor, principal);
    figures[STORE] = stored.bytes;
    figures[STORE_LIMIT] = stored.limit;
    figures[STARTED] = principal->sessions_started;
    figures[RECEIVED] = principal->past_received;
    figures[SENT] = principal->past_sent;
    const ob_session *session;
    LIST_FOREACH (session, &supervisor->sessions, entry) {
        if (session->principal != principal || !ob_session_is_cuda(session))
            continue;
        bool is_parked = session->account->rest != OB_AWAKE;
        figures[SESSIONS]++;
        figures[PARKED] += is_parked;
        figures[CUT] += session->account->cut_at != 0;
        figures[is_parked ? PARKED_MEMORY : MEMORY] += session->account->memory;
        figures[RECEIVED] += session->account->received;
        figures[SENT] += session->account->sent;
    }
}

static void introduce(struct evbuffer *to, metric shown)
{
    evbuffer_add_printf(to, "# HELP outboard_%s %s\n# TYPE outboard_%s %s\n", shown.name, shown.help, shown.name,
                        shown.type);
}

static void put(struct evbuffer *to, metric shown, const char *labels, uint64_t value)
{
    introduce(to, shown);
    evbuffer_add_printf(to, "outboard_%s%s %" PRIu64 "\n", shown.name, labels, value);
}

/* A key's name holds nothing that a label would have to escape. */
static void put_keys(const ob_supervisor *supervisor, struct evbuffer *to)
{
    uint64_t figures[1 + OB_MAX_KEYS][FIGURES] = {0};
    const char *names[1 + OB_MAX_KEYS];
    size_t count = 0;
    const ob_principal *principal;
    TAILQ_FOREACH (principal, &supervisor->principals, entry) {
        if (!principal->is_refused && count < OB_COUNT(names)) {
            names[count] = principal->terms.name;
            measure(supervisor, principal, figures[count++]);
        }
    }
    for (figure which = 0; which < FIGURES; which++) {
        introduce(to, key_metrics[which]);
        for (size_t i = 0; i < count; i++) {
            if ((which != LIMIT && which != HOST_LIMIT) || figures[i][which] != 0)
                evbuffer_add_printf(to, "outboard_%s{key=\"%s\"} %" PRIu64 "\n", key_metrics[which].name, names[i],
                                    figures[i][which]);
        }
    }
}

static void answer_metrics(struct evhttp_request *request, void *argument)
{
    const ob_supervisor *supervisor = argument;
    struct evbuffer *to = evhttp_request_get_output_buffer(request);
    put(to, (metric){"build_info", "gauge", "The server's version."}, "{version=\"" OB_VERSION_STRING "\"}", 1);
    put(to, (metric){"gpus", "gauge", "GPUs served."}, "", supervisor->gpu_check.served.count);
    put(to, (metric){"draining", "gauge", "1 while the server is stopping."}, "", supervisor->is_draining);
    put(to, (metric){"key_list_broken", "gauge", "1 while the list of keys cannot be read."}, "",
        supervisor->key_list.is_broken);
    put(to, (metric){"refusals_total", "counter", "Clients refused, for a wrong key or a limit."}, "",
        supervisor->refusals);
    put(to, (metric){"worker_crashes_total", "counter", "Workers that died of a signal."}, "", supervisor->crashes);
    put_keys(supervisor, to);
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", "text/plain; version=0.0.4");
    evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

static void answer_health(struct evhttp_request *request, void *argument)
{
    ob_supervisor *supervisor = argument;
    const char *problem = supervisor->is_draining ? "draining" : !supervisor->gpu_check.passed ? "no GPU" : NULL;
    /* No client may come to a server that says it is unfit, so nothing else would try the driver again. */
    if (!supervisor->gpu_check.passed && ob_now() - supervisor->gpu_check.finished_at > RECHECK_INTERVAL)
        ob_gpu_check_start(supervisor);
    evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s\n", problem != NULL ? problem : "ok");
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", "text/plain");
    evhttp_send_reply(request, problem != NULL ? HTTP_SERVUNAVAIL : HTTP_OK, NULL, NULL);
}

bool ob_supervisor_serve_metrics(ob_supervisor *supervisor, const ob_address *address, int listener)
{
    supervisor->metrics_address = *address;
    supervisor->metrics_socket = listener;
    struct evhttp *http = supervisor->http = evhttp_new(supervisor->loop);
    struct evhttp_bound_socket *bound = http != NULL ? evhttp_accept_socket_with_handle(http, listener) : NULL;
    if (bound == NULL) {
        close(listener);
        return false;
    }
    evhttp_set_allowed_methods(http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(http, MAX_HEADERS);
    evhttp_set_max_body_size(http, 0);
    evhttp_set_timeout(http, PATIENCE_SECONDS);
    supervisor->http_limiter = ob_http_limiter_new(http, bound, (size_t)2 * MAX_HEADERS);
    return supervisor->http_limiter != NULL && evhttp_set_cb(http, "/metrics", answer_metrics, supervisor) == 0 &&
           evhttp_set_cb(http, "/healthz", answer_health, supervisor) == 0;
}
