/* Parses a command's arguments, and prints its `--help`. flags.h says which flags it has, and holds their values. */
#pragma once

#include "base/error.h"
#include "cli/options/flags.h"

enum { OB_EXIT_USAGE = 2 };

typedef struct ob_usage {
    const char *command;
    const char *operands; /* null if it takes none */
    const char *summary;
} ob_usage;

/* Reads `--name VALUE` and `--name=VALUE` up to `--` or the first operand, and returns the operands. An option that
 * is not given takes its value from its variable, or else the settings file. Exits after `--help` or a mistake. */
char **ob_options_parse(const ob_usage *usage, char **arguments);

/* The same for a command with one operand, which may stand anywhere among the options. */
const char *ob_options_parse_with_operand(const ob_usage *usage, char **arguments);

/* The same for any number of them, which the caller checks. */
char **ob_options_parse_mixed(const ob_usage *usage, char **arguments);

/* If the message starts with a flag whose value came from a variable or a file, names that place instead. */
ob_error ob_error_with_origin(const ob_error *error);

/* Logs the error and returns the exit status for it. */
int ob_exit_status_for(const ob_error *error);
