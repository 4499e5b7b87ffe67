/* Principals: the keys that the server takes, each with its limits and its accounting. This file reads the list of keys
 * again when that changes, and ends the sessions of a key that has left it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "job/key.h"
#include "supervisor/key_caches.h"
#include "supervisor/orphaned_snapshots.h"
#include "supervisor/state.h"

/* An editor may empty a file, or move it away, just before it writes the new text. */
#define VANISHING_PATIENCE (1500 * OB_MILLISECOND)
#define MISSING_LIST_PATIENCE (30 * OB_SECOND)

/* An editor may be halfway through the text. */
#define EVICTION_DELAY OB_SECOND
#define REVOCATION_DELAY (5 * OB_SECOND)

static ob_principal *add(ob_supervisor *supervisor, const ob_key_terms *terms)
{
    ob_principal *principal = calloc(1, sizeof *principal);
    if (principal != NULL) {
        principal->terms = *terms;
        TAILQ_INSERT_TAIL(&supervisor->principals, principal, entry);
    }
    return principal;
}

bool ob_principals_add_owner(ob_supervisor *supervisor, const ob_secret *key)
{
    ob_principal *owner = add(supervisor, &(ob_key_terms){.name = OB_OWNER_NAME, .secret = *key});
    if (owner != NULL)
        owner->is_owner = true;
    return owner != NULL;
}

static void discard(ob_supervisor *supervisor, ob_principal *principal)
{
    TAILQ_REMOVE(&supervisor->principals, principal, entry);
    if (principal->accounting != NULL)
        ob_accounting_destroy(principal->accounting, principal->accounting_fd);
    explicit_bzero(principal, sizeof *principal);
    free(principal);
}

void ob_principals_free(ob_supervisor *supervisor)
{
    for (ob_principal *each = TAILQ_FIRST(&supervisor->principals), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, entry);
        discard(supervisor, each);
    }
}

static ob_principal *find_by_secret(ob_supervisor *supervisor, const ob_secret *secret)
{
    ob_principal *each = TAILQ_FIRST(&supervisor->principals);
    while (each != NULL && (each->is_replaced || !ob_secret_equal(&each->terms.secret, secret)))
        each = TAILQ_NEXT(each, entry);
    return each;
}

static void publish_limits(const ob_supervisor *supervisor, const ob_principal *principal)
{
    principal->accounting->memory_limit = principal->terms.memory;
    principal->accounting->host_limit = ob_principal_host_limit(supervisor, principal);
}

static void plan(int64_t *at, int64_t delay)
{
    if (*at == 0 || *at > ob_now() + delay)
        *at = ob_now() + delay;
}

/* A list that is missing or empty says nothing of any one key: its disk may be away. */
static void follow_trace(ob_principal *principal, ob_key_trace trace, bool has_list)
{
    if (trace == OB_KEY_MISTYPED && !principal->is_refused)
        ob_log("warning: the key %s seems mistyped in the list, so it starts no sessions; those it has go on",
               principal->terms.name);
    if (trace != OB_KEY_BESIDE_MISTAKE)
        principal->is_refused = trace != OB_KEY_LISTED;
    if (trace >= OB_KEY_MENTIONED)
        plan(&principal->evict_at, has_list ? EVICTION_DELAY : MISSING_LIST_PATIENCE);
    else
        principal->evict_at = 0;
    if (trace == OB_KEY_ABSENT && has_list)
        plan(&principal->revoke_at, REVOCATION_DELAY);
    else
        principal->revoke_at = 0;
}

static void adopt(ob_supervisor *supervisor, const ob_key_list *list, bool has_list)
{
    ob_principal *principal;
    TAILQ_FOREACH (principal, &supervisor->principals, entry) {
        if (!principal->is_owner && !principal->is_replaced)
            follow_trace(principal, ob_key_list_trace(list, &principal->terms.secret), has_list);
    }
    for (const ob_key_terms *key = list->keys; key < list->keys + list->count; key++) {
        if ((principal = find_by_secret(supervisor, &key->secret)) == NULL)
            principal = add(supervisor, key);
        supervisor->key_list.is_unfinished |= principal == NULL;
        if (principal == NULL || principal->is_owner) {
            ob_log("warning: the key %s is ignored: %s", key->name,
                   principal == NULL ? "out of memory" : "it is the owner's, which has no limits");
            continue;
        }
        principal->terms = *key;
        principal->is_revoked = false;
        if (principal->accounting != NULL)
            publish_limits(supervisor, principal);
    }
}

ob_principal *ob_principals_inherit(ob_supervisor *supervisor, const ob_principal *earlier)
{
    ob_principal *principal = find_by_secret(supervisor, &earlier->terms.secret);
    if (principal != NULL && principal->is_owner == earlier->is_owner && !earlier->is_replaced)
        return principal;
    /* Its rights may not grow or shrink under its workers, so a key that has changed its role starts afresh. */
    bool has_changed_role = principal != NULL || earlier->is_owner;
    if ((principal = add(supervisor, &earlier->terms)) == NULL)
        return NULL;
    principal->is_replaced = has_changed_role || earlier->is_replaced;
    principal->is_refused = principal->is_replaced || earlier->is_refused;
    principal->evict_at = earlier->evict_at;
    principal->revoke_at = earlier->revoke_at;
    return principal;
}

