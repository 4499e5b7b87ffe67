/* Reports the store's snapshots whose key has been revoked. Revoking never deletes them, so the owner is told where
 * they are, and how to remove them. */
#pragma once

#include "supervisor/state.h"

/* `whose` starts the line, as in "ada". False, with nothing logged, if the key has saved nothing in `store_dir`. */
bool ob_orphaned_snapshots_report(const char *store_dir, const char *key_id, const char *whose);

/* Reports those of every key that the server does not know. */
void ob_orphaned_snapshots_report_all(const ob_supervisor *supervisor);
