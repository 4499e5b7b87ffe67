/* The service inside another program. Its one key is the owner's. */
#include <string.h>

#include "base/sized.h"
#include "store/service/client.h"

static void on_accept(void *service, ob_endpoint *endpoint)
{
    ob_service_admit(service, endpoint, &(ob_key_identity){OB_STORE_OWNER, OB_STORE_OWNER}, -1);
}

static bool start_listening(ob_store_service *service, const ob_store_service_options *options, ob_failure *failure)
{
    const char *address = options->address != NULL ? options->address : "127.0.0.1:0";
    if (!ob_address_parse(address, 0, &service->address))
        return ob_fail(failure, OB_STORE_INVALID, "\"%.100s\" is not an address; write HOST:PORT or [IPV6]:PORT",
                       address);
    ob_key key;
    ob_error error;
    ob_store_listener *listener = ob_key_load_given(options->key, options->key_file, &key, &error) == OB_OK
                                      ? ob_handshake_listen(&service->address, &key, on_accept, service, &error)
                                      : NULL;
    explicit_bzero(&key.secret, sizeof key.secret);
    if (listener == NULL)
        return ob_fail(failure,
                       error.status == OB_INVALID || error.status == OB_DENIED ? OB_STORE_INVALID : OB_STORE_SYSTEM,
                       "%s", error.message);
    service->address_text = ob_address_format(&service->address);
    pthread_mutex_lock(&service->lock);
    service->listener = listener;
    pthread_mutex_unlock(&service->lock);
    return true;
}

ob_store_result ob_store_service_start(const ob_store_service_options *given, ob_store_service **service)
{
    if (service == NULL)
        return ob_failure_report(&(ob_failure){OB_STORE_INVALID, "ob_store_service_start was given a null pointer"});
    ob_failure failure = {0};
    ob_store_service_options options;
    ob_store_service *made = NULL;
    if (ob_struct_import(&options, sizeof options, OB_SIZE_THROUGH(ob_store_service_options, context), given,
                         "ob_store_service_options", &failure) &&
        ((uint64_t)options.save_within_ms <= INT32_MAX ||
         ob_fail(&failure, OB_STORE_INVALID, "save_within_ms is negative, or over 24 days")))
        made = ob_service_new(&options, -1, NULL, &failure);
    if (made != NULL && start_listening(made, &options, &failure))
        *service = made;
    else
        ob_store_service_destroy(made);
    return ob_failure_report(&failure);
}

static ob_store_result await(ob_store_service *service, int timeout_ms, bool until_ready)
{
    if (service == NULL)
        return ob_failure_report(&(ob_failure){OB_STORE_INVALID, "the service is null"});
    int64_t deadline = ob_deadline_after(timeout_ms);
    ob_failure failure = {0};
    pthread_mutex_lock(&service->lock);
    bool is_late = false, is_over;
    while (!(is_over = service->is_shut_down || (until_ready && service->loaders == 0)) && !is_late)
        is_late = !ob_cond_wait_until(&service->changed, &service->lock, deadline);
    if (until_ready && service->is_shut_down)
        ob_fail(&failure, OB_STORE_CLOSED, "the service has been shut down");
    else if (until_ready && service->loaders == 0)
        failure = service->damage;
    pthread_mutex_unlock(&service->lock);
    return is_over ? ob_failure_report(&failure) : timeout_ms == OB_NO_WAIT ? OB_STORE_AGAIN : OB_STORE_TIMED_OUT;
}

ob_store_result ob_store_service_wait_ready(ob_store_service *service, int timeout_ms)
{
    return await(service, timeout_ms, true);
}

ob_store_result ob_store_service_wait(ob_store_service *service, int timeout_ms)
{
    return await(service, timeout_ms, false);
}

const char *ob_store_service_address(const ob_store_service *service)
{
    return service->address_text.text;
}

int ob_store_service_port(const ob_store_service *service)
{
    return service->address.port;
}

ob_store_result ob_store_request_answer(ob_store_request *request, const ob_tensor *value)
{
    ob_failure failure = {0};
    size_t size = ob_tensor_size(value);
    if (request == NULL || !request->may_answer || size == SIZE_MAX || (value->data == NULL && size > 0) ||
        (value->device.type > OB_DEVICE_CPU && value->device.type != OB_DEVICE_CUDA_HOST)) {
        ob_fail(&failure, OB_STORE_INVALID, "only a get or prefetch is answered, with a valid tensor in host memory");
        return ob_failure_report(&failure);
    }
    ob_memory_account *account = &request->client->space->account;
    ob_block_free(account, &request->answer);
    request->spec = ob_spec_of(value);
    if (!ob_block_make(account, size, false, &request->answer, &failure))
        request->client->failure = failure;
    else if (size > 0)
        memcpy(request->answer.bytes, value->data, size);
    return ob_failure_report(&failure);
}

ob_store_result ob_store_request_fail(ob_store_request *request, ob_store_result result, const char *message)
{
    if (request != NULL && result != OB_STORE_OK && result != OB_STORE_PASS)
        ob_fail(&request->client->failure, result, "%s", message != NULL ? message : "the service's handler refused");
    return result;
}

const char *ob_store_request_space(const ob_store_request *request)
{
    return request->client->space_name;
}
