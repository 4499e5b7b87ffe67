/* What the server has answered before. The caller holds the client's lock. */
#pragma once

#include "client/model/commands.h"

/* As ob_command_wait, but a command that has succeeded in this context with this `salt` gets the same reply at once. */
CUresult ob_memo_wait(ob_thread *thread, uint64_t salt, ob_reader *reply);

/* A set of hashes, each of a call that succeeded and so can be posted from now on. */
bool ob_memo_is_proven(const ob_thread *thread, uint64_t hash);
void ob_memo_prove(const ob_thread *thread, uint64_t hash);
