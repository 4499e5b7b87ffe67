#include "distance.h"

#include <errno.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

pretended_path test_path;

__attribute__((constructor)) static void read_environment(void)
{
    test_path.round_trip_us = getenv("OUTBOARD_TEST_DISTANT") != NULL ? 30000 : 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier) */
bool __real_ob_socket_is_local(int fd);
int __real_getsockopt(int fd, int level, int name, void *value, socklen_t *size);
int __real_setsockopt(int fd, int level, int name, const void *value, socklen_t size);

bool __wrap_ob_socket_is_local(int fd)
{
    return test_path.round_trip_us == 0 && __real_ob_socket_is_local(fd);
}

int __wrap_getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
    if (test_path.round_trip_us == 0 || level != IPPROTO_TCP || name != TCP_INFO)
        return __real_getsockopt(fd, level, name, value, size);
    struct tcp_info info = {.tcpi_rtt = test_path.round_trip_us,
                            .tcpi_min_rtt = test_path.round_trip_us,
                            .tcpi_snd_mss = 1000,
                            .tcpi_snd_cwnd = test_path.bytes_a_second / 1000 * (test_path.round_trip_us / 1000) / 1000,
                            .tcpi_delivery_rate = test_path.bytes_a_second,
                            .tcpi_total_retrans = test_path.retransmitted};
    memcpy(value, &info, *size < sizeof info ? *size : sizeof info);
    return 0;
}

int __wrap_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
    if (level != IPPROTO_TCP || name != TCP_CONGESTION || strncmp(value, "bbr", size) != 0)
        return __real_setsockopt(fd, level, name, value, size);
    test_path.requests_for_bbr++;
    errno = ENOENT;
    return test_path.refuses_bbr ? -1 : 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */
