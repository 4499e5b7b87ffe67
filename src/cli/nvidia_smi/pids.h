/* Puts the client's process ids, as protocol/process_ids.h gives them, in the output of a server's nvidia-smi. */
#pragma once

#include <stdio.h>

#include "base/buffer.h"
#include "protocol/nvml.h"

typedef struct ob_smi_pids {
    size_t server;
    const char *separators;
    int column; /* of the pid in a row, from zero; from the end if negative */
    bool is_table, has_asked;
    ob_buffer unfinished; /* a line whose end has yet to come */
    ob_link *link;        /* for asking which workers are ours; opened at the first pid */
    ob_nvml_message sessions;
} ob_smi_pids;

/* For the server that is chosen, whose place in the job's list is `server`. */
ob_smi_pids ob_smi_pids_start(size_t server, char *const *arguments);

/* Both are false, with errno set, if the output cannot be written. */
bool ob_smi_pids_write(ob_smi_pids *pids, const char *bytes, size_t size, FILE *output);
bool ob_smi_pids_finish(ob_smi_pids *pids, FILE *output);
