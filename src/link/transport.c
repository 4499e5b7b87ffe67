#include "link/transport.h"

const ob_transport *ob_transport_for(unsigned scheme)
{
    static const ob_transport *const transports[OB_SCHEME_COUNT] = {
        [OB_SCHEME_TCP] = &ob_tcp_transport,
        [OB_SCHEME_RDMA] = &ob_rdma_transport,
    };
    return scheme < OB_SCHEME_COUNT ? transports[scheme] : NULL;
}
