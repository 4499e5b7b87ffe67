/* What becomes of sessions whose clients are cut off. Each is kept while nobody needs its resources. Then it parks,
 * which moves its GPU memory to host memory, and it is ended only if that does not help. docs/server/operating.md has
 * the rules. */
#include <string.h>

#include "base/clock.h"
#include "supervisor/state.h"

/* No cut shorter than this costs a session its life. */
#define SHELTER (15 * OB_SECOND)

/* A worker tries to park about once a second while its memory is wanted, and may have to wait for its turn. */
#define FRESH (3 * OB_SECOND)
#define PARKING_PATIENCE (300 * OB_SECOND)

static int64_t shelter(const ob_supervisor *supervisor)
{
    return (int64_t)ob_min(SHELTER, (size_t)supervisor->common.grace / 4);
}

/* Negative while it is connected. */
static int64_t cut_for(const ob_session *session)
{
    int64_t cut_at = session->account->cut_at, now = ob_now();
    return cut_at > 0 && cut_at <= now ? now - cut_at : -1;
}

/* How long it had been cut when its worker last found that it cannot park. Negative if it has not. */
static int64_t stayed_after(const ob_session *session)
{
    int64_t stayed_at = session->account->stayed_at, cut_at = session->account->cut_at;
    return cut_at > 0 && stayed_at >= cut_at ? stayed_at - cut_at : -1;
}

bool ob_session_is_disconnected(const ob_supervisor *supervisor, const ob_session *session)
{
    return cut_for(session) >= shelter(supervisor);
}

/* ---- Memory ---- */

static uint64_t held_on(const ob_account *account, const char *gpu)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < OB_MAX_GPUS; i++) {
        if (strncmp(account->device_names[i], gpu, OB_GPU_NAME_SIZE) == 0)
            bytes += account->device_memory[i];
    }
    return bytes;
}

/* What `session` could give up of what the asker lacks. */
static uint64_t could_give(const ob_session *session, const ob_session *asker, const ob_shortage *shortage)
{
    const ob_account *account = session->account;
    if (session == asker || (cut_for(session) < 0 && !session->is_ending))
        return 0;
    if (shortage->of == OB_RESOURCE_GPU)
        return account->rest == OB_AWAKE ? held_on(account, shortage->gpu) : 0;
    if (session->principal != asker->principal)
        return 0;
    return shortage->of == OB_RESOURCE_KEY_HOST ? ob_account_host_memory(account) : ob_account_counted_memory(account);
}

static void ask_to_park(ob_session *session)
{
    int64_t now = ob_now();
    if (now - session->wanted_at > FRESH)
        session->wanted_since = now;
    session->account->wanted_at = session->wanted_at = now;
}

static bool cannot_park(const ob_supervisor *supervisor, const ob_session *session)
{
    return (stayed_after(session) >= shelter(supervisor) && session->account->stayed_at >= session->wanted_since) ||
           ob_now() - session->wanted_since > PARKING_PATIENCE;
}

/* As few as possible are ended: the longest cut of those that are enough alone, or else the largest. */
static ob_session *choose_victim(const ob_supervisor *supervisor, const ob_session *asker, const ob_shortage *shortage,
                                 uint64_t lacking)
{
    ob_session *each, *chosen = NULL;
    uint64_t most = 0;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        uint64_t bytes = ob_min(could_give(each, asker, shortage), lacking);
        if (bytes == 0 || each->is_ending || !ob_session_is_disconnected(supervisor, each) ||
            (shortage->of != OB_RESOURCE_KEY_HOST && !cannot_park(supervisor, each)))
            continue;
        if (bytes > most || (bytes == most && cut_for(each) > cut_for(chosen))) {
            chosen = each;
            most = bytes;
        }
    }
    return chosen;
}

