#include "supervisor/shared_layouts.h"

#include "link/greeting.h"
#include "server/core/room.h"
#include "supervisor/child/store_notes.h"
#include "supervisor/process/spawn.h"

/* Raise one when bytes keep their place and change their meaning, as when an enumeration is renumbered. */
enum { WORKERS_REVISION = 1, STORE_REVISION = 1 };

/* A member's offset and size, or a figure and zero. A list of them ends with a null name. */
typedef struct part {
    const char *name;
    size_t first, second;
} part;

#define MEMBER(type, member) #type "." #member, offsetof(type, member), sizeof(((type *)NULL)->member)
#define SIZE(type) #type, 0, sizeof(type)

/* Both kinds of children are handed connections, whose clients keep the protocol with which they began. */
static const part for_all[] = {
    {"protocol", OB_PROTOCOL_VERSION, 0},
    {SIZE(ob_handover)},
    {MEMBER(ob_handover, secret)},
    {MEMBER(ob_handover, lane)},
    {MEMBER(ob_handover, scheme)},
    {MEMBER(ob_handover, settings.bulk_lanes)},
    {MEMBER(ob_handover, settings.socket_buffer)},
    {MEMBER(ob_handover, settings.grace)},
    {MEMBER(ob_handover, settings.silence)},
    {MEMBER(ob_handover, settings.key_lifetime)},
    {MEMBER(ob_handover, settings.unencrypted)},
    {MEMBER(ob_handover, settings.cpus)},
    {.name = NULL},
};

static const part for_workers[] = {
    {"revision", WORKERS_REVISION, 0},
    {SIZE(ob_shortage)},
    {MEMBER(ob_shortage, bytes)},
    {MEMBER(ob_shortage, of)},
    {MEMBER(ob_shortage, gpu)},
    {SIZE(ob_accounting)},
    {MEMBER(ob_accounting, memory_limit)},
    {MEMBER(ob_accounting, host_limit)},
    {MEMBER(ob_accounting, account_count)},
    {MEMBER(ob_accounting, accounts)},
    {SIZE(ob_account)},
    {MEMBER(ob_account, received)},
    {MEMBER(ob_account, has_no_slot)},
    {MEMBER(ob_account, sent)},
    {MEMBER(ob_account, memory)},
    {MEMBER(ob_account, is_set_aside)},
    {MEMBER(ob_account, host_memory)},
    {MEMBER(ob_account, host_overhead)},
    {MEMBER(ob_account, wanted_at)},
    {MEMBER(ob_account, stayed_at)},
    {MEMBER(ob_account, stops_at)},
    {MEMBER(ob_account, room_answer)},
    {MEMBER(ob_account, active_at)},
    {MEMBER(ob_account, cut_at)},
    {MEMBER(ob_account, rest)},
    {MEMBER(ob_account, is_storing)},
    {MEMBER(ob_account, devices)},
    {MEMBER(ob_account, device_names)},
    {MEMBER(ob_account, device_memory)},
    {MEMBER(ob_account, headroom)},
    {MEMBER(ob_account, spares)},
    {MEMBER(ob_account, spare_chunks)},
    {MEMBER(ob_account, recalled_at)},
    {MEMBER(ob_account, worker_pid)},
    {MEMBER(ob_account, client_pid)},
    {MEMBER(ob_account, client_pid_space)},
    {MEMBER(ob_account, end_reason)},
    {MEMBER(ob_account, mobility)},
    {MEMBER(ob_account, moves_asked)},
    {MEMBER(ob_account, moves_failed)},
    {MEMBER(ob_account, move_obstacle)},
    {MEMBER(ob_account, move_failure)},
    {.name = NULL},
};

static const part for_store[] = {
    {"revision", STORE_REVISION, 0},
    {"key_records", OB_STORE_KEY_RECORDS, 0},
    {SIZE(ob_key_record)},
    {MEMBER(ob_key_record, id)},
    {MEMBER(ob_key_record, name)},
    {MEMBER(ob_key_record, quota.limit)},
    {MEMBER(ob_key_record, quota.used)},
    {MEMBER(ob_key_record, quota.is_listed)},
    {MEMBER(ob_key_record, clients)},
    {MEMBER(ob_key_record, users)},
    {MEMBER(ob_key_record, is_unread)},
    {MEMBER(ob_key_record, written_count)},
    {MEMBER(ob_key_record, written)},
    {SIZE(ob_key_limit)},
    {MEMBER(ob_key_limit, identity.id)},
    {MEMBER(ob_key_limit, identity.name)},
    {MEMBER(ob_key_limit, limit)},
    {SIZE(ob_settings_note)},
    {MEMBER(ob_settings_note, save_within)},
    {MEMBER(ob_settings_note, key_count)},
    {MEMBER(ob_settings_note, keys)},
    {SIZE(ob_client_note)},
    {MEMBER(ob_client_note, identity)},
    {SIZE(ob_store_report)},
    {MEMBER(ob_store_report, has_saved_all)},
    {MEMBER(ob_store_report, bytes)},
    {.name = NULL},
};

static const struct {
    const char *name;
    const part *parts;
} layouts[] = {[OB_WORKERS] = {"workers", for_workers}, [OB_STORE_PROCESS] = {"store", for_store}};

static void put_parts(yyjson_mut_doc *doc, yyjson_mut_val *to, const part *each)
{
    for (; each->name != NULL; each++) {
        yyjson_mut_val *pair = yyjson_mut_obj_add_arr(doc, to, each->name);
        yyjson_mut_arr_add_uint(doc, pair, each->first);
        yyjson_mut_arr_add_uint(doc, pair, each->second);
    }
}

void ob_shared_layouts_bequeath(ob_bequest_draft *draft)
{
    yyjson_mut_doc *doc = draft->json.doc;
    yyjson_mut_val *all = yyjson_mut_obj_add_obj(doc, draft->root, "layouts");
    for (size_t i = 0; i < OB_COUNT(layouts); i++) {
        yyjson_mut_val *made = yyjson_mut_obj_add_obj(doc, all, layouts[i].name);
        put_parts(doc, made, for_all);
        put_parts(doc, made, layouts[i].parts);
    }
}

static bool has_part(const part *each, yyjson_val *name)
{
    while (each->name != NULL && !yyjson_equals_str(name, each->name))
        each++;
    yyjson_val *pair = yyjson_obj_iter_get_val(name);
    return each->name != NULL && yyjson_get_uint(yyjson_arr_get(pair, 0)) == each->first &&
           yyjson_get_uint(yyjson_arr_get(pair, 1)) == each->second;
}

/* A part that only this build has lies in what were spare bytes, which older children leave zero. */
const char *ob_shared_layouts_find_change(const ob_bequest *bequest, ob_child_kind kind)
{
    yyjson_val *earlier = yyjson_obj_get(yyjson_obj_get(bequest->root, "layouts"), layouts[kind].name);
    yyjson_obj_iter each = yyjson_obj_iter_with(earlier);
    for (yyjson_val *name; (name = yyjson_obj_iter_next(&each)) != NULL;) {
        if (!has_part(for_all, name) && !has_part(layouts[kind].parts, name))
            return yyjson_get_str(name);
    }
    return NULL;
}
