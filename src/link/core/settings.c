#include "link/core/settings.h"

#include <ctype.h>
#include <net/if.h>
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/quantity.h"
#include "link/core/address.h"

#define SPACES " \t\r\n"

size_t ob_list_length(const char *list)
{
    size_t length = list[0] != '\0';
    for (; *list != '\0'; list++)
        length += *list == ',';
    return length;
}

void ob_list_pick(const char *list, size_t index, char *entry)
{
    for (index %= ob_max(1, ob_list_length(list)); index > 0; index--)
        list += strcspn(list, ",") + 1;
    list += strspn(list, SPACES);
    size_t length = strcspn(list, ",");
    while (length > 0 && strchr(SPACES, list[length - 1]) != NULL)
        length--;
    snprintf(entry, OB_MAX_SETTING, "%.*s", (int)length, list);
}

static bool parse_lanes(ob_link_settings *settings, const char *text)
{
    uint64_t count;
    if (!ob_parse_count(text, OB_MAX_BULK_LANES, &count))
        return false;
    settings->bulk_lanes = count > 0 ? (int)count : OB_NO_BULK_LANES;
    return true;
}

static bool parse_socket_buffer(ob_link_settings *settings, const char *text)
{
    uint64_t bytes;
    if (!ob_parse_size(text, &bytes) || bytes > 512 << 20)
        return false;
    settings->socket_buffer = (int)bytes;
    return true;
}

static bool parse_grace(ob_link_settings *settings, const char *text)
{
    int64_t grace;
    if (!ob_parse_duration(text, &grace) || grace > OB_SECOND * 3600 * 1000)
        return false;
    settings->grace = grace > 0 ? grace : 1; /* 0 would be the default */
    return true;
}

static bool copy_list(char *to, const char *text, bool (*is_valid)(const char *entry))
{
    for (size_t i = 0; i < ob_list_length(text); i++) {
        char entry[OB_MAX_SETTING];
        ob_list_pick(text, i, entry);
        if (!is_valid(entry))
            return false;
    }
    snprintf(to, OB_MAX_SETTING, "%s", text);
    return true;
}

static bool is_local_name(const char *entry)
{
    struct addrinfo *found;
    if (getaddrinfo(entry, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found) != 0)
        return strlen(entry) < IF_NAMESIZE && if_nametoindex(entry) != 0;
    freeaddrinfo(found);
    return true;
}

static bool parse_bind(ob_link_settings *settings, const char *text)
{
    return copy_list(settings->bind, text, is_local_name);
}

static bool is_address(const char *entry)
{
    return ob_address_parse(entry, 1, &(ob_address){0});
}

static bool parse_paths(ob_link_settings *settings, const char *text)
{
    return copy_list(settings->paths, text, is_address);
}

static bool parse_cpu_range(const char *entry, unsigned long *first, unsigned long *last)
{
    char *end;
    *first = *last = strtoul(entry, &end, 10);
    if (end[0] == '-' && isdigit((unsigned char)end[1]))
        *last = strtoul(end + 1, &end, 10);
    return isdigit((unsigned char)entry[0]) && *end == '\0' && *first <= *last && *last < CPU_SETSIZE;
}

static bool is_usable_cpu_range(const char *entry)
{
    unsigned long first, last;
    return parse_cpu_range(entry, &first, &last) && (long)last < sysconf(_SC_NPROCESSORS_CONF);
}

static bool parse_cpus(ob_link_settings *settings, const char *text)
{
    return copy_list(settings->cpus, text, is_usable_cpu_range);
}

void ob_link_settings_pin(const ob_link_settings *settings, size_t index)
{
    for (size_t i = 0;; i++) {
        char entry[OB_MAX_SETTING];
        unsigned long first, last;
        ob_list_pick(settings->cpus, i, entry);
        if (!parse_cpu_range(entry, &first, &last))
            return;
        if (index <= last - first) {
            cpu_set_t one;
            CPU_ZERO(&one);
            CPU_SET(first + index, &one);
            sched_setaffinity(0, sizeof one, &one);
            return;
        }
        index -= last - first + 1;
    }
}

ob_status ob_link_settings_parse(ob_link_settings *settings, const char *name, const char *text, const char *origin,
                                 ob_error *error)
{
    static const struct {
        const char *name;
        bool (*parse)(ob_link_settings *settings, const char *text);
        const char *form;
    } kinds[] = {
        {"lanes", parse_lanes, "a number from 0 to 16"},
        {"socket-buffer", parse_socket_buffer, "a size up to 512M, such as 65536, 256K or 8M"},
        {"grace", parse_grace, "a time up to 1000h, such as 90, 90s, 10m or 8h"},
        {"bind", parse_bind, "this machine's IP addresses or interface names, separated by commas"},
        {"paths", parse_paths, "HOST, HOST:PORT or PORT, separated by commas"},
        {"cpus", parse_cpus, "cores of this machine, as in 0-3,8"},
    };
    for (size_t i = 0; i < OB_COUNT(kinds); i++) {
        if (strcmp(name, kinds[i].name) != 0)
            continue;
        if (strlen(text) < OB_MAX_SETTING && kinds[i].parse(settings, text))
            return OB_OK;
        return ob_error_set(error, OB_INVALID, "%s is \"%.100s\"; write %s", origin, text, kinds[i].form);
    }
    return ob_error_set(error, OB_INVALID, "a link has no setting \"%.100s\"", name);
}
