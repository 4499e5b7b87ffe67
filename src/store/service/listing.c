/* Describe and list. */
#include <stdlib.h>

#include "store/service/client.h"

enum { PAGE = 4096 }; /* tensors in one frame of a list */

static bool add_description(ob_client *client, const char *name, const ob_layer *layer)
{
    ob_item item = {.name = name, .flags = OB_ITEM_SPEC, .version = layer->version, .spec = layer->spec};
    return ob_header_add(&client->reply, &item) || ob_fail_exhausted(&client->failure);
}

static void send_descriptions(ob_client *client)
{
    ob_header_seal(&client->reply, OB_STORE_OK, client->connection.frame.id, 0);
    ob_connection_send(&client->connection, client->reply.bytes, client->reply.size);
}

void ob_serve_describe(ob_client *client)
{
    const ob_header *header = &client->connection.header;
    ob_space *space = client->space;
    const ob_pin *pin = ob_client_find_pin(client);
    pthread_rwlock_rdlock(&space->lock);
    uint64_t version = pin != NULL ? pin->version : space->version;
    if (!ob_header_begin(&client->reply, &(ob_params){.version = version}, NULL))
        ob_fail_exhausted(&client->failure);
    for (size_t i = 0; client->failure.result == OB_STORE_OK && i < header->count; i++) {
        ob_stored_tensor *stored;
        const ob_layer *layer = ob_space_find_at(space, header->items[i].name, version, &stored, &client->failure);
        if (layer != NULL)
            add_description(client, stored->name, layer);
    }
    pthread_rwlock_unlock(&space->lock);
    if ((client->is_answered = client->failure.result == OB_STORE_OK))
        send_descriptions(client);
}

static bool send_page(ob_client *client, uint64_t version, ob_stored_tensor *const *tensors, size_t count)
{
    bool succeeds = ob_header_begin(&client->reply, &(ob_params){.flags = OB_PARAM_MORE}, NULL);
    pthread_rwlock_rdlock(&client->space->lock);
    for (size_t i = 0; succeeds && i < count; i++)
        succeeds = add_description(client, tensors[i]->name, ob_layer_at(tensors[i]->value, version));
    pthread_rwlock_unlock(&client->space->lock);
    if (succeeds)
        send_descriptions(client);
    return succeeds;
}

void ob_serve_list(ob_client *client)
{
    ob_space *space = client->space;
    ob_pin own_pin, *pin = ob_client_find_pin(client);
    if (client->failure.result != OB_STORE_OK)
        return;
    size_t count;
    pthread_rwlock_rdlock(&space->lock);
    if (pin == NULL)
        ob_space_pin(space, pin = &own_pin, OB_PIN_READ);
    ob_stored_tensor **tensors = ob_space_list(space, pin->version, client->connection.header.text, &count);
    pthread_rwlock_unlock(&space->lock);
    bool succeeds = tensors != NULL;
    for (size_t done = 0; succeeds && done < count; done += PAGE)
        succeeds = send_page(client, pin->version, tensors + done, ob_min(count - done, PAGE));
    if (!succeeds)
        ob_fail_exhausted(&client->failure);
    client->answer.version = pin->version;
    free(tensors);
    if (pin == &own_pin)
        ob_space_unpin(space, pin);
}
