#include "supervisor/child/smi_queries.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "link/core/settings.h"

#define DIGITS "0123456789"
#define VALUE_CHARACTERS DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_.,:- "

/* A letter means different things in each subcommand: -c counts in dmon and sets the compute mode outside it. */
typedef struct query_form {
    const char *subcommand;
    const char *switches;     /* each list has a space before and after every name */
    const char *with_value;   /* followed by a value, as the next argument or after "=" */
    const char *maybe_number; /* may be followed by a number */
} query_form;

#define EVERY_FORMS_SWITCHES " -h --help "
#define EVERY_FORMS_VALUES " -i --id "
#define MONITOR_VALUES " -d --delay -c --count -s --select -o --options --format "

static const query_form plain_form = {
    "",
    " --version -L --list-gpus -B --list-excluded-gpus -q --query -u --unit -x --xml-format --dtd --help-query-gpu"
    " --help-query-supported-clocks --help-query-compute-apps --help-query-accounted-apps --help-query-retired-pages"
    " --help-query-remapped-rows ",
    " -d --display --format --query-gpu --query-supported-clocks --query-compute-apps --query-accounted-apps"
    " --query-retired-pages --query-remapped-rows ",
    " -l --loop -lms --loop-ms ",
};

static const query_form subcommands[] = {
    {"dmon", "", MONITOR_VALUES "--gpm-metrics --gpm-options ", ""},
    {"pmon", "", MONITOR_VALUES, ""},
    {"topo", " -m --matrix -mp --matrix_pci -p --gpu_path -C -M -gnid -nvme ",
     " -c --cpu -n --nearest_gpus -p2p --p2pstatus ", ""},
    {"nvlink",
     " -s --status -c --capabilities -p --pcibusid -R --remotelinkinfo -e --errorcounters -ec --crcerrorcounters ",
     " -l --link -gt --getthroughput ", ""},
    {"mig",
     " -lgip --list-gpu-instance-profiles -lgipp --list-gpu-instance-possible-placements -lgi --list-gpu-instances"
     " -lcip --list-compute-instance-profiles -lci --list-compute-instances ",
     " -gi --gpu-instance-id ", ""},
};

static bool lists(const char *names, const char *name, size_t length)
{
    for (const char *each = names; *each == ' '; each += 1 + strcspn(each + 1, " ")) {
        if (length > 0 && strcspn(each + 1, " ") == length && strncmp(each + 1, name, length) == 0)
            return true;
    }
    return false;
}

/* Never one that could be taken for an option. */
static bool is_value(const char *text, const char *characters)
{
    return text != NULL && text[0] != '\0' && text[0] != '-' && text[strspn(text, characters)] == '\0';
}

/* How many arguments the option at `arguments` takes up; 0 if it is refused. */
static size_t measure_option(const query_form *form, char *const *arguments)
{
    const char *name = arguments[0];
    size_t length = strcspn(name, "=");
    const char *joined = name[length] == '=' ? name + length + 1 : NULL;
    if (lists(EVERY_FORMS_SWITCHES, name, length) || lists(form->switches, name, length))
        return joined == NULL;
    if (lists(form->maybe_number, name, length))
        return joined != NULL ? is_value(joined, DIGITS) : 1 + is_value(arguments[1], DIGITS);
    if (lists(EVERY_FORMS_VALUES, name, length) || lists(form->with_value, name, length))
        return joined != NULL ? is_value(joined, VALUE_CHARACTERS) : 2 * is_value(arguments[1], VALUE_CHARACTERS);
    return 0;
}

const char *ob_smi_first_refused(char *const *arguments)
{
    const query_form *form = &plain_form;
    for (size_t i = 0; arguments[0] != NULL && i < OB_COUNT(subcommands); i++) {
        if (strcmp(arguments[0], subcommands[i].subcommand) == 0)
            form = &subcommands[i];
    }
    arguments += form != &plain_form;
    while (*arguments != NULL) {
        size_t count = measure_option(form, arguments);
        if (count == 0)
            return *arguments;
        arguments += count;
    }
    return NULL;
}

static bool names_only(const ob_gpu_list *gpus, const char *list)
{
    for (size_t i = 0; i < ob_list_length(list); i++) {
        char entry[OB_MAX_SETTING], number[16];
        ob_list_pick(list, i, entry);
        bool is_known = false;
        for (const ob_gpu *gpu = gpus->gpus; gpu < gpus->gpus + gpus->count; gpu++) {
            snprintf(number, sizeof number, "%u", gpu->number);
            is_known |= strcmp(entry, number) == 0 || strcasecmp(entry, gpu->name) == 0;
        }
        if (!is_known)
            return false;
    }
    return true;
}

ob_status ob_smi_keep_to(const ob_gpu_list *gpus, char **arguments, ob_error *error)
{
    static char numbers[OB_MAX_GPUS * sizeof "4294967295"];
    for (size_t i = 0, used = 0; i < gpus->count; i++)
        used += (size_t)snprintf(numbers + used, sizeof numbers - used, "%s%u", i > 0 ? "," : "", gpus->gpus[i].number);
    bool needs_list = gpus->count > 0;
    for (; gpus->count > 0 && *arguments != NULL; arguments++) {
        const char *name = *arguments;
        size_t length = strcspn(name, "=");
        if (lists(" topo -B --list-excluded-gpus -u --unit ", name, length))
            return ob_error_set(error, OB_DENIED, "nvidia-smi %s covers all GPUs, and this key may use only %s", name,
                                numbers);
        bool is_list = lists(EVERY_FORMS_VALUES, name, length);
        if (is_list && !names_only(gpus, name[length] == '=' ? name + length + 1 : arguments[1]))
            return ob_error_set(error, OB_DENIED, "this key may use only the GPUs that nvidia-smi numbers %s", numbers);
        needs_list &= !is_list && strcmp(name, "--version") != 0 && strcmp(name, "-h") != 0 &&
                      strncmp(name, "--help", strlen("--help")) != 0;
    }
    if (needs_list)
        memcpy(arguments, (char *[]){"-i", numbers, NULL}, 3 * sizeof *arguments);
    return OB_OK;
}
