#include "cli/options/options.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "cli/options/nearest.h"
#include "cli/options/settings.h"

enum { HELP_COLUMN = 24 };

static bool mixes_operands;

static _Noreturn void show_help(const ob_usage *usage)
{
    printf("usage: outboard %s [OPTION]...%s%s\n\n%s\n\n", usage->command,
           usage->operands == NULL ? ""
           : mixes_operands        ? " "
                                   : " -- ",
           usage->operands != NULL ? usage->operands : "", usage->summary);
    for (const ob_option *option = NULL; (option = ob_option_next(usage->command, option)) != NULL;)
        printf("  %s %-*s%s\n", option->name, HELP_COLUMN - (int)strlen(option->name),
               option->value_name != NULL ? option->value_name : "", option->help);
    puts("\nEach --some-name is also the variable OUTBOARD_SOME_NAME, and `some-name = VALUE` in the settings file.");
    exit(EXIT_SUCCESS);
}

static _Noreturn void refuse(const ob_usage *usage, const char *problem, const char *subject)
{
    ob_log("%s %.100s; see `outboard %s --help`", problem, subject, usage->command);
    exit(OB_EXIT_USAGE);
}

/* Returns how many arguments the option took. */
static size_t parse_option(const ob_usage *usage, char **arguments)
{
    const char *text = arguments[0];
    if (strcmp(text, "--help") == 0 || strcmp(text, "-h") == 0)
        show_help(usage);
    size_t length = strcspn(text, "=");
    char typed[OB_MAX_NAME];
    snprintf(typed, sizeof typed, "%.*s", (int)length, text);
    ob_nearest nearest = {.typed = typed};
    for (const ob_option *option = NULL; (option = ob_option_next(usage->command, option)) != NULL;) {
        ob_nearest_offer(&nearest, option->name);
        if (strlen(option->name) != length || strncmp(option->name, text, length) != 0)
            continue;
        bool joined = text[length] == '=';
        if (option->value_name == NULL) {
            if (joined)
                refuse(usage, "unexpected value for", option->name);
            *option->value = "1";
            return 1;
        }
        const char *value = joined ? text + length + 1 : arguments[1];
        bool takes_flags = strcmp(option->value_name, "OPTIONS") == 0;
        if (value == NULL || value[0] == '\0' || (!joined && strncmp(value, "--", takes_flags ? 3 : 2) == 0))
            refuse(usage, "missing value for", option->name);
        *option->value = value;
        return joined ? 1 : 2;
    }
    ob_log("unknown option %.100s; the nearest is %s; see `outboard %s --help`", text, nearest.name, usage->command);
    exit(OB_EXIT_USAGE);
}

static void apply_settings(const ob_usage *usage)
{
    ob_error error;
    if (ob_settings_apply(usage->command, &error) != OB_OK)
        exit(ob_exit_status_for(&error));
}

char **ob_options_parse(const ob_usage *usage, char **arguments)
{
    while (*arguments != NULL && (*arguments)[0] == '-' && strcmp(*arguments, "--") != 0)
        arguments += parse_option(usage, arguments);
    if (*arguments != NULL && strcmp(*arguments, "--") == 0)
        arguments++;
    if (usage->operands == NULL && *arguments != NULL)
        refuse(usage, "unexpected argument", *arguments);
    if (usage->operands != NULL && *arguments == NULL)
        refuse(usage, "missing", "the command to run");
    apply_settings(usage);
    return arguments;
}

char **ob_options_parse_mixed(const ob_usage *usage, char **arguments)
{
    bool are_options_over = false;
    mixes_operands = true;
    char **kept = arguments;
    for (char **next = arguments; *next != NULL;) {
        if (are_options_over || (*next)[0] != '-' || (*next)[1] == '\0')
            *kept++ = *next++;
        else if ((are_options_over = strcmp(*next, "--") == 0))
            next++;
        else
            next += parse_option(usage, next);
    }
    *kept = NULL;
    apply_settings(usage);
    return arguments;
}

const char *ob_options_parse_with_operand(const ob_usage *usage, char **arguments)
{
    char **operands = ob_options_parse_mixed(usage, arguments);
    if (operands[0] == NULL)
        refuse(usage, "missing", usage->operands);
    if (operands[1] != NULL)
        refuse(usage, "unexpected argument", operands[1]);
    return operands[0];
}

ob_error ob_error_with_origin(const ob_error *error)
{
    size_t length = strcspn(error->message, " ");
    const char *origin = ob_settings_origin(error->message, length);
    ob_error result = *error;
    if (origin != NULL)
        ob_error_set(&result, error->status, "%s%s", origin, error->message + length);
    return result;
}

int ob_exit_status_for(const ob_error *error)
{
    ob_log("%s", ob_error_with_origin(error).message);
    return error->status == OB_INVALID ? OB_EXIT_USAGE : EXIT_FAILURE;
}
