#include "link/tcp/tuning.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <string.h>

#include "base/compiler.h"
#include "link/core/ends.h"

#ifndef TCP_RTO_MAX_MS
#define TCP_RTO_MAX_MS 44 /* Linux 6.15 */
#endif

/* Any congestion control soon fills a shorter path again after a loss, and pacing would only cost processor time. */
enum { DISTANT_FROM_US = 2000 };

/* Recoveries within that many bytes: about one packet lost in a thousand. */
enum { LOSSY_FROM = 3, LOSS_SPAN = 4 << 20 };

/* Long enough for a sender to wake and refill it. */
enum { UNSENT_US = 16000, LEAST_UNSENT = 64 << 10, MOST_UNSENT = 64 << 20 };

/* One core, and the kernel's usual limits on a socket's buffers, surely suffice below these. */
enum { FAST_BYTES_A_SECOND = 125000000, LARGE_WINDOW = 3 << 19, BUFFERS_PATIENCE_US = 500000 };

enum { LOOK_INTERVAL = 32 << 10 };

/* If the kernel lacks it, or the system does not allow it, the default stays. */
static bool ask_for_congestion_control(int socket, const char *name)
{
    return setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strlen(name)) == 0;
}

static struct tcp_info inspect(int socket)
{
    struct tcp_info info = {0};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

static void limit_unsent(int socket, const struct tcp_info *info, ob_connection *connection)
{
    size_t window = (size_t)info->tcpi_snd_cwnd * info->tcpi_snd_mss;
    size_t limit = ob_min(ob_max(window * UNSENT_US / ob_max(info->tcpi_rtt, 1), LEAST_UNSENT), MOST_UNSENT);
    if (limit != connection->most_unsent)
        setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){(int)limit}, sizeof(int));
    connection->most_unsent = limit;
}

bool ob_tcp_stop_pacing_if_local(int socket)
{
    bool is_local = ob_socket_is_local(socket);
    if (is_local)
        ask_for_congestion_control(socket, "reno");
    return is_local;
}

ob_tcp_tuning ob_tcp_tune(int socket, bool is_bulk, ob_connection *connection)
{
    /* Otherwise retransmissions back off, and a path that returns from a short stall lies unused for seconds. */
    setsockopt(socket, IPPROTO_TCP, TCP_RTO_MAX_MS, &(int){1000}, sizeof(int));
    if (ob_tcp_stop_pacing_if_local(socket))
        return (ob_tcp_tuning){0};
    struct tcp_info info = inspect(socket);
    connection->is_distant = info.tcpi_min_rtt >= DISTANT_FROM_US;
    if (!connection->is_distant)
        return (ob_tcp_tuning){0};
    if (is_bulk) /* with the others, several connections get more through a lossy path than one */
        connection->fills_path = ask_for_congestion_control(socket, "bbr");
    else
        limit_unsent(socket, &info, connection);
    return (ob_tcp_tuning){.is_watched = true, .is_bulk = is_bulk};
}

static bool is_outgrown(const struct tcp_info *info)
{
    uint64_t held_up = info->tcpi_rwnd_limited + info->tcpi_sndbuf_limited;
    return info->tcpi_delivery_rate >= FAST_BYTES_A_SECOND ||
           info->tcpi_delivery_rate * info->tcpi_min_rtt / 1000000 >= LARGE_WINDOW ||
           (held_up > BUFFERS_PATIENCE_US && held_up > info->tcpi_busy_time / 2);
}

/* BBR spreads a short burst over up to half a round trip, so commands get it only where losses would cost them more. */
static void heed_losses(ob_tcp_tuning *tuning, int socket, const struct tcp_info *info)
{
    /* Counted once it is over, since one overflowing queue loses many packets, and BBR starts badly in a recovery. */
    if (info->tcpi_total_retrans != tuning->retransmitted && info->tcpi_ca_state < TCP_CA_Recovery) {
        tuning->retransmitted = info->tcpi_total_retrans;
        if (++tuning->recoveries == LOSSY_FROM && !tuning->has_bbr)
            tuning->has_bbr = ask_for_congestion_control(socket, "bbr");
    }
    if (tuning->sent - tuning->span_start >= LOSS_SPAN) {
        tuning->span_start = tuning->sent;
        tuning->recoveries = 0;
    }
}

void ob_tcp_note_sent(ob_tcp_tuning *tuning, int socket, size_t size, ob_connection *connection)
{
    if ((tuning->sent += size) < tuning->next_look)
        return;
    tuning->next_look = tuning->sent + LOOK_INTERVAL;
    struct tcp_info info = inspect(socket);
    if (tuning->is_bulk) {
        connection->fills_path &= !is_outgrown(&info); /* for good, since sharing the load hides the signs */
    } else {
        limit_unsent(socket, &info, connection);
        heed_losses(tuning, socket, &info);
    }
}
