#include "cli/options.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"

enum { HELP_COLUMN = 24 };

static _Noreturn void show_help(const ob_usage *usage)
{
    printf("usage: outboard %s [OPTION]...%s%s\n\n%s\n\n", usage->command, usage->operands != NULL ? " -- " : "",
           usage->operands != NULL ? usage->operands : "", usage->summary);
    for (const ob_option *option = usage->options; option < usage->options + usage->option_count; option++)
        printf("  %s %-*s%s\n", option->name, HELP_COLUMN - (int)strlen(option->name),
               option->value_name != NULL ? option->value_name : "", option->help);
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
    for (const ob_option *option = usage->options; option < usage->options + usage->option_count; option++) {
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
        if (value == NULL || value[0] == '\0' || (!joined && strncmp(value, "--", 2) == 0))
            refuse(usage, "missing value for", option->name);
        *option->value = value;
        return joined ? 1 : 2;
    }
    refuse(usage, "unknown option", text);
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
    return arguments;
}

int ob_exit_status_for(const ob_error *error)
{
    ob_log("%s", error->message);
    return error->status == OB_INVALID ? OB_EXIT_USAGE : EXIT_FAILURE;
}
