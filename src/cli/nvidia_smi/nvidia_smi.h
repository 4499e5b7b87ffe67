/* The `nvidia-smi` that a job finds on its PATH, which runs the server's and prints the output. Each function returns
 * an exit status, and has logged its own failure. */
#pragma once

#include <stdio.h>

#include "job/servers.h"

/* Runs that of one of the environment's servers. Its standard output goes to `output`, or for null to ours. */
int ob_smi_run(size_t server, char **arguments, FILE *output);

int ob_smi_run_on_several(const ob_servers *servers, char **arguments);