void ob_principals_take_over(ob_supervisor *supervisor)
{
    static const ob_key_list none;
    if (supervisor->options.key_list == NULL)
        adopt(supervisor, &none, true);
    supervisor->key_list.is_unfinished = true;
    ob_principals_review(supervisor);
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_ino == b->st_ino && a->st_size == b->st_size && a->st_ctim.tv_sec == b->st_ctim.tv_sec &&
           a->st_ctim.tv_nsec == b->st_ctim.tv_nsec;
}

ob_status ob_principals_read(ob_supervisor *supervisor, ob_error *error)
{
    struct stat file = {0};
    const char *path = supervisor->options.key_list;
    if (path == NULL)
        return OB_OK;
    if (stat(path, &file) != 0)
        file = (struct stat){0};
    if (file.st_size > 0 || supervisor->key_list.file.st_size == 0)
        supervisor->key_list.vanished_at = 0;
    else if (supervisor->key_list.vanished_at == 0)
        supervisor->key_list.vanished_at = ob_now();
    bool is_known = is_same_file(&file, &supervisor->key_list.file);
    if ((is_known && !supervisor->key_list.is_unfinished) ||
        (supervisor->key_list.vanished_at != 0 && ob_now() - supervisor->key_list.vanished_at < VANISHING_PATIENCE))
        return OB_OK;

    static ob_key_list list;
    ob_status status = supervisor->options.read_key_list(path, &list, error);
    supervisor->key_list.file = file;
    supervisor->key_list.is_broken = status != OB_OK;
    supervisor->key_list.is_unfinished = status != OB_OK && status != OB_INVALID;
    if (list.is_text)
        adopt(supervisor, &list, file.st_size > 0);
    if (status == OB_OK) {
        ob_key_warn_if_exposed(path);
        ob_log_with((ob_log_fields){.event = "keys_read"}, "%zu more key%s in %s", list.count,
                    list.count == 1 ? "" : "s", path);
    }
    explicit_bzero(&list, sizeof list);
    return is_known ? OB_OK : status; /* it has been reported */
}

void ob_principals_clear_away(const ob_supervisor *supervisor)
{
    if (supervisor->key_list.file.st_size == 0)
        return;
    ob_key_caches_review(supervisor);
    ob_orphaned_snapshots_report_all(supervisor);
}

static void forget(ob_supervisor *supervisor, ob_principal *principal)
{
    char id[OB_KEY_ID_DIGITS + 1];
    ob_log_with((ob_log_fields){.event = "key_revoked", .key = principal->terms.name},
                "the key %s has left the list; its caches are deleted, and its tensors freed", principal->terms.name);
    if (supervisor->options.store_dir != NULL && ob_principal_make_id(principal, id))
        ob_orphaned_snapshots_report(supervisor->options.store_dir, id, principal->terms.name);
    discard(supervisor, principal);
    ob_key_caches_review(supervisor);
}

static bool has_come(int64_t time)
{
    return time != 0 && ob_now() >= time;
}

void ob_principals_review(ob_supervisor *supervisor)
{
    ob_error error;
    if (ob_principals_read(supervisor, &error) != OB_OK)
        ob_log_with((ob_log_fields){.event = "keys_unreadable"},
                    "warning: a key whose entry cannot be read stays as it was: %s", error.message);
    for (ob_principal *each = TAILQ_FIRST(&supervisor->principals), *next; each != NULL; each = next) {
        next = TAILQ_NEXT(each, entry);
        each->is_revoked = each->is_replaced || has_come(each->revoke_at);
        if (each->is_replaced)
            ob_sessions_evict(supervisor, each, "its key was replaced");
        else if (has_come(each->evict_at))
            ob_sessions_evict(supervisor, each, "its key was revoked");
        else if (ob_key_has_expired(&each->terms))
            ob_sessions_evict(supervisor, each, "its key has expired");
        if (each->is_replaced && each->session_count == 0)
            discard(supervisor, each);
        else if (each->is_revoked && each->session_count == 0)
            forget(supervisor, each);
    }
}

/* Nothing on the wire names the key, so each is tried, and the time taken does not tell which one fitted. */
ob_principal *ob_principals_identify(ob_supervisor *supervisor, const ob_transcript *transcript, const ob_secret *proof,
                                     ob_greeting_secrets *secrets)
{
    ob_principals_review(supervisor);
    ob_principal *each, *found = NULL;
    TAILQ_FOREACH (each, &supervisor->principals, entry) {
        ob_greeting_secrets derived;
        if (!each->is_refused && ob_greeting_check(transcript, &each->terms.secret, proof, &derived)) {
            found = each;
            *secrets = derived;
        }
    }
    return found;
}

ob_account *ob_principal_open_account(const ob_supervisor *supervisor, ob_principal *principal, unsigned *index)
{
    if (principal->accounting == NULL &&
        (principal->accounting = ob_accounting_create(&principal->accounting_fd)) == NULL)
        return NULL;
    publish_limits(supervisor, principal);
    for (*index = 0; principal->has_account[*index];)
        ++*index;
    principal->has_account[*index] = true;
    principal->session_count++;
    if (principal->accounting->account_count <= *index)
        principal->accounting->account_count = *index + 1;
    principal->accounting->accounts[*index].active_at = ob_now();
    return &principal->accounting->accounts[*index];
}

void ob_principal_close_account(ob_principal *principal, ob_account *account)
{
    principal->past_received += account->received;
    principal->past_sent += account->sent;
    principal->has_account[account - principal->accounting->accounts] = false;
    principal->session_count--;
    memset(account, 0, sizeof *account);
}
