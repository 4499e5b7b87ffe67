/* Describe and list. */
#include <stdlib.h>

#include "store/service/guest.h"

enum { PAGE = 4096 }; /* tensors in one frame of a list */

static bool add_description(ob_guest *guest, const char *name, const ob_layer *layer)
{
    ob_item item = {.name = name, .flags = OB_ITEM_FORM, .version = layer->version, .form = layer->form};
    return ob_head_add(&guest->reply, &item) || ob_fail_exhausted(&guest->failure);
}

static void send_descriptions(ob_guest *guest)
{
    ob_head_seal(&guest->reply, OB_STORE_OK, guest->connection.frame.id, 0);
    ob_connection_send(&guest->connection, guest->reply.bytes, guest->reply.size);
}

void ob_serve_describe(ob_guest *guest)
{
    const ob_head *head = &guest->connection.head;
    ob_space *space = guest->space;
    const ob_pin *pin = ob_guest_find_pin(guest);
    pthread_rwlock_rdlock(&space->lock);
    uint64_t version = pin != NULL ? pin->version : space->version;
    if (!ob_head_begin(&guest->reply, &(ob_terms){.version = version}, NULL))
        ob_fail_exhausted(&guest->failure);
    for (size_t i = 0; guest->failure.result == OB_STORE_OK && i < head->count; i++) {
        ob_named *named;
        const ob_layer *layer = ob_space_find_at(space, head->items[i].name, version, &named, &guest->failure);
        if (layer != NULL)
            add_description(guest, named->name, layer);
    }
    pthread_rwlock_unlock(&space->lock);
    if ((guest->is_answered = guest->failure.result == OB_STORE_OK))
        send_descriptions(guest);
}

static bool send_page(ob_guest *guest, uint64_t version, ob_named *const *tensors, size_t count)
{
    bool succeeds = ob_head_begin(&guest->reply, &(ob_terms){.flags = OB_TERM_MORE}, NULL);
    pthread_rwlock_rdlock(&guest->space->lock);
    for (size_t i = 0; succeeds && i < count; i++)
        succeeds = add_description(guest, tensors[i]->name, ob_layer_at(tensors[i]->value, version));
    pthread_rwlock_unlock(&guest->space->lock);
    if (succeeds)
        send_descriptions(guest);
    return succeeds;
}

void ob_serve_list(ob_guest *guest)
{
    ob_space *space = guest->space;
    ob_pin own_pin, *pin = ob_guest_find_pin(guest);
    if (guest->failure.result != OB_STORE_OK)
        return;
    size_t count;
    pthread_rwlock_rdlock(&space->lock);
    if (pin == NULL)
        ob_space_pin(space, pin = &own_pin, OB_PIN_READ);
    ob_named **tensors = ob_space_list(space, pin->version, guest->connection.head.text, &count);
    pthread_rwlock_unlock(&space->lock);
    bool succeeds = tensors != NULL;
    for (size_t done = 0; succeeds && done < count; done += PAGE)
        succeeds = send_page(guest, pin->version, tensors + done, ob_min(count - done, PAGE));
    if (!succeeds)
        ob_fail_exhausted(&guest->failure);
    guest->answer.version = pin->version;
    free(tensors);
    if (pin == &own_pin)
        ob_space_unpin(space, pin);
}
