/* The tensor store under `outboard serve`: one process for all keys, started when it is first wanted. Each client has a
 * channel to it, as it would to a worker, and has left when either end closes that. */
#pragma once

#include "supervisor/state.h"

/* Either flag may be null. */
ob_status ob_store_host_configure(ob_supervisor *supervisor, const char *directory, const char *limit, ob_error *error);

/* A session for `ob_session_hand_over`, and for nothing else. Null, with `error` filled, on failure. */
ob_session *ob_store_host_admit(ob_supervisor *supervisor, ob_principal *principal, const ob_transcript *transcript,
                                const ob_secret *secret, ob_error *error);
ob_session *ob_store_host_find(ob_supervisor *supervisor, const ob_session_id *id);
void ob_store_host_evict(ob_supervisor *supervisor, const ob_principal *principal);

bool ob_store_host_has_clients(const ob_supervisor *supervisor);

/* For a restart, which the process outlives. `ob_store_host_configure` inherits it. */
void ob_store_host_bequeath(const ob_supervisor *supervisor, ob_bequest_draft *draft);
void ob_store_host_bequeath_clients(const ob_supervisor *supervisor, const ob_principal *principal,
                                    ob_bequest_draft *draft, yyjson_mut_val *list);
bool ob_store_host_inherit_client(ob_supervisor *supervisor, ob_principal *principal, yyjson_val *from);
void ob_store_host_take_over(ob_supervisor *supervisor);

/* Waits for the store to save. False if something that it had acknowledged could not be saved. */
bool ob_store_host_stop(ob_supervisor *supervisor);

/* The bytes of the store's memory that a key's spaces take, and the most that they may. */
typedef struct ob_store_holding {
    uint64_t bytes, limit;
} ob_store_holding;

ob_store_holding ob_store_host_measure(const ob_supervisor *supervisor, const ob_principal *principal);
