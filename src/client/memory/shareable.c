#include "client/memory/shareable.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "base/table.h"
#include "base/thread.h"
#include "client/model/visit.h"
#include "generated/client_calls.h"

/* Our end of a stand-in hangs up when the last copy of the program's end is closed. */
static int hang_ups = -1; /* an epoll set of our ends, each under its session's number */
static ob_table offers;   /* by our end */

void ob_shareable_sweep(ob_thread *thread)
{
    for (struct epoll_event event; offers.count > 0 && epoll_wait(hang_ups, &event, 1, 0) == 1;) {
        int ours = (int)(uint32_t)event.data.u64;
        uint64_t offer = ob_handle_of(ob_table_get(&offers, (uint64_t)ours));
        ob_table_remove(&offers, (uint64_t)ours);
        epoll_ctl(hang_ups, EPOLL_CTL_DEL, ours, NULL); /* a forked child may hold a copy */
        close(ours);
        ob_visit before = ob_visit_begin(thread, &ob_sessions[event.data.u64 >> 32]);
        ob_visit_end(thread, before, ob_submit_obOfferWithdraw(thread, OB_POST, offer));
    }
}

static void *watch(void *unused)
{
    (void)unused;
    ob_thread *thread = ob_thread_adopt();
    struct pollfd set = {.fd = hang_ups, .events = POLLIN};
    while (thread != NULL && ob_fd_poll(&set, 1, OB_NO_DEADLINE) > 0 && set.revents == POLLIN) {
        ob_lock();
        ob_shareable_sweep(thread);
        ob_unlock();
    }
    return NULL;
}

static bool start_watching(void)
{
    if (hang_ups >= 0)
        return true;
    if ((hang_ups = ob_fd_above_stdio(epoll_create1(EPOLL_CLOEXEC))) < 0)
        return false;
    if (ob_thread_start("ob-shareable", watch, NULL))
        return true;
    close(hang_ups);
    hang_ups = -1;
    return false;
}

/* The program's end, or -1. */
static int make_stand_in(const ob_session *session, const ob_token *token)
{
    int ends[2];
    if (!start_watching() || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    int theirs = ob_fd_above_stdio(ends[0]), ours = ob_fd_above_stdio(ends[1]);
    if (theirs >= 0 && send(ours, token, sizeof *token, MSG_NOSIGNAL) == (ssize_t)sizeof *token &&
        epoll_ctl(hang_ups, EPOLL_CTL_ADD, ours,
                  &(struct epoll_event){.data.u64 = (uint64_t)session->number << 32 | (uint32_t)ours}) == 0 &&
        ob_table_put(&offers, (uint64_t)ours, ob_pointer_to(token->offer)))
        return theirs;
    close(theirs);
    close(ours);
    return -1;
}

CUresult ob_shareable_hand_out(ob_thread *thread, const ob_shareable *shareable, CUmemAllocationHandleType type,
                               void *out)
{
    ob_model_of(thread)->shares_memory = true;
    if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        memcpy(out, &shareable->fabric, sizeof shareable->fabric);
        return CUDA_SUCCESS;
    }
    int descriptor = make_stand_in(thread->session, &shareable->token);
    if (descriptor < 0) {
        ob_log("cannot make a descriptor for shared GPU memory (%s); raise `ulimit -n`", strerror(errno));
        ob_submit_obOfferWithdraw(thread, OB_POST, shareable->token.offer);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    memcpy(out, &descriptor, sizeof descriptor);
    return CUDA_SUCCESS;
}

CUresult ob_shareable_take_in(const ob_thread *thread, void *os_handle, CUmemAllocationHandleType type,
                              ob_shareable *shareable)
{
    memset(shareable, 0, sizeof *shareable);
    if (type == CU_MEM_HANDLE_TYPE_FABRIC && os_handle != NULL)
        memcpy(&shareable->fabric, os_handle, sizeof shareable->fabric);
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return os_handle != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    ssize_t size = recv((int)ob_handle_of(os_handle), shareable, sizeof *shareable, MSG_PEEK | MSG_DONTWAIT);
    return size == (ssize_t)sizeof(ob_token) ? CUDA_SUCCESS
                                             : ob_shareable_note_import(thread, CUDA_ERROR_INVALID_VALUE);
}

CUresult ob_shareable_note_import(const ob_thread *thread, CUresult result)
{
    static bool explained;
    ob_model_of(thread)->shares_memory |= result == CUDA_SUCCESS;
    if (result == CUDA_ERROR_INVALID_VALUE && !explained) {
        explained = true;
        ob_log("a shared GPU handle was refused; the process that exported it must still be running, through %s "
               "and with the same key",
               thread->session->connection.server);
    }
    return result;
}
