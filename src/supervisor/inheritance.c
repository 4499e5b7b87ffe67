/* The supervisor's state, on its way into a bequest and out of one. The names are read by other releases, so none may
 * change its meaning. Times are on `ob_now`'s clock, which is the machine's. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "supervisor/shared_layouts.h"
#include "supervisor/state.h"
#include "supervisor/store_host.h"

static const ob_field supervisor_fields[] = {
    OB_FIELD("sessions_started", NUMBER, ob_supervisor, sessions_started),
    OB_FIELD("refusals", NUMBER, ob_supervisor, refusals),
    OB_FIELD("crashes", NUMBER, ob_supervisor, crashes),
    OB_FIELD("has_gpu", FLAG, ob_supervisor, gpu_check.passed),
    {.name = NULL},
};

static const ob_field gpu_fields[] = {
    OB_FIELD("number", NUMBER, ob_gpu, number),
    OB_FIELD("name", TEXT, ob_gpu, name),
    {.name = NULL},
};

/* These count only for a key that the list no longer gives. */
static const ob_field terms_fields[] = {
    OB_FIELD("name", TEXT, ob_principal, terms.name),
    OB_FIELD("secret", BYTES, ob_principal, terms.secret),
    OB_FIELD("expires", NUMBER, ob_principal, terms.expires),
    OB_FIELD("gpus", TEXT, ob_principal, terms.gpus),
    OB_FIELD("memory", NUMBER, ob_principal, terms.memory),
    OB_FIELD("session_limit", NUMBER, ob_principal, terms.sessions),
    OB_FIELD("host_memory", NUMBER, ob_principal, terms.host_memory),
    OB_FIELD("store", NUMBER, ob_principal, terms.store),
    OB_FIELD("is_owner", FLAG, ob_principal, is_owner),
    OB_FIELD("is_replaced", FLAG, ob_principal, is_replaced),
    OB_FIELD("is_refused", FLAG, ob_principal, is_refused),
    OB_FIELD("evict_at", NUMBER, ob_principal, evict_at),
    OB_FIELD("revoke_at", NUMBER, ob_principal, revoke_at),
    {.name = NULL},
};

static const ob_field use_fields[] = {
    OB_FIELD("sessions_started", NUMBER, ob_principal, sessions_started),
    OB_FIELD("past_received", NUMBER, ob_principal, past_received),
    OB_FIELD("past_sent", NUMBER, ob_principal, past_sent),
    {.name = NULL},
};

static const ob_field session_fields[] = {
    OB_FIELD("id", BYTES, ob_session, id),
    OB_FIELD("secret", BYTES, ob_session, secret),
    OB_FIELD("request", NUMBER, ob_session, request),
    OB_FIELD("number", NUMBER, ob_session, number),
    OB_FIELD("started_at", NUMBER, ob_session, started_at),
    OB_FIELD("client", TEXT, ob_session, client),
    OB_FIELD("worker", NUMBER, ob_session, worker),
    OB_FIELD("release", TEXT, ob_session, release),
    OB_FIELD("is_ending", FLAG, ob_session, is_ending),
    OB_FIELD("has_no_slot", FLAG, ob_session, has_no_slot),
    OB_FIELD("wanted_since", NUMBER, ob_session, wanted_since),
    OB_FIELD("wanted_at", NUMBER, ob_session, wanted_at),
    {.name = NULL},
};

static const ob_field ending_fields[] = {OB_FIELD("id", BYTES, ob_ending, id), {.name = NULL}};

/* ---- Bequeathing ---- */

/* Oldest first. */
static void bequeath_sessions(const ob_supervisor *supervisor, const ob_principal *principal, ob_bequest_draft *draft,
                              yyjson_mut_val *list)
{
    const ob_session *each;
    LIST_FOREACH (each, &supervisor->sessions, entry) {
        if (each->principal != principal)
            continue;
        yyjson_mut_val *made = yyjson_mut_obj(draft->json.doc);
        yyjson_mut_arr_prepend(list, made);
        ob_bequest_put(draft, made, session_fields, each);
        ob_bequest_put_descriptor(draft, made, "channel", each->channel);
        ob_json_add_text(&draft->json, made, "why_evicted", each->why_evicted);
        yyjson_mut_obj_add_int(draft->json.doc, made, "account", each->account - principal->accounting->accounts);
    }
}

