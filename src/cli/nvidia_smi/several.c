/* nvidia-smi for several servers: each one's runs in turn. Lists and CSV, which programs read, become one, with the
 * GPUs numbered as CUDA and NVML number them. Anything else comes under a heading for each server. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "cli/nvidia_smi/nvidia_smi.h"
#include "cli/options/options.h"
#include "job/gpus.h"
#include "protocol/messages.h"

#define LIST_PREFIX "GPU "
#define UUID_PREFIX "(UUID: "

enum { MAX_IDS = 512 };

typedef struct request {
    char **ids; /* the argument that holds the value of -i, or null */
    const char *ids_text;
    bool is_list, is_csv, has_header, repeats, is_once;
    int index_column; /* of CSV; -1 for none */
} request;

typedef struct joined_list {
    ob_gpu_counts counts;
    size_t length;
    ob_gpu_name names[OB_MAX_SERVERS * OB_MAX_DEVICES];
} joined_list;

static bool is_one_of(const char *argument, const char *name, const char *other)
{
    size_t length = strcspn(argument, "=");
    return (strlen(name) == length && strncmp(argument, name, length) == 0) ||
           (strlen(other) == length && strncmp(argument, other, length) == 0);
}

static const char *value_of(char **argument)
{
    const char *sign = strchr(*argument, '=');
    return sign != NULL ? sign + 1 : argument[1] != NULL ? argument[1] : "";
}

static const char *next_entry(const char *entry)
{
    entry = strchr(entry, ',');
    return entry != NULL ? entry + 1 + strspn(entry + 1, " ") : NULL;
}

static int index_column_of(const char *fields)
{
    for (int column = 0; fields != NULL; fields = next_entry(fields), column++)
        if (strcspn(fields, ", ") == strlen("index") && strncasecmp(fields, "index", strlen("index")) == 0)
            return column;
    return -1;
}

static request read_request(char **arguments)
{
    request found = {.has_header = true, .index_column = -1};
    bool has_subcommand = arguments[0] != NULL && arguments[0][0] != '-';
    bool is_monitor = has_subcommand && is_one_of(arguments[0], "dmon", "pmon");
    found.repeats = is_monitor;
    for (char **at = arguments; *at != NULL; at++) {
        if (is_one_of(*at, "-i", "--id") && *value_of(at) != '\0') {
            found.ids = strchr(*at, '=') != NULL ? at : at + 1;
            found.ids_text = value_of(at);
        }
        found.is_once |= is_one_of(*at, "-h", "--help") || strncmp(*at, "--help-", strlen("--help-")) == 0;
        found.repeats &= !(is_monitor && is_one_of(*at, "-c", "--count"));
        if (has_subcommand)
            continue;
        found.repeats |= is_one_of(*at, "-l", "--loop") || is_one_of(*at, "-lms", "--loop-ms");
        found.is_list |= is_one_of(*at, "-L", "--list-gpus");
        found.is_csv |= strncmp(*at, "--query-", strlen("--query-")) == 0;
        found.has_header &= !is_one_of(*at, "--format", "--format") || strstr(value_of(at), "noheader") == NULL;
        if (is_one_of(*at, "--query-gpu", "--query-gpu"))
            found.index_column = index_column_of(value_of(at));
    }
    return found;
}

/* `*text` is for the caller to free. */
static int capture(size_t server, char **arguments, char **text)
{
    size_t size;
    *text = NULL;
    FILE *output = open_memstream(text, &size);
    int status = output != NULL ? ob_smi_run(server, arguments, output) : EXIT_FAILURE;
    if (output != NULL && fclose(output) == 0 && *text != NULL)
        return status;
    ob_log("no memory for nvidia-smi's output; raise this process's limit");
    exit(EXIT_FAILURE);
}

/* From lines such as "GPU 0: NVIDIA H200 (UUID: GPU-01234567-...)". */
static void add_gpus(joined_list *list, size_t server, char *listing)
{
    for (char *line; list->counts.of[server] < OB_MAX_DEVICES && (line = strsep(&listing, "\n")) != NULL;) {
        if (strncmp(line, LIST_PREFIX, strlen(LIST_PREFIX)) != 0)
            continue;
        const char *uuid = strstr(line, UUID_PREFIX);
        uuid = uuid != NULL ? uuid + strlen(UUID_PREFIX) : "";
        snprintf(list->names[list->length++].text, sizeof(ob_gpu_name), "%.*s", (int)strcspn(uuid, ")"), uuid);
        list->counts.of[server]++;
    }
}

static int list_gpus(const ob_servers *servers, joined_list *list)
{
    int status = EXIT_SUCCESS;
    for (size_t server = 0; status == EXIT_SUCCESS && server < servers->count; server++) {
        char *listing;
        status = capture(server, (char *[]){"-L", NULL}, &listing);
        if (status == EXIT_SUCCESS)
            add_gpus(list, server, listing);
        else
            ob_log("nvidia-smi failed on %s%s%.*s", ob_address_format(&servers->addresses[server]).text,
                   *listing != '\0' ? ": " : "", (int)strcspn(listing, "\n"), listing);
        free(listing);
    }
    return status;
}

