/* Answers a worker that lacks memory. What connected sessions only hold ahead goes first. */
#include <string.h>

#include "base/clock.h"
#include "supervisor/state.h"

/* A client that is stopped gives nothing back. */
#define RECALL_PATIENCE (4 * OB_SECOND)

/* Of `figures`, one for each of the session's devices: the part that would help the asker. */
static uint64_t of_use(const ob_session *session, const _Atomic uint64_t *figures, const ob_session *asker,
                       const ob_shortage *shortage)
{
    const ob_account *account = session->account;
    if (session == asker || account->cut_at != 0 || account->rest != OB_AWAKE || session->is_ending)
        return 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < OB_MAX_GPUS; i++) {
        if (shortage->of == OB_RESOURCE_GPU ? strncmp(account->device_names[i], shortage->gpu, OB_GPU_NAME_SIZE) == 0
                                            : session->principal == asker->principal)
            bytes += figures[i];
    }
    return bytes;
}

/* Returns what may still be expected. */
static uint64_t recall(const ob_session *session, uint64_t ahead)
{
    int64_t now = ob_now(), since = 0;
    bool is_new = ahead > 0 && atomic_compare_exchange_strong(&session->account->recalled_at, &since, now);
    return is_new || (since <= now && since > now - RECALL_PATIENCE) ? ahead : 0;
}

ob_room_answer ob_shortage_answer(ob_supervisor *supervisor, const ob_session *asker, const ob_shortage *shortage)
{
    if (shortage->of == OB_RESOURCE_KEY_HOST)
        return ob_disconnected_make_room(supervisor, asker, shortage);
    uint64_t held = 0, recalled = 0;
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        uint64_t its_own = of_use(each, each->account->device_memory, asker, shortage);
        uint64_t spares = ob_min(each->account->spares + each->account->spare_chunks, its_own);
        held += its_own;
        recalled += recall(each, of_use(each, each->account->headroom, asker, shortage) + spares);
    }
    if (recalled > 0)
        return OB_ROOM_RECALLED;
    ob_room_answer answer = ob_disconnected_make_room(supervisor, asker, shortage);
    return answer == OB_ROOM_NONE && held > 0 && held >= shortage->bytes ? OB_ROOM_PERHAPS : answer;
}
