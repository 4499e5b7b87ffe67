#include "server/mirror.h"

#include "server/outbox.h"

void ob_mirror_collect(void)
{
}

ob_status ob_mirror_receive(ob_link *link, uint32_t subject, size_t size)
{
    (void)link;
    ob_outbox_give_up("the client sent %zu bytes for mirror %u, which does not exist", size, subject);
}

bool ob_mirror_covers(uint64_t address, size_t size)
{
    (void)address;
    (void)size;
    return false;
}
