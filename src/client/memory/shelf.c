#include "client/memory/shelf.h"

#include <stdlib.h>

#include "client/memory/mirror.h"
#include "client/session/window.h"
#include "memwatch/mappings.h"

enum { CAPACITY = 8, LARGEST = 4096 };

typedef struct ob_shelf {
    size_t count;
    ob_shelved items[CAPACITY];
} ob_shelf;

bool ob_shelf_keep(const ob_thread *thread, ob_range *range)
{
    ob_model *model = ob_model_of(thread);
    if (range->kind != OB_RANGE_PINNED || range->size > LARGEST || ob_session_count > 1 ||
        !ob_range_has_mirror(thread, range) || range->context->parent != NULL ||
        (model->shelf == NULL && (model->shelf = calloc(1, sizeof(ob_shelf))) == NULL) ||
        model->shelf->count == CAPACITY)
        return false;
    model->shelf->items[model->shelf->count++] =
        (ob_shelved){range->base, range->size, ob_mirror_set_aside(thread, range), range->context};
    range->let_go = NULL;
    return true;
}

/* A `size` of zero matches any. */
static bool take(ob_shelf *shelf, const ob_context *context, size_t size, ob_shelved *taken)
{
    for (size_t i = 0; shelf != NULL && i < shelf->count; i++) {
        if (shelf->items[i].context == context && (size == 0 || shelf->items[i].size == size)) {
            *taken = shelf->items[i];
            shelf->items[i] = shelf->items[--shelf->count];
            return true;
        }
    }
    return false;
}

bool ob_shelf_take(const ob_thread *thread, size_t size, ob_shelved *taken)
{
    /* A mirror's changes could overtake those downloads. */
    return thread->session->unheld_downloads == 0 && take(ob_model_of(thread)->shelf, thread->context, size, taken);
}

bool ob_shelf_overlaps(const ob_session *session, uint64_t base, size_t size)
{
    const ob_shelf *shelf = session->model->shelf;
    for (size_t i = 0; shelf != NULL && i < shelf->count; i++)
        if (shelf->items[i].base - base < size)
            return true;
    return false;
}

void ob_shelf_clear(ob_thread *thread, ob_context *context)
{
    for (ob_shelved item; take(ob_model_of(thread)->shelf, context, 0, &item);) {
        ob_mirror_drop(thread, context, item.mirror);
        ob_window_unmap(item.base, ob_page_size());
    }
}
