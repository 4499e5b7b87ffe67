/* The subscriber, which is called as each of the driver's functions begins and ends. */
#include <cupti_driver_cbid.h>

#include "client/cupti/cupti.h"
#include "client/model/context.h"

static struct CUpti_Subscriber_st {
    _Atomic(CUpti_CallbackFunc) function;
    _Atomic(void *) argument;
    _Atomic bool wants[CUPTI_DRIVER_TRACE_CBID_SIZE];
} subscriber;

bool ob_cupti_wants_callbacks(void)
{
    for (size_t id = 0; id < OB_COUNT(subscriber.wants); id++)
        if (subscriber.wants[id])
            return true;
    return false;
}

static void want_all(bool wants)
{
    for (size_t id = 0; id < OB_COUNT(subscriber.wants); id++)
        subscriber.wants[id] = wants;
    ob_cupti_update_watching();
}

CUptiResult ob_cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc function, void *argument)
{
    if (handle == NULL || function == NULL)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (!atomic_compare_exchange_strong(&subscriber.function, &(CUpti_CallbackFunc){NULL}, function))
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    subscriber.argument = argument;
    *handle = &subscriber;
    return CUPTI_SUCCESS;
}

void ob_cupti_unsubscribe(void)
{
    want_all(false);
    subscriber.function = NULL;
}

static bool is_subscribed(CUpti_SubscriberHandle handle)
{
    return handle == &subscriber && subscriber.function != NULL;
}

CUptiResult ob_cuptiUnsubscribe(CUpti_SubscriberHandle handle)
{
    if (!is_subscribed(handle))
        return CUPTI_ERROR_INVALID_PARAMETER;
    ob_cupti_unsubscribe();
    return CUPTI_SUCCESS;
}

/* PyTorch and JAX give up unless they may ask about resources, but do without the answers. */
static CUptiResult enable_other(uint32_t enable, CUpti_CallbackDomain domain)
{
    if (domain <= CUPTI_CB_DOMAIN_INVALID || domain >= CUPTI_CB_DOMAIN_SIZE)
        return CUPTI_ERROR_INVALID_PARAMETER;
    return !enable || domain == CUPTI_CB_DOMAIN_RESOURCE
               ? CUPTI_SUCCESS
               : ob_cupti_refuse("a CUPTI callback for anything but the driver's functions");
}

/* A later CUDA's numbers are for functions that the shim lacks, and that so are never called. */
CUptiResult ob_cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain,
                                   CUpti_CallbackId id)
{
    if (!is_subscribed(handle) || id == CUPTI_DRIVER_TRACE_CBID_INVALID)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API)
        return enable_other(enable, domain);
    if (id < OB_COUNT(subscriber.wants))
        subscriber.wants[id] = enable;
    ob_cupti_update_watching();
    return CUPTI_SUCCESS;
}

CUptiResult ob_cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain)
{
    if (!is_subscribed(handle))
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API)
        return enable_other(enable, domain);
    want_all(enable);
    return CUPTI_SUCCESS;
}

static const char *name_of_kernel(const ob_traced_call *call)
{
    bool is_first = call->op == OB_OP_cuLaunchKernel || call->op == OB_OP_cuLaunchCooperativeKernel;
    if (!is_first && call->op != OB_OP_cuLaunchKernelEx)
        return NULL;
    const char *name;
    return cuFuncGetName(&name, ((const CUfunction *)call->parameters)[is_first ? 0 : 1]) == CUDA_SUCCESS ? name : NULL;
}

void ob_cupti_call_back(ob_traced_call *call, CUpti_ApiCallbackSite site)
{
    CUpti_CallbackFunc function = subscriber.function;
    if (site == CUPTI_API_ENTER)
        call->observer.is_called_back = subscriber.wants[call->callback_id];
    if (function == NULL || !call->observer.is_called_back || !subscriber.wants[call->callback_id])
        return;
    const ob_context *context = ob_this_thread != NULL ? ob_this_thread->current : NULL;
    CUpti_CallbackData data = {.callbackSite = site,
                               .functionName = call->name,
                               .functionParams = call->parameters,
                               .functionReturnValue = &call->result,
                               .symbolName = name_of_kernel(call),
                               .context = context != NULL ? ob_pointer_to(context->node.id) : NULL,
                               .contextUid = context != NULL ? (uint32_t)context->facts.id : 0,
                               .correlationData = &call->observer.user_data,
                               .correlationId = call->correlation};
    function(subscriber.argument, CUPTI_CB_DOMAIN_DRIVER_API, call->callback_id, &data);
}
