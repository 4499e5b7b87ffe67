/* One bare socket, with the options that a link gives its own. */
#include "link/tcp/tcp.h"
#include "link/tcp/tuning.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "carrier.h"

static int listener, sockets[SIDES];

static uint16_t start_listening(carrier_options options)
{
    (void)options;
    ob_address address = {.host = "127.0.0.1"};
    require(ob_tcp_listen(&address, &(ob_link_settings){0}, &listener, NULL) == OB_OK, "listen");
    return address.port;
}

static void connect_ends(uint16_t port)
{
    ob_address address = {.host = "127.0.0.1", .port = port};
    require(ob_tcp_dial(&address, "", &(ob_link_settings){0}, OB_NO_DEADLINE, &sockets[CLIENT], NULL) == OB_OK,
            "connect");
    ob_fd_poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, OB_NO_DEADLINE);
    sockets[SERVER] = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    close(listener);
    for (side each = CLIENT; each < SIDES; each++)
        ob_tcp_stop_pacing_if_local(sockets[each]);
}

static void send_message(side from, void *bytes, size_t size)
{
    require(ob_fd_send(sockets[from], bytes, size, OB_NO_DEADLINE) == OB_OK, "send");
}

static void receive_message(side at, void *bytes, size_t size, waiting how)
{
    size_t done = 0;
    while (how == SPINNING && done < size) {
        ssize_t got = recv(sockets[at], (char *)bytes + done, size - done, MSG_DONTWAIT);
        require(got > 0 || (got < 0 && errno == EAGAIN), "receive");
        done += got > 0 ? (size_t)got : 0;
    }
    require(ob_fd_receive(sockets[at], (char *)bytes + done, size - done, OB_NO_DEADLINE) == OB_OK, "receive");
}

static void close_ends(void)
{
    close(sockets[CLIENT]);
    close(sockets[SERVER]);
}

const carrier tcp_carrier = {start_listening, connect_ends, send_message, receive_message, close_ends};
