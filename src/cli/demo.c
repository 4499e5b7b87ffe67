/* `outboard demo`, which runs the installed script. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "job/shim_folder.h"

int ob_command_demo(char **arguments)
{
    ob_options_parse(&(ob_usage){"demo", NULL,
                                 "Starts a server on loopback, and runs a small CUDA program through it: on the GPU if "
                                 "there is one, else on the CPU."},
                     arguments);
    char own[PATH_MAX], script[PATH_MAX + sizeof OB_SHIM_FOLDER "/demo/run"];
    const char *prefix = realpath("/proc/self/exe", own) != NULL ? dirname(dirname(own)) : "";
    snprintf(script, sizeof script, "%s" OB_SHIM_FOLDER "/demo/run", prefix);
    execl(script, script, prefix, NULL);
    ob_log("cannot run %.300s (%s); build or install Outboard again", script, strerror(errno));
    return EXIT_FAILURE;
}
