#include "server/process/visible_devices.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

#include "link/fd.h"
#include "protocol/wire.h"
#include "server/core/driver.h"
#include "server/core/ledger.h"

#define VISIBLE "CUDA_VISIBLE_DEVICES"

enum { NAME_SIZE = OB_GPU_NAME_SIZE, PREFIX_LENGTH = sizeof "GPU-" - 1 };
enum { LISTING_SECONDS = 120 };

typedef struct listing {
    int count;
    char names[OB_MAX_DEVICES][NAME_SIZE];
} listing;

bool ob_device_name(int device, char *name)
{
    CUuuid own, whole;
    if (ob_driver.cuDeviceGetUuid_v2(&own, device) != CUDA_SUCCESS ||
        ob_driver.cuDeviceGetUuid(&whole, device) != CUDA_SUCCESS)
        return false;
    int used = snprintf(name, NAME_SIZE, "%s", memcmp(&own, &whole, sizeof own) == 0 ? "GPU" : "MIG");
    for (int i = 0; i < (int)sizeof own.bytes; i++) {
        bool dash = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
        used += snprintf(name + used, (size_t)(NAME_SIZE - used), "%s%02x", dash ? "-" : "", (uint8_t)own.bytes[i]);
    }
    return true;
}

static _Noreturn void send_listing(int pipe)
{
    listing devices = {0};
    alarm(LISTING_SECONDS);
    if (ob_driver.cuInit(0) == CUDA_SUCCESS)
        while (devices.count < OB_MAX_DEVICES && ob_device_name(devices.count, devices.names[devices.count]))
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

/* Null unless the entry, which ends at a comma, is the index of a device or begins the name of just one. */
static const char *device_named(const listing *devices, const char *entry)
{
    char *end;
    long index = strtol(entry, &end, 10);
    if (end != entry)
        return index >= 0 && index < devices->count ? devices->names[index] : NULL;
    const char *found = NULL;
    size_t length = strcspn(entry, ","), matches = 0;
    for (int i = 0; length > PREFIX_LENGTH && i < devices->count; i++) {
        if (strncasecmp(devices->names[i], entry, length) == 0) {
            found = devices->names[i];
            matches++;
        }
    }
    return matches == 1 ? found : NULL;
}

/* As with the driver, the list ends at the first entry that names nothing. Repeats are left for the driver to judge. */
static bool select_among_servers(const char *entry)
{
    listing devices;
    if (!list_in_a_child(&devices))
        return false;
    char chosen[(OB_MAX_DEVICES + 1) * NAME_SIZE] = "";
    const char *name;
    for (size_t used = 0; used + NAME_SIZE < sizeof chosen && (name = device_named(&devices, entry)) != NULL;) {
        used += (size_t)snprintf(chosen + used, sizeof chosen - used, "%s%s", used > 0 ? "," : "", name);
        entry += strcspn(entry, ",");
        entry += *entry == ',';
    }
    return setenv(VISIBLE, chosen, 1) == 0;
}

static bool set_if_given(const char *name, const char *value)
{
    return value == NULL || setenv(name, value, 1) == 0;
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