static void bequeath_keys(const ob_supervisor *supervisor, ob_bequest_draft *draft)
{
    yyjson_mut_doc *doc = draft->json.doc;
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(doc, draft->root, "keys");
    const ob_principal *each;
    TAILQ_FOREACH (each, &supervisor->principals, entry) {
        yyjson_mut_val *made = yyjson_mut_arr_add_obj(doc, list);
        ob_bequest_put(draft, made, terms_fields, each);
        ob_bequest_put(draft, made, use_fields, each);
        ob_bequest_put_descriptor(draft, made, "accounting", each->session_count > 0 ? each->accounting_fd : -1);
        bequeath_sessions(supervisor, each, draft, yyjson_mut_obj_add_arr(doc, made, "sessions"));
        ob_store_host_bequeath_clients(supervisor, each, draft, yyjson_mut_obj_add_arr(doc, made, "store_clients"));
    }
}

static void bequeath_endings(const ob_supervisor *supervisor, ob_bequest_draft *draft)
{
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(draft->json.doc, draft->root, "endings");
    size_t end = supervisor->ending_count;
    for (size_t i = end - ob_min(end, OB_COUNT(supervisor->endings)); i < end; i++) {
        const ob_ending *ending = &supervisor->endings[i % OB_COUNT(supervisor->endings)];
        yyjson_mut_val *made = yyjson_mut_arr_add_obj(draft->json.doc, list);
        ob_bequest_put(draft, made, ending_fields, ending);
        ob_json_add_text(&draft->json, made, "why", ending->why);
    }
}

void ob_inheritance_bequeath(const ob_supervisor *supervisor, ob_bequest_draft *draft)
{
    yyjson_mut_doc *doc = draft->json.doc;
    ob_shared_layouts_bequeath(draft);
    ob_bequest_put(draft, draft->root, supervisor_fields, supervisor);
    ob_bequest_put_descriptor(draft, draft->root, "locks", supervisor->locks);
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(doc, draft->root, "listeners");
    for (size_t i = 0; i < supervisor->listeners.count; i++)
        ob_bequest_put_listener(draft, list, &supervisor->listeners.addresses[i], supervisor->listeners.sockets[i]);
    list = yyjson_mut_obj_add_arr(doc, draft->root, "metrics");
    if (supervisor->http != NULL)
        ob_bequest_put_listener(draft, list, &supervisor->metrics_address, supervisor->metrics_socket);
    list = yyjson_mut_obj_add_arr(doc, draft->root, "gpus");
    for (size_t i = 0; i < supervisor->gpu_check.served.count; i++)
        ob_bequest_put(draft, yyjson_mut_arr_add_obj(doc, list), gpu_fields, &supervisor->gpu_check.served.gpus[i]);
    bequeath_keys(supervisor, draft);
    bequeath_endings(supervisor, draft);
    ob_store_host_bequeath(supervisor, draft);
}

/* ---- Inheriting. Nothing here may be noticed by a child, since it may be a rehearsal. ---- */

static yyjson_arr_iter iterate(yyjson_val *from, const char *name)
{
    return yyjson_arr_iter_with(yyjson_obj_get(from, name));
}

/* A copy that lasts as long as the supervisor. Null for a JSON null, and without memory. */
static const char *keep_text(ob_supervisor *supervisor, yyjson_val *from, const char *name)
{
    if (supervisor->inherited_texts == NULL)
        supervisor->inherited_texts = yyjson_mut_doc_new(NULL);
    return yyjson_mut_get_str(yyjson_val_mut_copy(supervisor->inherited_texts, yyjson_obj_get(from, name)));
}

static bool inherit_session(ob_supervisor *supervisor, ob_principal *principal, yyjson_val *from)
{
    ob_session session = {.supervisor = supervisor,
                          .principal = principal,
                          .why_evicted = keep_text(supervisor, from, "why_evicted"),
                          .channel = ob_bequest_copy_descriptor(from, "channel")};
    ob_bequest_get(from, session_fields, &session);
    size_t account = yyjson_get_uint(yyjson_obj_get(from, "account"));
    if (session.channel < 0 || account >= OB_MAX_SESSIONS)
        return false;
    session.account = &principal->accounting->accounts[account];
    principal->has_account[account] = true;
    principal->session_count++;
    return ob_session_inherit(&session);
}

static bool inherit_key(ob_supervisor *supervisor, yyjson_val *from, bool with_sessions)
{
    ob_principal earlier = {0};
    ob_bequest_get(from, terms_fields, &earlier);
    ob_principal *principal = ob_principals_inherit(supervisor, &earlier);
    if (principal == NULL)
        return false;
    ob_bequest_get(from, use_fields, principal);
    yyjson_arr_iter each = iterate(from, "sessions");
    if (with_sessions && yyjson_arr_iter_has_next(&each) &&
        ((principal->accounting_fd = ob_bequest_copy_descriptor(from, "accounting")) < 0 ||
         (principal->accounting = ob_accounting_map(principal->accounting_fd)) == NULL))
        return false;
    while (with_sessions && yyjson_arr_iter_has_next(&each)) {
        if (!inherit_session(supervisor, principal, yyjson_arr_iter_next(&each)))
            return false;
    }
    for (each = iterate(from, "store_clients"); yyjson_arr_iter_has_next(&each);) {
        if (!ob_store_host_inherit_client(supervisor, principal, yyjson_arr_iter_next(&each)))
            return false;
    }
    return true;
}

