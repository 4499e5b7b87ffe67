#include "server/core/handles.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/registry.h"
#include "generated/server_calls.h"
#include "server/core/outbox.h"

/* Well above the client's limit, which gives the program an error that it can survive. Here the driver has already made
 * the object, so only the end of the session bounds the memory. */
enum { MAX_KINDS = 64 }; /* at most */
enum { MAX_ENTRIES = 2 * OB_MAX_HANDLES };

typedef struct entry {
    ob_node node;
    void *real;
    void *notes;
} entry;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_registry by_handle;
static ob_table by_real;
static uint64_t window_start, handles_end, last_handle;
static _Thread_local ob_handle next_name;
static _Thread_local ob_handle_trail *trail;
static _Atomic size_t counts[MAX_KINDS];

void ob_handles_start(ob_window window)
{
    window_start = last_handle = window.start;
    handles_end = ob_window_host_zone(window);
}

static void forget_real(const entry *gone)
{
    /* The driver may already have given the same address to something else. */
    if (ob_table_get(&by_real, ob_handle_of(gone->real)) == gone)
        ob_table_remove(&by_real, ob_handle_of(gone->real));
}

static void release_entry(ob_node *node)
{
    entry *gone = (entry *)node;
    counts[node->kind]--;
    forget_real(gone);
    free(gone->notes);
    free(gone);
}

static entry *find(ob_handle handle)
{
    return (entry *)ob_registry_find(&by_handle, handle);
}

static entry *find_of_kind(ob_handle_kind kind, ob_handle handle)
{
    entry *found = find(handle);
    if (found == NULL || found->node.kind == (int)kind)
        return found;
    return kind == OB_HANDLE_CUfunction && found->node.kind == OB_HANDLE_CUkernel ? found : NULL;
}

static void add_to_trail(ob_buffer *names, ob_handle handle)
{
    uint8_t *at = ob_buffer_extend(names, sizeof handle);
    if (at != NULL)
        memcpy(at, &handle, sizeof handle);
    trail->is_broken |= at == NULL;
}

static entry *add(ob_handle_kind kind, ob_handle handle, void *real, ob_handle owner)
{
    if (by_handle.nodes.count >= MAX_ENTRIES)
        ob_outbox_give_up("the program holds %d handles, which is the limit; destroy those that are no longer used",
                          MAX_ENTRIES);
    entry *added = calloc(1, sizeof *added);
    if (added == NULL)
        return NULL;
    *added = (entry){.node = {.id = handle, .kind = (int)kind, .release = release_entry}, .real = real};
    if (!ob_registry_add(&by_handle, &added->node, ob_registry_find(&by_handle, owner))) {
        free(added);
        return NULL;
    }
    counts[kind]++;
    if (trail != NULL)
        add_to_trail(&trail->made, handle);
    if (!ob_table_put(&by_real, ob_handle_of(real), added)) {
        ob_registry_remove(&by_handle, &added->node);
        return NULL;
    }
    return added;
}

static bool stands_for_itself(ob_handle_kind kind, ob_handle handle)
{
    return handle == 0 || (kind == OB_HANDLE_CUstream && handle == ob_handle_of(CU_STREAM_LEGACY));
}

bool ob_handles_import(ob_handle_kind kind, ob_handle handle, void **real)
{
    if (stands_for_itself(kind, handle)) {
        *real = ob_pointer_to(handle);
        return true;
    }
    pthread_mutex_lock(&lock);
    entry *found = find_of_kind(kind, handle);
    *real = found != NULL ? found->real : NULL;
    pthread_mutex_unlock(&lock);
    return found != NULL;
}

static void move_to_owner(entry *moved, ob_handle owner)
{
    ob_node *wanted = ob_registry_find(&by_handle, owner);
    for (const ob_node *above = wanted; above != NULL; above = above->owner)
        if (above == &moved->node)
            return;
    if (wanted != NULL)
        ob_registry_set_owner(&moved->node, wanted);
}

static entry *export_as_dictated(ob_handle_kind kind, void *real, ob_handle owner)
{
    size_t index = trail->exported.size / sizeof(ob_handle);
    ob_handle name = index < trail->dictated_count ? trail->dictated[index] : 0;
    entry *found = name != 0 && find(name) == NULL ? add(kind, name, real, owner) : find_of_kind(kind, name);
    trail->is_broken |= found == NULL || found->real != real;
    if (found != NULL)
        move_to_owner(found, owner);
    return found;
}

ob_handle ob_handles_export(ob_handle_kind kind, void *real, ob_handle owner, bool is_new)
{
    if (stands_for_itself(kind, ob_handle_of(real)))
        return ob_handle_of(real);
    pthread_mutex_lock(&lock);
    entry *found = is_new ? NULL : ob_table_get(&by_real, ob_handle_of(real));
    if (trail != NULL && trail->dictated != NULL)
        found = export_as_dictated(kind, real, owner);
    else if (found != NULL && find_of_kind(kind, found->node.id) != NULL)
        move_to_owner(found, owner);
    else if (is_new && next_name != 0 && find(next_name) == NULL)
        found = add(kind, next_name, real, owner);
    else
        found = add(kind, last_handle += OB_HANDLE_STEP, real, owner);
    if (is_new)
        next_name = 0;
    ob_handle handle = found != NULL ? found->node.id : 0;
    if (trail != NULL)
        add_to_trail(&trail->exported, handle);
    pthread_mutex_unlock(&lock);
    return handle;
}

bool ob_handles_knows(ob_handle_kind kind, const void *real)
{
    return ob_handles_name_of(kind, real) != 0;
}

