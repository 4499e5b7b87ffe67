#include "pair.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "link/fd.h"
#include "link/tcp.h"

void connect_sockets(int *client, int *server)
{
    ob_address address = {.host = "127.0.0.1"};
    int listener;
    assert_int_equal(ob_tcp_listen(&address, &listener, NULL), OB_OK);
    assert_int_equal(ob_tcp_connect(&address, TEST_DEADLINE, client, NULL), OB_OK);
    ob_fd_poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, TEST_DEADLINE);
    *server = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    assert_true(*server >= 0);
    close(listener);
}

static void *shake_hands(void *link)
{
    return (void *)(intptr_t)ob_link_handshake(link, TEST_DEADLINE);
}

ob_status try_pair(const ob_secret *client_secret, const ob_secret *server_secret, ob_link_options options, pair *made)
{
    connect_sockets(&made->client_socket, &made->server_socket);
    made->server = ob_link_open(made->server_socket, server_secret, options);
    options.is_client = true;
    made->client = ob_link_open(made->client_socket, client_secret, options);
    pthread_t client = start_thread(shake_hands, made->client);
    ob_status status = ob_link_handshake(made->server, TEST_DEADLINE);
    assert_int_equal(join_thread(client), status);
    return status;
}

pair open_pair(ob_link_options options)
{
    pair made;
    ob_secret secret = {{1, 2, 3}};
    assert_int_equal(try_pair(&secret, &secret, options, &made), OB_OK);
    return made;
}

void close_pair(pair *links)
{
    if (links->server != NULL)
        ob_link_shutdown(links->server);
    ob_link_close(links->client);
    ob_link_close(links->server);
}

ob_status send_bytes(ob_link *link, const void *bytes, size_t size)
{
    return ob_link_send(link, &(struct iovec){(void *)bytes, size}, 1);
}

uint64_t next_random(uint64_t *seed)
{
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *seed ^ *seed >> 32;
}

void fill_randomly(uint8_t *bytes, size_t size, uint64_t seed)
{
    for (size_t done = 0; done < size; done += sizeof seed)
        memcpy(bytes + done, &(uint64_t){next_random(&seed)}, ob_min(sizeof seed, size - done));
}

void pause_ms(int milliseconds)
{
    ob_fd_poll(NULL, 0, ob_now() + milliseconds * OB_MILLISECOND);
}

pthread_t start_thread(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run, argument), 0);
    return thread;
}

ob_status join_thread(pthread_t thread)
{
    void *result;
    assert_int_equal(pthread_join(thread, &result), 0);
    return (ob_status)(intptr_t)result;
}
