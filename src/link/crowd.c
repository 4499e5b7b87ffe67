#include "link/crowd.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include "base/compiler.h"
#include "base/table.h"

enum { IPV6_NETWORK_BYTES = 8 }; /* one host may use any address of its /64 */

static uint64_t hash_source(int socket)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } peer = {.v6 = {0}};
    getpeername(socket, &peer.any, &(socklen_t){sizeof peer});
    if (peer.any.sa_family == AF_INET)
        return ob_hash(0, &peer.v4.sin_addr, sizeof peer.v4.sin_addr);
    if (peer.any.sa_family != AF_INET6)
        return 0;
    const struct in6_addr *address = &peer.v6.sin6_addr;
    return ob_hash(0, address, IN6_IS_ADDR_V4MAPPED(address) ? sizeof *address : IPV6_NETWORK_BYTES);
}

unsigned ob_crowd_join(ob_crowd *crowd, int socket)
{
    unsigned group = (unsigned)(hash_source(socket) >> 32) % OB_CROWD_SOURCES;
    crowd->sizes[group]++;
    return group;
}

void ob_crowd_regroup(ob_crowd *crowd, unsigned *group, bool awaits_proof)
{
    crowd->sizes[*group]--;
    *group = *group % OB_CROWD_SOURCES + (awaits_proof ? OB_CROWD_SOURCES : 0);
    crowd->sizes[*group]++;
}

void ob_crowd_leave(ob_crowd *crowd, unsigned group)
{
    crowd->sizes[group]--;
}

unsigned ob_crowd_largest_group(const ob_crowd *crowd)
{
    unsigned largest = 0;
    for (unsigned group = 1; group < OB_COUNT(crowd->sizes); group++)
        if (crowd->sizes[group] > crowd->sizes[largest])
            largest = group;
    return largest;
}
