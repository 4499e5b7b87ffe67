/* This process's NVML sessions, one for each server: opened by the first call that needs it, and used by one thread at
 * a time. */
#pragma once

#include <nvml.h>

#include "protocol/nvml.h"

/* Every other function here needs this lock. Taking it selects the first server. */
void ob_nvml_lock(void);
void ob_nvml_unlock(void);

size_t ob_nvml_server_count(void);

/* The session that the functions below mean, but for the last two. */
void ob_nvml_select(size_t server);

bool ob_nvml_is_connected(void);

/* Sends a call of ob_nvml_functions[index], or a request with a name of its own that is counted as one, and waits for
 * the reply, whose storage the caller frees. A failure is the link's, and has been logged; the call's own result is in
 * the reply. */
nvmlReturn_t ob_nvml_exchange(size_t index, ob_nvml_message *request, ob_nvml_message *reply);

/* The same for several requests in one round trip. There are replies only on success. */
nvmlReturn_t ob_nvml_exchange_all(size_t index, ob_nvml_message *requests, ob_nvml_message *replies, size_t count);

/* Counts a call that needs no round trip. False if the server is known to have gone, which every call must report. */
bool ob_nvml_answer_locally(void);

/* Ends the session over a reply that does not fit its request, and returns the error for the caller. */
nvmlReturn_t ob_nvml_reject_reply(void);

/* Counted, so that only the first and the last reach the servers. `index` is one of the forms of nvmlInit. */
nvmlReturn_t ob_nvml_initialize(size_t index, unsigned flags);
nvmlReturn_t ob_nvml_shut_down(void);
