/* The commands that made the session's contexts, streams, events, functions and pools what they are. Another worker
 * repeats them, and gives what they make the same names. An entry lasts only as long as its effect does. */
#pragma once

#include "server/handover/record.h"

/* From now on, commands are recorded. */
void ob_journal_start(void);

/* Two bodies for OB_RECORD_COMMANDS. The first makes the contexts, and the second may need code. */
typedef struct ob_journal_excerpt {
    ob_draft early, late;
} ob_journal_excerpt;

/* Of the entries that were made after `*serial`, which it advances. The caller frees it. */
ob_status ob_journal_list(uint64_t *serial, ob_journal_excerpt *excerpt, ob_error *error);

void ob_journal_take(ob_reader *record);
