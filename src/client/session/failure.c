#include "client/session/failure.h"

/* A thread's failure is the result, under the poster's id plus one. */
static uint64_t pack(const ob_thread *poster, CUresult result)
{
    return (poster != NULL ? (uint64_t)poster->id + 1 : 0) << 32 | (uint32_t)result;
}

bool ob_failure_announce(const ob_session *session, ob_thread *poster, CUresult result)
{
    unsigned number = session->number;
    uint64_t failure = pack(poster, result);
    ob_thread *thread;
    for (uint32_t id = 0; (thread = ob_thread_with_id(id)) != NULL; id++)
        if (thread != poster)
            atomic_compare_exchange_strong(&thread->failures[number], &(uint64_t){0}, failure);
    if (poster == NULL)
        return true;
    /* Last, so that it takes back all the others' copies. Its own failure counts for more than another's. */
    uint64_t earlier = poster->failures[number];
    while (earlier >> 32 != failure >> 32)
        if (atomic_compare_exchange_weak(&poster->failures[number], &earlier, failure))
            return true;
    return false;
}

CUresult ob_failure_hear(ob_thread *thread)
{
    unsigned number = thread->session->number;
    uint64_t failure = atomic_exchange(&thread->failures[number], 0);
    CUresult result = (CUresult)(uint32_t)failure;
    ob_thread *other;
    for (uint32_t id = 0; failure == pack(thread, result) && (other = ob_thread_with_id(id)) != NULL; id++)
        atomic_compare_exchange_strong(&other->failures[number], &(uint64_t){failure}, 0);
    return result;
}
