#include "protocol/process_ids.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/table.h"

/* The host's name tells apart machines that were cloned while running. */
uint64_t ob_pid_space(void)
{
    struct {
        char boot[40], host[80];
        uint64_t pid_namespace;
    } facts = {0};
    struct stat own;
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        ob_fd_read(fd, facts.boot, sizeof facts.boot);
        close(fd);
    }
    gethostname(facts.host, sizeof facts.host);
    if (stat("/proc/self/ns/pid", &own) == 0)
        facts.pid_namespace = own.st_ino;
    return ob_hash(0, &facts, sizeof facts);
}

ob_nvml_message ob_pids_request(uint64_t *space)
{
    *space = ob_pid_space();
    return (ob_nvml_message){.name = OB_NVML_LIST_SESSIONS, .parts = {{(uint8_t *)space, sizeof *space}}};
}

static ob_nvml_session_pids session_at(ob_nvml_bytes sessions, size_t index)
{
    ob_nvml_session_pids session;
    memcpy(&session, sessions.data + index * sizeof session, sizeof session);
    return session;
}

uint32_t ob_pid_for_client(ob_nvml_bytes sessions, size_t server, uint32_t pid)
{
    for (size_t i = 0; i < sessions.size / sizeof(ob_nvml_session_pids); i++) {
        if (session_at(sessions, i).worker == pid)
            return session_at(sessions, i).client;
    }
    return pid != 0 && pid < OB_SERVER_PID_STEP ? (uint32_t)(server + 1) * OB_SERVER_PID_STEP + pid : pid;
}

uint32_t ob_pid_for_server(ob_nvml_bytes sessions, size_t server, uint32_t pid)
{
    for (size_t i = 0; i < sessions.size / sizeof(ob_nvml_session_pids); i++) {
        if (session_at(sessions, i).client == pid)
            return session_at(sessions, i).worker;
    }
    return pid / OB_SERVER_PID_STEP == server + 1 ? pid % OB_SERVER_PID_STEP : 0;
}
