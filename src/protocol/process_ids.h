/* Process ids as a client is shown them. A worker stands for its client if that is a process of this machine. Any other
 * process of a server gets an id that Linux never gives, so that nothing here is taken for it, or killed in its place.
 */
#pragma once

#include "protocol/nvml.h"

enum { OB_SERVER_PID_STEP = 10000000 }; /* Linux's ids end at 4,194,304 */

/* Equal for processes that mean the same by a pid: those of one machine, boot and pid namespace. */
uint64_t ob_pid_space(void);

/* Makes the request of OB_NVML_LIST_SESSIONS. It points to `space`, which it fills. */
ob_nvml_message ob_pids_request(uint64_t *space);

/* `sessions` is the reply's first part; `server` counts from zero. Zero, which NVML puts in unused entries, stays. */
uint32_t ob_pid_for_client(ob_nvml_bytes sessions, size_t server, uint32_t pid);

/* The reverse. Zero if `pid` stands for no process of this server. */
uint32_t ob_pid_for_server(ob_nvml_bytes sessions, size_t server, uint32_t pid);