static void inherit_history(ob_supervisor *supervisor, yyjson_val *from)
{
    ob_bequest_get(from, supervisor_fields, supervisor);
    ob_gpu_list *served = &supervisor->gpu_check.served;
    yyjson_arr_iter each = iterate(from, "gpus");
    while (yyjson_arr_iter_has_next(&each) && served->count < OB_MAX_GPUS)
        ob_bequest_get(yyjson_arr_iter_next(&each), gpu_fields, &served->gpus[served->count++]);
    for (each = iterate(from, "endings"); yyjson_arr_iter_has_next(&each);) {
        yyjson_val *listed = yyjson_arr_iter_next(&each);
        ob_ending ending = {.why = keep_text(supervisor, listed, "why")};
        ob_bequest_get(listed, ending_fields, &ending);
        if (ending.why != NULL)
            supervisor->endings[supervisor->ending_count++ % OB_COUNT(supervisor->endings)] = ending;
    }
}

/* Whether a program would lose by it if its worker were left behind. */
static bool has_lasting_sessions(yyjson_val *from)
{
    for (yyjson_arr_iter keys = iterate(from, "keys"); yyjson_arr_iter_has_next(&keys);) {
        for (yyjson_arr_iter each = iterate(yyjson_arr_iter_next(&keys), "sessions");
             yyjson_arr_iter_has_next(&each);) {
            ob_session session = {0};
            ob_bequest_get(yyjson_arr_iter_next(&each), session_fields, &session);
            if (!session.is_ending && session.request != OB_REQUEST_STATUS && session.request != OB_REQUEST_SMI)
                return true;
        }
    }
    return false;
}

/* A client that finds nobody at its server's address takes its session for lost. */
static ob_status check_listeners(const ob_supervisor *supervisor, yyjson_val *from, ob_error *error)
{
    for (yyjson_arr_iter each = iterate(from, "listeners"); yyjson_arr_iter_has_next(&each);) {
        yyjson_val *address = yyjson_obj_get(yyjson_arr_iter_next(&each), "address");
        bool is_kept = false;
        for (size_t i = 0; i < supervisor->listeners.count; i++)
            is_kept |= yyjson_equals_str(address, ob_address_format(&supervisor->listeners.addresses[i]).text);
        if (!is_kept)
            return ob_error_set(error, OB_INVALID,
                                "--listen no longer has %.300s, where sessions may have to resume; keep it until they "
                                "have ended",
                                yyjson_get_str(address));
    }
    return OB_OK;
}

ob_status ob_inheritance_take(ob_supervisor *supervisor, const ob_bequest *bequest, ob_error *error)
{
    const char *change = ob_shared_layouts_find_change(bequest, OB_WORKERS);
    bool has_sessions = has_lasting_sessions(bequest->root);
    if (change != NULL && has_sessions)
        return ob_error_set(error, OB_VERSION,
                            "release " OB_VERSION_STRING " cannot look after the running sessions, because their %.60s "
                            "differs; restart when they have ended",
                            change);
    inherit_history(supervisor, bequest->root);
    bool is_taken = dup3(ob_bequest_descriptor(bequest->root, "locks"), supervisor->locks, O_CLOEXEC) >= 0;
    for (yyjson_arr_iter each = iterate(bequest->root, "keys"); is_taken && yyjson_arr_iter_has_next(&each);)
        is_taken = inherit_key(supervisor, yyjson_arr_iter_next(&each), change == NULL);
    if (!is_taken)
        return ob_error_set(error, OB_SYSTEM, "the sessions could not be taken over (%s); raise the server's limits",
                            strerror(errno));
    return has_sessions || ob_store_host_has_clients(supervisor) ? check_listeners(supervisor, bequest->root, error)
                                                                 : OB_OK;
}

bool ob_inheritance_owners_key(const ob_bequest *bequest, ob_secret *secret)
{
    ob_principal owner = {0};
    ob_bequest_get(yyjson_arr_get_first(yyjson_obj_get(bequest->root, "keys")), terms_fields, &owner);
    *secret = owner.terms.secret;
    return owner.is_owner;
}
