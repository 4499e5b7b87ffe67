/* Moving code, with its variables at the same addresses: kernels and programs may hold pointers to them. */
#pragma once

#include "server/handover/contexts.h"
#include "server/move/code.h"

/* Finds the loads that have not been sent in this attempt, and where their variables lie in each of the contexts. Adds
 * the slots of all __managed__ variables to `regions`. The second sends what was found, while the code is listed. */
ob_status ob_variables_find(const ob_code_list *all, const ob_live_contexts *contexts, ob_draft *novelties,
                            ob_buffer *regions, ob_error *error);
ob_status ob_variables_send_code(ob_draft *novelties, ob_error *error);
void ob_variables_free_novelties(ob_draft *novelties);

/* Sends what they hold. While no command runs. */
ob_status ob_variables_send(ob_error *error);

/* Ends an attempt. */
void ob_variables_forget(void);

void ob_variables_take_code(ob_reader *record);
void ob_variables_take(ob_reader *record);

/* For the worker that arrives, after it has unloaded the code of that name. */
void ob_variables_note_unloaded(ob_handle name);
