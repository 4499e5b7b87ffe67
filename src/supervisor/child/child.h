/* The code that runs in the supervisor's child processes, such as workers, once they have been executed. */
#pragma once

#include "link/link.h"

/* For a spare worker: does what needs no session. */
void ob_child_warm_up(const char *driver_path);

/* Waits for the configuration and is confined, and then makes the link to the client, or exits. From then on the
 * process ends soon after the link is lost, whatever its other threads are stuck in. */
ob_link *ob_child_open_link(void);

/* `tell` is to pass on why the supervisor ends the session. It runs on another thread. */
void ob_child_on_eviction(void (*tell)(const char *why));

/* Sends the client the supervisor's account of its sessions. Makes its own link. */
_Noreturn void ob_child_serve_status(void);

/* Runs one nvidia-smi query for the client. */
_Noreturn void ob_child_serve_smi(ob_link *link);

/* Loads the driver, counts its GPUs and tells the supervisor. */
_Noreturn void ob_child_probe(const char *driver_path);

/* Is the tensor store's process. */
_Noreturn void ob_child_serve_store(void);
