#include "client/model/host_call.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/table.h"
#include "base/thread.h"
#include "client/session/tickets.h"

typedef struct ob_host_request {
    struct ob_host_request *next;
    ob_host_call call;
    CUresult status;
    uint32_t serial;
} request;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table calls;
static uint64_t last_id;

static bool counts_as_pending(const ob_host_call *call)
{
    return call->bytes == NULL && !call->lasting;
}

/* In this order, so that the difference of the counts is never too low. */
static void uncount(const ob_host_call *call)
{
    call->session->model->unheld_functions -= call->returned != 0;
    call->session->model->host_functions_pending -= counts_as_pending(call);
}

bool ob_host_calls_may_hold(const ob_model *model)
{
    unsigned pending = model->host_functions_pending;
    return pending > model->unheld_functions;
}

static bool has_request(void *model)
{
    return ((ob_model *)model)->host_requests.first != NULL;
}

static void run(const request *asked)
{
    const ob_host_call *call = &asked->call;
    ob_host_delays *delays = call->session->model->host_requests.delays;
    if (call->bytes == NULL && (call->function != NULL || call->callback != NULL))
        ob_host_delays_note_arrival(delays, call->lasting ? 0 : call->queued_at,
                                    call->function != NULL ? (uintptr_t)call->function : (uintptr_t)call->callback);
    if (call->function != NULL)
        call->function(call->data);
    if (call->callback != NULL)
        call->callback(call->stream, asked->status, call->data);
    call->session->connection.counters->stream_round_trips += asked->serial != 0;
    uncount(call);
    if (call->bytes != NULL)
        call->session->hooks->scan_upload(call->session, call->bytes, call->size);
    call->session->hooks->publish(call->session, false);
    if (call->returned != 0)
        ob_ticket_close(call->returned);
    if (asked->serial != 0)
        ob_session_send(call->session, OB_MESSAGE_HOST_DONE, asked->serial, call->bytes, call->size);
    if (call->owns_data)
        free(call->data);
}

static void *run_requests(void *argument)
{
    ob_model *model = argument;
    for (;;) {
        ob_doorbell_wait(&model->host_requests.arrived, has_request, model);
        pthread_mutex_lock(&lock);
        request *asked = model->host_requests.first;
        model->host_requests.first = asked->next;
        pthread_mutex_unlock(&lock);
        run(asked);
        free(asked);
        for (int64_t patience; (patience = ob_host_delays_settle(model->host_requests.delays)) > 0;)
            if (ob_doorbell_sleep(&model->host_requests.arrived, has_request, model, patience))
                break;
    }
    return NULL;
}

static bool start_runner(ob_session *session)
{
    ob_model *model = session->model;
    if (model->host_requests.delays == NULL)
        model->host_requests.delays = ob_host_delays_create(session);
    return model->host_requests.delays != NULL && ob_thread_start("ob-host-calls", run_requests, model);
}

CUresult ob_host_call_add(const ob_thread *thread, const ob_host_call *call, uint64_t *id)
{
    ob_model *model = ob_model_of(thread);
    ob_host_call *kept = malloc(sizeof *kept);
    if (kept == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *kept = *call;
    kept->session = thread->session;
    kept->queued_at = ob_now();
    pthread_mutex_lock(&lock);
    model->host_requests.has_runner = model->host_requests.has_runner || start_runner(thread->session);
    *id = ++last_id;
    bool added = model->host_requests.has_runner && ob_table_put(&calls, *id, kept);
    pthread_mutex_unlock(&lock);
    if (!added) {
        free(kept);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (counts_as_pending(call) && model->host_functions_pending == 0)
        ob_host_delays_restart(model->host_requests.delays);
    model->host_functions_pending += counts_as_pending(call);
    model->unheld_functions += call->returned != 0;
    return CUDA_SUCCESS;
}

void ob_host_call_remove(uint64_t id)
{
    pthread_mutex_lock(&lock);
    ob_host_call *call = ob_table_get(&calls, id);
    ob_table_remove(&calls, id);
    pthread_mutex_unlock(&lock);
    if (call != NULL)
        uncount(call);
    if (call != NULL && call->owns_data)
        free(call->data);
    free(call);
}

ob_status ob_host_call_receive(ob_session *session, const ob_notice *notice)
{
    ob_model *model = session->model;
    request *asked = malloc(sizeof *asked);
    if (asked == NULL)
        return OB_NO_MEMORY;
    pthread_mutex_lock(&lock);
    ob_host_call *call = notice->size == 0 ? ob_table_get(&calls, notice->subject) : NULL;
    bool known = call != NULL && call->session == session;
    if (known) {
        *asked = (request){.call = *call, .status = notice->code, .serial = (uint32_t)notice->detail};
        if (model->host_requests.first == NULL)
            model->host_requests.first = asked;
        else
            model->host_requests.last->next = asked;
        model->host_requests.last = asked;
    }
    if (known && !call->lasting) {
        ob_table_remove(&calls, notice->subject);
        free(call);
    }
    pthread_mutex_unlock(&lock);
    if (!known) {
        free(asked);
        return OB_INVALID;
    }
    ob_doorbell_ring(&model->host_requests.arrived);
    return OB_OK;
}
