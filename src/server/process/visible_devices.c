#include "server/process/visible_devices.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "job/gpus.h"
#include "protocol/wire.h"
#include "server/core/accounting.h"
#include "server/core/driver.h"
#include "server/core/environment.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"

enum { LISTING_SECONDS = 120 };

typedef struct listing {
    size_t count;
    ob_gpu_name names[OB_MAX_DEVICES];
} listing;

static _Noreturn void send_listing(int pipe)
{
    listing devices = {0};
    alarm(LISTING_SECONDS);
    if (ob_driver.cuInit(0) == CUDA_SUCCESS)
        while (devices.count < OB_MAX_DEVICES && ob_device_name((int)devices.count, devices.names[devices.count].text))
            devices.count++;
    _exit(ob_fd_write(pipe, &devices, sizeof devices) ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* Only the driver knows what the server's setting selects, and it reads the setting once in a process. */
static bool list_in_a_child(listing *devices)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return false;
    pid_t child = fork();
    if (child == 0)
        send_listing(ends[1]);
    close(ends[1]);
    bool listed = child > 0 && ob_fd_read(ends[0], devices, sizeof *devices) == (ptrdiff_t)sizeof *devices;
    close(ends[0]);
    if (child > 0)
        waitpid(child, NULL, 0);
    return listed;
}

/* Repeats are left for the driver to judge. With one entry more than there can be devices, a long list keeps one. */
static bool select_among_servers(const char *visible)
{
    listing devices;
    if (!list_in_a_child(&devices))
        return false;
    int selected[OB_MAX_DEVICES + 1];
    size_t count = ob_gpus_select(devices.names, devices.count, visible, selected, OB_COUNT(selected));
    char names[OB_COUNT(selected) * sizeof(ob_gpu_name)] = "", *end = names;
    for (size_t i = 0; i < count; i++)
        end = stpcpy(stpcpy(end, i > 0 ? "," : ""), devices.names[selected[i]].text);
    return ob_environment_set(VISIBLE, names);
}

static bool set_if_given(const char *name, const char *value)
{
    return value == NULL || ob_environment_set(name, value);
}

bool ob_visible_devices_narrow(const char *visible, const char *order)
{
    static _Atomic bool settled;
    if (settled)
        return true;
    /* A list fixes the order, so all that the client's order could change is which devices the server's list means. */
    if (getenv(VISIBLE) != NULL)
        settled = visible == NULL || select_among_servers(visible);
    else
        settled = set_if_given("CUDA_DEVICE_ORDER", order) && set_if_given(VISIBLE, visible);
    return settled;
}
