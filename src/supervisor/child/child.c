#include "supervisor/child/child.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/thread.h"
#include "link/admit.h"
#include "server/core/worker_config.h"
#include "server/handover/feed.h"
#include "supervisor/process/confine.h"
#include "supervisor/process/spawn.h"

static int lost_fd;
static void (*_Atomic tell_eviction)(const char *why);

void ob_child_on_eviction(void (*tell)(const char *why))
{
    tell_eviction = tell;
}

static void note_loss(void *unused, ob_link_event event, const char *why)
{
    (void)unused, (void)why;
    if (event == OB_LINK_LOST)
        eventfd_write(lost_fd, 1);
    else
        ob_own_account->cut_at = event == OB_LINK_CUT ? ob_now() : 0;
}

static int receive_socket(ob_handover *handover)
{
    int socket;
    ob_fd_receive_note(OB_CHILD_CHANNEL_FD, handover, sizeof *handover, &socket);
    return socket;
}

static void *adopt_sockets_until_lost(void *link)
{
    enum { LOST, CHANNEL };
    struct pollfd waits[] = {[LOST] = {lost_fd, POLLIN, 0}, [CHANNEL] = {OB_CHILD_CHANNEL_FD, POLLIN, 0}};
    while (ob_fd_poll(waits, OB_COUNT(waits), OB_NO_DEADLINE) > 0 && waits[LOST].revents == 0 &&
           waits[CHANNEL].revents == POLLIN) {
        ob_handover handover;
        int socket = receive_socket(&handover);
        if (socket >= 0 && handover.lane == OB_LANE_OF_FEED)
            ob_feed_accept(socket, handover.scheme, &handover.secret, &handover.settings);
        else if (socket >= 0)
            ob_link_adopt(link, socket, handover.lane, &handover.secret);
        explicit_bzero(&handover, sizeof handover);
    }
    if (tell_eviction != NULL && ob_own_account->end_reason[0] != '\0')
        tell_eviction(ob_own_account->end_reason);
    ob_link_shutdown(link); /* if the server is stopping, a client behind a relay learns it only so */
    int64_t latest = ob_now() + OB_STORING_GRACE_MS * OB_MILLISECOND;
    do
        ob_fd_poll(NULL, 0, ob_now() + OB_WORKER_GRACE_MS * OB_MILLISECOND);
    while (ob_own_account->is_storing && ob_now() < latest);
    _exit(EXIT_SUCCESS);
}

static _Noreturn void give_up(const char *why)
{
    ob_log("a worker could not open its session: %s", why);
    _exit(EXIT_FAILURE);
}

static _Noreturn void give_up_on_channel(void)
{
    if (errno == 0 || errno == EAGAIN) /* the server has closed it */
        _exit(EXIT_SUCCESS);
    give_up(errno == EBADF || errno == ENOTSOCK ? "only `outboard serve` can start one" : strerror(errno));
}

/* The driver is not started: `cuInit` reads the client's variables, and takes addresses that must be in its window. */
void ob_child_warm_up(const char *driver_path)
{
    enum { LINKS_WITH_ONE_THREAD = 3 };
    dlopen(driver_path, RTLD_NOW | RTLD_LOCAL);
    /* A thread that the driver has made by now would escape confinement. */
    struct stat threads;
    if (stat("/proc/self/task", &threads) == 0 && threads.st_nlink > LINKS_WITH_ONE_THREAD) {
        execl("/proc/self/exe", "outboard", "worker", OB_ROLE_CUDA, driver_path, NULL);
        _exit(EXIT_FAILURE);
    }
}

static bool set_drivers_variables(const ob_worker_config *config)
{
    char names[OB_MAX_GPUS * OB_GPU_NAME_SIZE];
    for (size_t i = 0, used = 0; i < config->gpus.count; i++)
        used +=
            (size_t)snprintf(names + used, sizeof names - used, "%s%s", i > 0 ? "," : "", config->gpus.gpus[i].name);
    return (config->gpus.count == 0 || setenv("CUDA_VISIBLE_DEVICES", names, 1) == 0) &&
           setenv("CUDA_CACHE_PATH", config->jit_cache[0] != '\0' ? config->jit_cache : "/dev/null", 1) == 0;
}

/* Before there is a second thread. */
static void accept_config(void)
{
    errno = 0;
    if (!ob_worker_config_receive(OB_CHILD_CHANNEL_FD))
        give_up_on_channel();
    prctl(PR_SET_NAME, "outboard-worker");
    const ob_worker_config *config = ob_worker_config_get();
    if (config->logs_json)
        ob_log_as_json((ob_log_fields){.key = config->key_name, .session = config->session});
    ob_error error;
    if (!set_drivers_variables(config))
        give_up("out of memory");
    if (!config->is_unconfined && ob_confine(config, &error) != OB_OK)
        give_up(error.message);
}

static ob_link *accept_link(void)
{
    ob_handover first;
    ob_fd_poll(&(struct pollfd){.fd = OB_CHILD_CHANNEL_FD, .events = POLLIN}, 1, OB_NO_DEADLINE);
    errno = 0;
    int socket = receive_socket(&first);
    if (socket < 0 || fcntl(OB_CHILD_CHANNEL_FD, F_SETFD, FD_CLOEXEC) != 0)
        give_up_on_channel();

    lost_fd = eventfd(0, EFD_CLOEXEC);
    ob_link *link = ob_link_accept(socket, first.scheme, &first.secret, &first.settings);
    explicit_bzero(&first, sizeof first);
    if (link == NULL || lost_fd < 0 || !ob_thread_start("ob-handover", adopt_sockets_until_lost, link))
        give_up("out of memory, threads or descriptors");
    ob_link_hold(link); /* for that thread, which outlives a close */
    ob_link_observe(link, note_loss, NULL);
    return link;
}

ob_link *ob_child_open_link(void)
{
    accept_config();
    return accept_link();
}

void ob_child_serve_status(void)
{
    accept_config();
    size_t size = 0;
    int file;
    ob_fd_poll(&(struct pollfd){.fd = OB_CHILD_CHANNEL_FD, .events = POLLIN}, 1, OB_NO_DEADLINE);
    ob_fd_receive_note(OB_CHILD_CHANNEL_FD, &size, sizeof size, &file);
    void *text = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    if (text == MAP_FAILED)
        give_up("out of memory or descriptors");
    ob_link *link = accept_link();
    /* The client closes the link when it has all, however long its handshake takes. */
    if (ob_link_send(link, &(struct iovec){text, size}, 1) == OB_OK)
        ob_link_receive(link, &file, 0, &size);
    _exit(EXIT_SUCCESS);
}
