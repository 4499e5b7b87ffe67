#include "mirror/succession.h"

#include "mirror/replica_state.h"

/* With `send_lock`, so that each diff that is counted has been sent. */
bool ob_replica_locate(ob_replica *replica, ob_replica_position *position)
{
    pthread_mutex_lock(&replica->send_lock);
    ob_replica_lock(replica);
    *position =
        (ob_replica_position){replica->sent, replica->applied, replica->acknowledged, replica->bytes_to_acknowledge};
    bool is_whole = replica->update == NULL;
    ob_replica_unlock(replica);
    pthread_mutex_unlock(&replica->send_lock);
    return is_whole;
}

void ob_replica_resume(ob_replica *replica, ob_replica_position position)
{
    ob_replica_lock(replica);
    replica->sent = position.sent;
    replica->received = replica->applied = position.applied;
    replica->acknowledged = position.acknowledged;
    replica->bytes_to_acknowledge = position.bytes_to_acknowledge;
    ob_replica_unlock(replica);
}

bool ob_replica_expose(ob_replica *replica, uint32_t id, bool is_paged, ob_range_memory *memory)
{
    ob_replica_lock(replica);
    ob_replica_range *range = ob_replica_find(replica, id);
    bool is_there = range != NULL && (!is_paged || ob_replica_page(range));
    if (is_there)
        *memory = (ob_range_memory){(uint8_t *)range->twin.copy + range->twin.start % OB_LINE_BYTES,
                                    ob_replica_is_paged(range) ? &range->watched : NULL};
    ob_replica_unlock(replica);
    return is_there;
}
