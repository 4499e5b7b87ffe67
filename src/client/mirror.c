#include "client/mirror.h"

#include "base/log.h"
#include "client/session.h"

/* A kernel that does reach the memory faults, because the worker has nothing at its address. */
CUresult ob_mirror_share(ob_thread *thread, ob_range *range)
{
    (void)thread;
    if (ob_the_session.debug > 0)
        ob_log("the address of %zu bytes of host memory escaped in %s", range->size, ob_ops[thread->entry].name);
    return CUDA_SUCCESS;
}

void ob_mirror_publish(void)
{
}

ob_status ob_mirror_receive(ob_link *link, const ob_notice *notice)
{
    (void)link;
    (void)notice;
    return OB_INVALID;
}

void ob_mirror_explain_fault(CUresult fault)
{
    (void)fault;
}
