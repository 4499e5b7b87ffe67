/* With several servers, each call is *routed* to one of their sessions. Its entry point, which is generated, narrows
 * the choice with each argument, opens the route, and makes the call. A handle or a device address tells its session by
 * the window that it lies in. This folder runs without the lock, and is not reached with one server. */
#pragma once

#include "client/model/device.h"
#include "client/model/visit.h"
#include "client/session/window.h"

typedef struct ob_route {
    ob_thread *thread;
    ob_session *session; /* null until an argument names one */
    bool is_mixed;       /* the arguments name two */
    ob_visit before;
} ob_route;

static inline ob_session *ob_session_of(const void *handle)
{
    return ob_window_owner(ob_handle_of(handle));
}

/* A default stream is one of the current context. */
static inline ob_session *ob_session_of_stream(const ob_thread *thread, CUstream stream)
{
    if (ob_handle_of(stream) > ob_handle_of(CU_STREAM_PER_THREAD))
        return ob_session_of(stream);
    return thread->current != NULL ? thread->current->session : NULL;
}

/* Either may be null, which is apart from nothing. */
static inline bool ob_sessions_are_apart(const ob_session *one, const ob_session *other)
{
    return one != other && one != NULL && other != NULL;
}

/* `session` may be null, which leaves the choice as it is. */
static inline void ob_route_to(ob_route *route, ob_session *session)
{
    route->is_mixed |= ob_sessions_are_apart(route->session, session);
    if (route->session == NULL)
        route->session = session;
}

void ob_route_device(ob_route *route, CUdevice device);
void ob_route_allocation(ob_route *route, CUmemGenericAllocationHandle handle);
void ob_route_addresses(ob_route *route, const CUdeviceptr *addresses, size_t count);

/* The CUmemLocation at `offset` in each element of an array, which may be null. */
void ob_route_locations(ob_route *route, const void *array, size_t size, size_t element_size, size_t offset);

/* Comes last. A kernel can run on any server; a function names its own. */
void ob_route_function(ob_route *route, const void *handle);

/* Begins the visit to the chosen session, or to that of the current context, or else to that of the first device. The
 * caller ends it, after a failure too. */
CUresult ob_route_open(ob_route *route, const char *function);

/* For an open route: see kernel/library.h. */
CUresult ob_route_library_copy(ob_thread *thread, CUlibrary *handle);
CUresult ob_route_kernel_copy(ob_thread *thread, CUkernel *handle);

/* For a question about two GPUs that are on different servers. */
CUresult ob_answer_no(int *answer);
