#include "client/session/failure.h"

/* A thread's `failure` is the result, under the poster's id plus one. */
static uint64_t pack(const ob_thread *poster, CUresult result)
{
    return (poster != NULL ? (uint64_t)poster->id + 1 : 0) << 32 | (uint32_t)result;
}

bool ob_failure_announce(ob_thread *poster, CUresult result)
{
    uint64_t failure = pack(poster, result);
    ob_thread *thread;
    for (uint32_t id = 0; (thread = ob_thread_with_id(id)) != NULL; id++)
        if (thread != poster)
            atomic_compare_exchange_strong(&thread->failure, &(uint64_t){0}, failure);
    if (poster == NULL)
        return true;
    /* Last, so that it takes back all the others' copies. Its own failure counts for more than another's. */
    uint64_t earlier = poster->failure;
    while (earlier >> 32 != failure >> 32)
        if (atomic_compare_exchange_weak(&poster->failure, &earlier, failure))
            return true;
    return false;
}

CUresult ob_failure_hear(ob_thread *thread)
{
    uint64_t failure = atomic_exchange(&thread->failure, 0);
    CUresult result = (CUresult)(uint32_t)failure;
    ob_thread *other;
    for (uint32_t id = 0; failure == pack(thread, result) && (other = ob_thread_with_id(id)) != NULL; id++)
        atomic_compare_exchange_strong(&other->failure, &(uint64_t){failure}, 0);
    return result;
}