bool ob_handles_is_free(ob_handle handle)
{
    pthread_mutex_lock(&lock);
    bool taken = find(handle) != NULL;
    pthread_mutex_unlock(&lock);
    return !taken && handle >= window_start && handle < handles_end &&
           handle % OB_HANDLE_STEP == OB_HANDLE_PICKED_BY_CLIENT;
}

CUresult ob_handles_adopt(ob_handle_kind kind, ob_handle handle, void *real, ob_handle owner)
{
    pthread_mutex_lock(&lock);
    CUresult result = CUDA_ERROR_INVALID_HANDLE;
    if (find(handle) == NULL)
        result = add(kind, handle, real, owner) != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult ob_serve_obNameNext(ob_handle name)
{
    next_name = ob_handles_is_free(name) ? name : 0;
    return next_name != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

void ob_handles_redirect(ob_handle handle, void *real)
{
    pthread_mutex_lock(&lock);
    entry *found = find(handle);
    if (found != NULL) {
        forget_real(found);
        found->real = real;
    }
    pthread_mutex_unlock(&lock);
}

static void with_entry(ob_handle handle, void (*change)(ob_registry *, ob_node *))
{
    pthread_mutex_lock(&lock);
    entry *found = find(handle);
    if (found != NULL)
        change(&by_handle, &found->node);
    pthread_mutex_unlock(&lock);
}

ob_handle ob_handles_owner(ob_handle handle)
{
    pthread_mutex_lock(&lock);
    const entry *found = find(handle);
    ob_handle owner = found != NULL && found->node.owner != NULL ? found->node.owner->id : 0;
    pthread_mutex_unlock(&lock);
    return owner;
}

static void disown(ob_registry *registry, ob_node *node)
{
    (void)registry;
    ob_registry_set_owner(node, NULL);
}

void ob_handles_disown(ob_handle handle)
{
    with_entry(handle, disown);
}

void ob_handles_remove(ob_handle handle)
{
    with_entry(handle, ob_registry_remove);
}

void ob_handles_remove_owned(ob_handle handle)
{
    with_entry(handle, ob_registry_remove_owned);
}

void ob_handles_set_notes(ob_handle handle, void *notes)
{
    pthread_mutex_lock(&lock);
    entry *found = find(handle);
    free(found != NULL ? found->notes : notes);
    if (found != NULL)
        found->notes = notes;
    pthread_mutex_unlock(&lock);
}

CUresult ob_handles_read_notes(ob_handle_kind kind, ob_handle handle,
                               CUresult (*read)(void *real, const void *notes, void *argument), void *argument)
{
    pthread_mutex_lock(&lock);
    entry *found = find_of_kind(kind, handle);
    CUresult result = found != NULL ? read(found->real, found->notes, argument) : CUDA_ERROR_INVALID_HANDLE;
    pthread_mutex_unlock(&lock);
    return result;
}

/* ---- For moving a session ---- */

void ob_handles_follow(ob_handle_trail *followed)
{
    trail = followed;
}

bool ob_handles_is_name(uint64_t value)
{
    return value > window_start && value < handles_end;
}

bool ob_handles_is_live(ob_handle handle)
{
    pthread_mutex_lock(&lock);
    bool is_live = find(handle) != NULL;
    pthread_mutex_unlock(&lock);
    return is_live;
}

ob_handle ob_handles_name_of(ob_handle_kind kind, const void *real)
{
    pthread_mutex_lock(&lock);
    const entry *found = ob_table_get(&by_real, ob_handle_of(real));
    ob_handle name = found != NULL && found->node.kind == (int)kind ? found->node.id : 0;
    pthread_mutex_unlock(&lock);
    return name;
}

size_t ob_handles_count(ob_handle_kind kind)
{
    return counts[kind];
}

static int compare_names(const void *a, const void *b)
{
    ob_handle first = ((const ob_handle_facts *)a)->name, second = ((const ob_handle_facts *)b)->name;
    return (first > second) - (first < second);
}

bool ob_handles_list(ob_handle_list *list)
{
    pthread_mutex_lock(&lock);
    const ob_table *all = &by_handle.nodes;
    *list = (ob_handle_list){calloc(all->count + 1, sizeof *list->each), 0};
    for (size_t i = 0; list->each != NULL && i < all->capacity; i++) {
        const entry *each = all->slots[i].value;
        if (all->slots[i].key != 0)
            list->each[list->count++] = (ob_handle_facts){
                each->node.id, each->node.owner != NULL ? each->node.owner->id : 0, each->node.kind, each->real};
    }
    pthread_mutex_unlock(&lock);
    if (list->each != NULL)
        qsort(list->each, list->count, sizeof *list->each, compare_names);
    return list->each != NULL;
}

ob_handle ob_handles_last(void)
{
    pthread_mutex_lock(&lock);
    ob_handle last = last_handle;
    pthread_mutex_unlock(&lock);
    return last;
}

void ob_handles_go_on_from(ob_handle last)
{
    pthread_mutex_lock(&lock);
    last_handle = ob_handles_is_name(last) ? ob_align_up(last, OB_HANDLE_STEP) : window_start;
    for (size_t i = 0; i < by_handle.nodes.capacity; i++) /* no name may be given twice, whatever was said */
        if (by_handle.nodes.slots[i].key % OB_HANDLE_STEP == 0 && ob_handles_is_name(by_handle.nodes.slots[i].key))
            last_handle = ob_max(last_handle, by_handle.nodes.slots[i].key);
    pthread_mutex_unlock(&lock);
}
