/* The lock, and the register of live handles. */
#include <search.h>

#include "base/log.h"
#include "driver.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *live_objects;

int td_lock(void)
{
    return pthread_mutex_lock(&lock);
}

void td_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void td_unlock_guard(const int *guard)
{
    (void)guard;
    td_unlock();
}

void td_sleep(pthread_cond_t *condition)
{
    pthread_cond_wait(condition, &lock);
}

static void *must_have(void *memory)
{
    if (memory == NULL) {
        ob_log("test driver: the host is out of memory");
        abort();
    }
    return memory;
}

void *td_allocate(size_t size)
{
    return must_have(calloc(1, ob_max(size, 1)));
}

void *td_grow(void *array, size_t count, size_t element_size)
{
    return must_have(reallocarray(array, count, element_size));
}

uint64_t td_next_id(void)
{
    static uint64_t last;
    return ++last;
}

static int compare_addresses(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

void *td_object_create(const td_kind *kind, size_t size, void *owner)
{
    return td_object_adopt(td_allocate(size), kind, owner);
}

void *td_object_adopt(void *blank, const td_kind *kind, void *owner)
{
    td_object *object = blank;
    object->kind = kind;
    object->owner = owner;
    if (owner != NULL) {
        object->next = object->owner->children;
        if (object->next != NULL)
            object->next->previous = object;
        object->owner->children = object;
    }
    must_have(tsearch(object, &live_objects, compare_addresses));
    return object;
}

bool td_object_is(const void *handle, const td_kind *kind)
{
    return handle != NULL && tfind(handle, &live_objects, compare_addresses) != NULL &&
           ((const td_object *)handle)->kind == kind;
}

void td_object_destroy_children(void *handle)
{
    td_object *object = handle;
    while (object->children != NULL)
        td_object_destroy(object->children);
}

void td_object_destroy(void *handle)
{
    td_object *object = handle;
    td_object_destroy_children(object);
    if (object->previous != NULL)
        object->previous->next = object->next;
    else if (object->owner != NULL)
        object->owner->children = object->next;
    if (object->next != NULL)
        object->next->previous = object->previous;
    tdelete(object, &live_objects, compare_addresses);
    object->kind->release(object);
}

void *td_object_next(void *owner, void *previous, const td_kind *kind)
{
    td_object *child = previous != NULL ? ((td_object *)previous)->next : ((td_object *)owner)->children;
    while (child != NULL && child->kind != kind)
        child = child->next;
    return child;
}
