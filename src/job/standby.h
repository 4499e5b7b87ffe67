/* The servers that a job's sessions may move to, as in `--standby a,b`, and the key for each. */
#pragma once

#include "job/servers.h"
#include "link/dial.h"

/* Those that `flag` lists, or else (when it is null) the environment; perhaps none. Their keys are in `key_files`, or
 * else in the environment. Where neither has any, `*have_keys` is false: a session then uses its server's. */
ob_status ob_standbys_read(const char *flag, const char *key_files, ob_servers *standbys, bool *have_keys,
                           ob_error *error);

/* Checks what the flags say, and puts it in the environment. */
ob_status ob_standbys_export(const char *flag, const char *key_files, ob_error *error);

/* For a job that is about to get a server with a fresh key, which no standby knows. Standbys without keys of their own
 * get those that `key_files` or the environment would give a server. */
ob_status ob_standbys_keep_usual_keys(const char *key_files, bool *are_any, ob_error *error);

/* For a process of a job with one server, which is down or stopping: dials the first standby that answers. */
bool ob_standbys_stand_in(ob_request request, ob_link **link, ob_pass *pass);
