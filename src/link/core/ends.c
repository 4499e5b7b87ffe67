#include "link/core/ends.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"

typedef struct end {
    int family;
    uint16_t port;
    struct in6_addr host; /* an IPv4 address is mapped */
} end;

static end look_up_end(int fd, bool is_own)
{
    union {
        struct sockaddr any;
        struct sockaddr_in ipv4;
        struct sockaddr_in6 ipv6;
    } name = {.ipv6 = {0}};
    socklen_t size = sizeof name;
    if ((is_own ? getsockname(fd, &name.any, &size) : getpeername(fd, &name.any, &size)) != 0)
        return (end){0};
    if (name.any.sa_family == AF_INET)
        return (end){AF_INET, name.ipv4.sin_port, {.s6_addr32 = {0, 0, htonl(0xffff), name.ipv4.sin_addr.s_addr}}};
    return (end){name.any.sa_family, name.ipv6.sin6_port, name.ipv6.sin6_addr};
}

bool ob_socket_is_local(int fd)
{
    end peer = look_up_end(fd, false);
    return peer.family == AF_UNIX || IN6_IS_ADDR_LOOPBACK(&peer.host) ||
           (IN6_IS_ADDR_V4MAPPED(&peer.host) && peer.host.s6_addr[12] == IN_LOOPBACKNET);
}

static uint32_t mix(uint32_t digest, const void *bytes, size_t size)
{
    enum { MULTIPLIER = 16777619 };
    for (size_t i = 0; i < size; i++)
        digest = (digest ^ ((const uint8_t *)bytes)[i]) * MULTIPLIER;
    return digest;
}

/* Every network namespace of every machine has the same loopback addresses, and a tunnel joins two of them. */
static uint32_t mix_in_network(uint32_t digest)
{
    char boot[36] = "";
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        ob_fd_read(fd, boot, sizeof boot);
        close(fd);
    }
    struct stat network = {0};
    stat("/proc/self/ns/net", &network);
    return mix(mix(digest, boot, sizeof boot), &network.st_ino, sizeof network.st_ino);
}

ob_socket_ends ob_socket_describe(int fd, bool is_client)
{
    end client = look_up_end(fd, is_client), server = look_up_end(fd, !is_client);
    if (client.family == AF_UNIX)
        return (ob_socket_ends){0};
    ob_socket_ends ends = {client.port, server.port, mix(1, &client.host, sizeof client.host),
                           mix(1, &server.host, sizeof server.host)};
    if (ob_socket_is_local(fd))
        ends.client_host = ends.server_host = mix_in_network(mix(ends.client_host, &server.host, sizeof server.host));
    return ends;
}

bool ob_socket_ends_agree(ob_socket_ends ours, ob_socket_ends theirs)
{
    return ours.client_port == theirs.client_port && ours.server_port == theirs.server_port &&
           (ours.client_host == theirs.client_host || ours.server_host == theirs.server_host);
}