/* Writes, for each server that -i names a GPU of, that argument with the server's own numbers. */
static int split_ids(const request *asked, const joined_list *list, size_t servers, char (*own_ids)[MAX_IDS])
{
    for (const char *id = asked->ids_text; id != NULL; id = next_entry(id)) {
        /* CUDA would take a PCI id for the index that it starts with. */
        bool is_number_and_more = !isalpha((unsigned char)*id) && strspn(id, "0123456789") != strcspn(id, ",");
        int index = is_number_and_more ? -1 : ob_gpus_find(list->names, list->length, id);
        if (index < 0) {
            ob_log("-i %.100s does not name GPUs of these servers; give indices or UUIDs that `nvidia-smi -L` shows",
                   asked->ids_text);
            return OB_EXIT_USAGE;
        }
        ob_gpu_place place = ob_gpus_place(&list->counts, servers, (unsigned)index);
        char *own = own_ids[place.server], number[sizeof "4294967295"];
        snprintf(number, sizeof number, "%u", place.index);
        const char *own_id = isalpha((unsigned char)*id) ? id : number;
        size_t used = strlen(own);
        snprintf(own + used, MAX_IDS - used, "%.*s%.*s", used > 0 ? 1 : (int)(asked->ids_text - *asked->ids),
                 used > 0 ? "," : *asked->ids, (int)strcspn(own_id, ","), own_id);
    }
    return EXIT_SUCCESS;
}

static void print_renumbered(const request *asked, const char *line, unsigned first)
{
    const char *number = NULL;
    if (asked->is_list && strncmp(line, LIST_PREFIX, strlen(LIST_PREFIX)) == 0)
        number = line + strlen(LIST_PREFIX);
    for (int column = 0; !asked->is_list && column <= asked->index_column && (column == 0 || number != NULL); column++)
        number = column == 0 ? line : next_entry(number);
    if (number == NULL || !isdigit((unsigned char)*number)) {
        puts(line);
        return;
    }
    char *rest;
    unsigned long index = strtoul(number, &rest, 10);
    printf("%.*s%lu%s\n", (int)(number - line), line, index + first, rest);
}

static int run_joined(size_t server, char **arguments, const request *asked, unsigned first, bool is_first)
{
    char *text;
    int status = capture(server, arguments, &text);
    bool skips = !is_first && asked->is_csv && asked->has_header && status == 0;
    for (char *rest = text; rest != NULL && *rest != '\0'; skips = false) {
        const char *line = strsep(&rest, "\n");
        if (!skips)
            print_renumbered(asked, line, first);
    }
    free(text);
    return fflush(stdout) == 0 ? status : EXIT_FAILURE;
}

static void print_heading(const ob_address *server, unsigned first)
{
    printf("== %s: its GPU 0 is device %u of the job ==\n", ob_address_format(server).text, first);
    fflush(stdout);
}

int ob_smi_run_on_several(const ob_servers *servers, char **arguments)
{
    request asked = read_request(arguments);
    if (asked.is_once)
        return ob_smi_run(0, arguments, NULL);
    if (asked.ids != NULL && strlen(*asked.ids) >= MAX_IDS) {
        ob_log("the value of -i exceeds %d bytes; name fewer GPUs", MAX_IDS - 1);
        return OB_EXIT_USAGE;
    }
    joined_list list = {0};
    char own_ids[OB_MAX_SERVERS][MAX_IDS] = {0};
    int status = list_gpus(servers, &list);
    if (status == 0)
        status = split_ids(&asked, &list, servers->count, own_ids);
    size_t wanted = 0, done = 0;
    for (size_t server = 0; server < servers->count; server++)
        wanted += asked.ids == NULL || own_ids[server][0] != '\0';
    if (status == 0 && asked.repeats && wanted > 1) {
        ob_log("nvidia-smi can loop on only one server; select its GPUs with -i, or use `watch nvidia-smi`");
        return OB_EXIT_USAGE;
    }
    for (size_t server = 0; status == 0 && server < servers->count; server++) {
        if (asked.ids != NULL && own_ids[server][0] == '\0')
            continue;
        if (asked.ids != NULL)
            *asked.ids = own_ids[server];
        unsigned first = ob_gpus_before(&list.counts, server);
        bool is_for_programs = asked.is_list || asked.is_csv;
        if (!is_for_programs && (wanted > 1 || asked.ids == NULL))
            print_heading(&servers->addresses[server], first);
        status = is_for_programs && !asked.repeats ? run_joined(server, arguments, &asked, first, done++ == 0)
                                                   : ob_smi_run(server, arguments, NULL);
    }
    return status;
}