ob_room_answer ob_disconnected_make_room(ob_supervisor *supervisor, const ob_session *asker,
                                         const ob_shortage *shortage)
{
    static const char *const reasons[OB_RESOURCES] = {
        [OB_RESOURCE_GPU] = "it was cut off and could not park, and another session needed its GPU memory",
        [OB_RESOURCE_KEY_MEMORY] = "it was cut off and could not park, and another session needed the key's GPU memory",
        [OB_RESOURCE_KEY_HOST] = "it was cut off, and another session of its key needed the key's host memory",
    };
    uint64_t all = 0, coming = 0;
    ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        all += could_give(each, asker, shortage);
    if (all == 0 || all < shortage->bytes)
        return OB_ROOM_NONE;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        uint64_t bytes = could_give(each, asker, shortage);
        bool parking_helps = bytes > 0 && shortage->of != OB_RESOURCE_KEY_HOST;
        if (parking_helps)
            ask_to_park(each);
        coming += each->is_ending || (parking_helps && !cannot_park(supervisor, each)) ? bytes : 0;
    }
    if (coming < shortage->bytes &&
        (each = choose_victim(supervisor, asker, shortage, shortage->bytes - coming)) != NULL)
        ob_session_evict(each, reasons[shortage->of]);
    return OB_ROOM_COMING;
}

/* ---- Slots ---- */

size_t ob_disconnected_count_slots(const ob_supervisor *supervisor, const ob_principal *principal, bool with_cut)
{
    size_t count = 0;
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry)
        count += each->principal == principal && ob_session_is_cuda(each) && !each->has_no_slot &&
                 (with_cut || cut_for(each) < 0);
    return count;
}

void ob_disconnected_share_slots(ob_supervisor *supervisor)
{
    ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        size_t limit = each->principal->terms.sessions;
        if (each->has_no_slot && cut_for(each) < 0 &&
            (limit == 0 || ob_disconnected_count_slots(supervisor, each->principal, false) < limit))
            each->account->has_no_slot = each->has_no_slot = false;
    }
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        size_t limit = each->principal->terms.sessions;
        if (limit != 0 && ob_session_is_cuda(each) && !each->has_no_slot && cut_for(each) >= 0 &&
            ob_disconnected_count_slots(supervisor, each->principal, true) > limit)
            each->account->has_no_slot = each->has_no_slot = true;
    }
}

void ob_disconnected_free_a_worker(ob_supervisor *supervisor)
{
    ob_session *each, *longest = NULL;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        if (each->is_ending)
            return;
        if (ob_session_is_disconnected(supervisor, each) && (longest == NULL || cut_for(each) > cut_for(longest)))
            longest = each;
    }
    if (longest != NULL)
        ob_session_evict(longest, "it was cut off, and the server had no room for another session");
}

/* ---- Time ---- */

int64_t ob_disconnected_time_limit(const ob_supervisor *supervisor)
{
    return (int64_t)ob_max((size_t)supervisor->common.grace, (size_t)supervisor->options.keep_parked);
}

void ob_disconnected_review(ob_supervisor *supervisor)
{
    ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        if (cut_for(each) > ob_disconnected_time_limit(supervisor))
            ob_session_evict(each, "its connection did not come back in time");
        else if (stayed_after(each) > supervisor->common.grace)
            ob_session_evict(each, "its connection did not come back in time, and it is not parked");
    }
    ob_disconnected_share_slots(supervisor);
}

/* ---- For a client that comes back too late ---- */

void ob_disconnected_note_end(ob_supervisor *supervisor, const ob_session *session, const char *why)
{
    supervisor->endings[supervisor->ending_count++ % OB_COUNT(supervisor->endings)] = (ob_ending){session->id, why};
}

const char *ob_disconnected_explain(const ob_supervisor *supervisor, const ob_session_id *id)
{
    for (size_t i = 0; i < ob_min(supervisor->ending_count, OB_COUNT(supervisor->endings)); i++) {
        if (memcmp(&supervisor->endings[i].id, id, sizeof *id) == 0)
            return supervisor->endings[i].why;
    }
    return "";
}
