#include "server/core/worker_config.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/fd.h"
#include "server/core/room.h"

static ob_worker_config config;

const ob_worker_config *ob_worker_config_get(void)
{
    return &config;
}

bool ob_worker_config_send(int channel, const ob_worker_config *sent, ob_worker_config_files files)
{
    return ob_fd_send_note(channel, "", 1, files.accounting) && ob_fd_send_note(channel, "", 1, files.locks) &&
           ob_fd_send_note(channel, sent, sizeof *sent, -1);
}

static bool receive_file(int channel, int *file)
{
    ob_fd_poll(&(struct pollfd){.fd = channel, .events = POLLIN}, 1, OB_NO_DEADLINE);
    return ob_fd_receive_note(channel, &(char){0}, 1, file);
}

bool ob_worker_config_receive(int channel)
{
    ob_worker_config_files files;
    if (!receive_file(channel, &files.accounting) || !receive_file(channel, &files.locks) ||
        ob_fd_receive(channel, &config, sizeof config, OB_NO_DEADLINE) != OB_OK)
        return false;
    ob_room_join(channel, files.locks);
    return ob_accounting_join(files.accounting, config.account);
}

/* Any other failure says that the path leads nowhere, for the workers either. */
static bool is_passing(int cause)
{
    return cause == ENOMEM || cause == EIO;
}

static bool resolve(const char *path, char *real)
{
    if (realpath(path, real) != NULL)
        return true;
    if (is_passing(errno))
        return false;
    char folder[PATH_MAX];
    const char *name = strrchr(path, '/') != NULL ? strrchr(path, '/') + 1 : path;
    snprintf(folder, sizeof folder, "%.*s.", (int)(name - path), path);
    if (realpath(folder, real) == NULL)
        return false;
    size_t used = strcmp(real, "/") == 0 ? 0 : strlen(real);
    return (size_t)snprintf(real + used, PATH_MAX - used, "/%s", name) < PATH_MAX - used;
}

ob_status ob_path_list_add(ob_path_list *list, const char *path, ob_error *error)
{
    char real[PATH_MAX];
    if (!resolve(path, real))
        return ob_error_set(error, is_passing(errno) ? OB_AGAIN : OB_SYSTEM, "cannot find %.300s (%s)", path,
                            strerror(errno));
    size_t used = 0;
    for (; list->paths[used] != '\0'; used += strlen(list->paths + used) + 1) {
        if (strcmp(list->paths + used, real) == 0)
            return OB_OK;
    }
    if (used + strlen(real) + 2 > sizeof list->paths)
        return ob_error_set(error, OB_INVALID, "the server's paths are too long together; choose shorter ones");
    memcpy(list->paths + used, real, strlen(real) + 1);
    return OB_OK;
}

bool ob_worker_config_hide(ob_worker_config *to, const char *path, ob_error *error)
{
    ob_status status = ob_path_list_add(&to->hidden, path, error);
    return status == OB_OK || status == OB_SYSTEM;
}
