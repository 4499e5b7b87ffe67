/* `outboard move`. The worker and its client do the moving; the supervisor passes the wish on. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "supervisor/state.h"

void ob_moves_note_end(ob_supervisor *supervisor, const ob_session *session)
{
    if (session->account->mobility != OB_MOVED)
        return;
    size_t place = supervisor->departure_count++ % OB_KEPT_DEPARTURES;
    supervisor->departures[place].number = session->number;
    snprintf(supervisor->departures[place].key, sizeof supervisor->departures[place].key, "%s",
             session->principal->terms.name);
}

static bool has_departed(const ob_supervisor *supervisor, const ob_principal *asker, uint64_t number)
{
    for (size_t i = 0; i < ob_min(supervisor->departure_count, OB_KEPT_DEPARTURES); i++)
        if (supervisor->departures[i].number == number)
            return asker->is_owner || strcmp(asker->terms.name, supervisor->departures[i].key) == 0;
    return false;
}

ob_status ob_moves_ask(ob_supervisor *supervisor, const ob_principal *asker, uint64_t number, ob_error *error)
{
    ob_session *found = LIST_FIRST(&supervisor->sessions);
    while (found != NULL && !(ob_session_is_cuda(found) && found->number == number))
        found = LIST_NEXT(found, entry);
    if (found == NULL && has_departed(supervisor, asker, number))
        return OB_OK;
    if (found == NULL || !ob_principal_may_see(asker, found->principal))
        return ob_error_set(error, OB_INVALID, "%s has no session %" PRIu64 "; see `outboard status`",
                            asker->is_owner ? "it" : "this key", number);
    ob_account *account = found->account;
    const char *obstacle = account->mobility == OB_NO_STANDBY ? "its program was started without --standby"
                           : account->cut_at != 0             ? "its client is cut off"
                                                              : NULL;
    if (obstacle != NULL)
        return ob_error_set(error, OB_INVALID, "session %" PRIu64 " cannot move: %s", number, obstacle);
    account->moves_asked++;
    return OB_OK;
}
