#include "server/core/machine_memory.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/compiler.h"

/* The number after `label` on a line of the file, or `otherwise`. */
static uint64_t read_figure(const char *path, const char *label, uint64_t otherwise)
{
    FILE *file = fopen(path, "re");
    char line[256], *end;
    while (file != NULL && fgets(line, sizeof line, file) != NULL) {
        if (strncmp(line, label, strlen(label)) == 0) {
            uint64_t figure = strtoull(line + strlen(label), &end, 10);
            otherwise = end != line + strlen(label) ? figure : otherwise;
            break;
        }
    }
    if (file != NULL)
        fclose(file);
    return otherwise;
}

/* The least of the machine's figure and the limits of this process's control groups. */
static uint64_t measure(const char *label, bool subtracts_use)
{
    char line[PATH_MAX], path[PATH_MAX + 64];
    uint64_t room = read_figure("/proc/meminfo", label, UINT64_MAX >> 10) << 10;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    while (groups != NULL && fgets(line, sizeof line, groups) != NULL) {
        line[strcspn(line, "\n")] = '\0';
        for (char *end = line + strlen(line); strncmp(line, "0::/", 4) == 0 && end != NULL; end = strrchr(line, '/')) {
            *end = '\0';
            snprintf(path, sizeof path, "/sys/fs/cgroup%s/memory.max", line + 3);
            uint64_t most = read_figure(path, "", UINT64_MAX);
            snprintf(path, sizeof path, "/sys/fs/cgroup%s/memory.stat", line + 3);
            uint64_t used = subtracts_use ? read_figure(path, "anon ", 0) + read_figure(path, "shmem ", 0) : 0;
            room = ob_min(room, most - ob_min(most, used));
        }
    }
    if (groups != NULL)
        fclose(groups);
    return room;
}

uint64_t ob_machine_memory_total(void)
{
    return measure("MemTotal:", false);
}

uint64_t ob_machine_memory_available(void)
{
    return measure("MemAvailable:", true);
}

uint64_t ob_machine_memory_held_by(pid_t process)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/status", process);
    return (read_figure(path, "RssAnon:", 0) + read_figure(path, "RssShmem:", 0)) << 10;
}
