#include "link/transports.h"

#include "link/rdma/rdma_transport.h"
#include "link/tcp/tcp_transport.h"
#include "link/unix/unix_transport.h"

const ob_transport *ob_transport_for(unsigned scheme)
{
    static const ob_transport *const transports[OB_SCHEME_COUNT] = {
        [OB_SCHEME_TCP] = &ob_tcp_transport,
        [OB_SCHEME_UNIX] = &ob_unix_transport,
        [OB_SCHEME_RDMA] = &ob_rdma_transport,
    };
    return scheme < OB_SCHEME_COUNT ? transports[scheme] : NULL;
}

void ob_transport_clean_up(const ob_address *address)
{
    const ob_transport *transport = ob_transport_for(address->scheme);
    if (transport->clean_up != NULL)
        transport->clean_up(address);
}
