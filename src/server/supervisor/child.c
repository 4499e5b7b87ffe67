#include "server/supervisor/child.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "link/fd.h"
#include "link/open.h"
#include "server/supervisor/spawn.h"

#define HANDSHAKE_PATIENCE (10 * OB_SECOND)

static void *exit_after_hang_up(void *unused)
{
    (void)unused;
    ob_fd_poll(&(struct pollfd){.fd = OB_CHILD_SOCKET_FD, .events = POLLRDHUP}, 1, OB_NO_DEADLINE);
    ob_fd_poll(NULL, 0, ob_now() + OB_WORKER_GRACE_MS * OB_MILLISECOND);
    _exit(EXIT_SUCCESS);
}

static _Noreturn void give_up(const char *why)
{
    ob_log("a worker could not open its session: %s", why);
    _exit(EXIT_FAILURE);
}

ob_link *ob_child_open_link(void)
{
    /* Reading past the secret waits for the supervisor to close the channel, which it does after its verdict. */
    struct {
        ob_secret secret;
        char beyond;
    } input;
    if (ob_fd_read(OB_CHILD_CHANNEL_FD, &input, sizeof input) != (ptrdiff_t)sizeof input.secret ||
        fcntl(OB_CHILD_SOCKET_FD, F_SETFD, FD_CLOEXEC) != 0)
        give_up("only `outboard serve` can start one");
    close(OB_CHILD_CHANNEL_FD);

    ob_link *link = ob_link_open(OB_CHILD_SOCKET_FD, &input.secret, (ob_link_options){0});
    explicit_bzero(&input, sizeof input);
    if (link == NULL || !ob_thread_start("ob-hang-up", exit_after_hang_up, NULL))
        give_up("out of memory, threads or descriptors");
    if (ob_link_handshake(link, ob_now() + HANDSHAKE_PATIENCE) != OB_OK)
        give_up(ob_link_failure(link));
    return link;
}
