#include "job/job.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "job/environment.h"
#include "job/job_socket.h"
#include "job/standby.h"

_Static_assert((int)OB_SERVICE_CUDA == OB_REQUEST_CUDA && (int)OB_SERVICE_NVML == OB_REQUEST_NVML,
               "a service is a request");

/* Replaces what is at `counters`, unless that is null. Without a file the memory is private. */
static ob_job_counters *map_counters(ob_job_counters *counters, int fd)
{
    int flags = (fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS) | (counters != NULL ? MAP_FIXED : 0);
    void *mapped = mmap(counters, sizeof *counters, PROT_READ | PROT_WRITE, flags, fd, 0);
    return mapped != MAP_FAILED ? mapped : NULL;
}

/* Returns the counters' file, or -1 when no monitor listens, as for a daemon that has outlived its job. */
static int enrol(const ob_pass *pass)
{
    const char *job = ob_environment_get(OB_ENV_JOB);
    int monitor = job != NULL ? ob_job_socket_connect(job) : -1;
    if (monitor < 0)
        return -1;
    ob_job_note note = {.kind = OB_JOB_ENROL, .pass = *pass};
    int fd = ob_fd_above_stdio(memfd_create("outboard-counters", MFD_CLOEXEC));
    if (fd >= 0 &&
        (ftruncate(fd, sizeof(ob_job_counters)) != 0 || fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0 ||
         !ob_job_socket_send(monitor, &note, fd))) {
        close(fd);
        fd = -1;
    }
    close(monitor);
    return fd;
}

/* The loss of a link is for the call that fails to report. */
static void report_cuts(void *link, ob_link_event event, const char *why)
{
    ob_address_text server = ob_address_format(ob_link_peer(link));
    if (event == OB_LINK_CUT)
        ob_log("the connection to %s dropped (%s); calls wait until it is back", server.text, why);
    else if (event == OB_LINK_RESUMED)
        ob_log("the connection to %s is back; nothing was lost", server.text);
}

ob_status ob_job_join(ob_service service, ob_job_connection *connection, ob_error *error)
{
    ob_pass pass;
    ob_link *link;
    ob_status status = ob_dial_from_environment((ob_request)service, &link, &pass, error);
    if (status == OB_UNREACHABLE && ob_standbys_stand_in((ob_request)service, &link, &pass)) {
        status = OB_OK;
        if (service == OB_SERVICE_CUDA)
            ob_log("starting on the standby at %s, since the server is away", ob_address_format(&pass.server).text);
    }
    if (status == OB_OK)
        status = ob_job_adopt(link, &pass, connection, error);
    if (status == OB_OK && service == OB_SERVICE_CUDA) /* a process that also uses NVML would hear everything twice */
        ob_job_report_cuts(connection);
    return status;
}

void ob_job_report_cuts(const ob_job_connection *connection)
{
    ob_link_observe(connection->link, report_cuts, connection->link);
}

ob_status ob_job_adopt(ob_link *link, const ob_pass *pass, ob_job_connection *connection, ob_error *error)
{
    ob_job_connection joined = {.link = link, .watch_fd = enrol(pass)};
    joined.counters = map_counters(NULL, joined.watch_fd);
    if (joined.counters == NULL) {
        if (joined.watch_fd >= 0)
            close(joined.watch_fd);
        ob_link_close(joined.link);
        return ob_error_set(error, OB_NO_MEMORY, "this process is out of memory; raise its limit");
    }
    snprintf(joined.server, sizeof joined.server, "%s", ob_address_format(&pass->server).text);
    *connection = joined;
    return OB_OK;
}

void ob_job_announce_end(const ob_job_connection *connection)
{
    const char *job = ob_environment_get(OB_ENV_JOB);
    if (job != NULL && connection->link != NULL && connection->watch_fd >= 0 &&
        ob_now() - connection->counters->connected_at > OB_JOB_NOTABLE_LOSS)
        ob_job_socket_announce_end(job);
}

void ob_job_leave(ob_job_connection *connection)
{
    if (connection->watch_fd >= 0)
        close(connection->watch_fd);
    munmap(connection->counters, sizeof *connection->counters);
    ob_link_close(connection->link);
    *connection = (ob_job_connection){0};
}

void ob_job_abandon(ob_job_connection *connection)
{
    if (connection->link == NULL)
        return;
    ob_link_abandon(connection->link);
    if (connection->watch_fd >= 0) {
        map_counters(connection->counters, -1); /* the child's calls are not the parent's */
        close(connection->watch_fd);
        connection->watch_fd = -1;
    }
}
