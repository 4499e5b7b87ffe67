/* The `outboard serve` that a host runs as its child, and that dies with it. */
#pragma once

#include "cli/via/tunnel.h"

/* `size` covers the options after the note. `is_step`: this is a Slurm job step. `ended` gets the log's last line. */
void ob_server_process_start(struct event_base *loop, const ob_start_note *start, size_t size, bool is_step,
                             void (*started)(const ob_address *address), void (*ended)(const char *why));

/* A connection to it, or -1. */
int ob_server_process_dial(void);

bool ob_server_process_has_workers(void);

/* It ends once its sessions have moved or ended, or its drain has timed out. */
void ob_server_process_drain(void);

/* Ends its sessions, and waits a few seconds for it to leave. */
void ob_server_process_stop(void);
