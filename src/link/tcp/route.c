#include "link/tcp/route.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

static ob_tcp_source source_of(int fd)
{
    ob_tcp_source own = {.ipv6 = {0}};
    getsockname(fd, &own.any, &(socklen_t){sizeof own});
    own.ipv4.sin_port = 0; /* it lies at the same offset in both families */
    return own;
}

/* Connecting a datagram socket only consults the routing table. */
ob_tcp_source ob_tcp_preferred_source(int connected)
{
    ob_tcp_source peer = {.ipv6 = {0}}, preferred = {.ipv6 = {0}};
    socklen_t size = sizeof peer;
    int fd =
        getpeername(connected, &peer.any, &size) == 0 ? socket(peer.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0)
        return preferred;
    if (connect(fd, &peer.any, size) == 0)
        preferred = source_of(fd);
    close(fd);
    return preferred;
}

static bool is_gone(ob_tcp_source address)
{
    int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    bool is_refused = bind(fd, &address.any, sizeof address) != 0 && (errno == EADDRNOTAVAIL || errno == ENODEV);
    close(fd);
    return is_refused;
}

static bool has_timed_out(int connected)
{
    struct tcp_info info = {0};
    getsockopt(connected, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_retransmits > 0;
}

ob_route ob_tcp_check_route(int connected, const ob_tcp_source *preferred)
{
    ob_tcp_source now = ob_tcp_preferred_source(connected);
    /* With no route at all there is nothing to dial on, and the same address may come back. */
    if (now.any.sa_family == AF_UNSPEC || memcmp(&now.ipv6, &preferred->ipv6, sizeof now.ipv6) == 0)
        return OB_ROUTE_SAME;
    return is_gone(source_of(connected)) || has_timed_out(connected) ? OB_ROUTE_LOST : OB_ROUTE_CHANGED;
}
