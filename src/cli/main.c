/* The `outboard` command: picks the subcommand. */
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "cli/options/commands.h"
#include "cli/options/nearest.h"
#include "cli/options/options.h"
#include "link/greeting.h"

static int print_help(char **arguments);

static int print_version(char **arguments)
{
    (void)arguments;
    printf("outboard %s (protocol version %d)\n", OB_VERSION_STRING, OB_PROTOCOL_VERSION);
    return 0;
}

static const struct {
    const char *name;
    int (*run)(char **arguments);
    const char *summary; /* null: not listed */
} commands[] = {
    {"serve", ob_command_serve, "lend this machine's GPUs to clients"},
    {"run", ob_command_run, "run a command on a server's GPUs"},
    {"env", ob_command_env, "print the variables that a shell, an IDE or a container needs in place of `run`"},
    {"doctor", ob_command_doctor, "check the server, the link and this machine"},
    {"store", ob_command_store, "list, read and write the tensors that a server keeps"},
    {"demo", ob_command_demo, "try Outboard on this machine alone, with or without a GPU"},
    {"status", ob_command_status, "show who is using a server"},
    {"kill", ob_command_kill, "end a session"},
    {"restart", ob_command_restart, "restart or upgrade this machine's server, and keep its sessions"},
    {"move", ob_command_move, "move a session to its standby"},
    {"key", ob_command_key, "add, list or revoke the keys of this machine's server"},
    {"cache", ob_command_cache, "show or clear the modules and uploads that this machine's server keeps"},
    {"worker", ob_command_worker, NULL},
    {"rehearse", ob_command_rehearse, NULL},
    {"host", ob_command_host, NULL},
    {"nvidia-smi", ob_command_nvidia_smi, NULL},
    {"help", print_help, NULL},
    {"--help", print_help, NULL},
    {"-h", print_help, NULL},
    {"version", print_version, NULL},
    {"--version", print_version, NULL},
};

static void write_help(FILE *to)
{
    fputs("Outboard lets an unmodified CUDA program use a GPU in another machine.\n\n", to);
    for (size_t i = 0; i < OB_COUNT(commands); i++) {
        if (commands[i].summary != NULL)
            fprintf(to, "  outboard %-10s %s\n", commands[i].name, commands[i].summary);
    }
    fputs("  outboard --version\n\n`outboard COMMAND --help` lists a command's options.\n", to);
}

static int print_help(char **arguments)
{
    (void)arguments;
    write_help(stdout);
    return 0;
}

int main(int count, char **arguments)
{
    if (count < 2) {
        write_help(stderr);
        return OB_EXIT_USAGE;
    }
    ob_nearest nearest = {.typed = arguments[1]};
    for (size_t i = 0; i < OB_COUNT(commands); i++) {
        if (commands[i].summary != NULL)
            ob_nearest_offer(&nearest, commands[i].name);
        if (strcmp(arguments[1], commands[i].name) == 0)
            return commands[i].run(arguments + 2);
    }
    ob_log("unknown command \"%.100s\"; the nearest is %s; see `outboard --help`", arguments[1], nearest.name);
    return OB_EXIT_USAGE;
}
