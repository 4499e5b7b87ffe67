/* Two ends of a link on loopback, in one process. */
#pragma once

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/clock.h"
#include "link/open.h"

typedef struct pair {
    ob_link *client, *server;
    int client_socket, server_socket; /* owned by the links */
} pair;

#define TEST_DEADLINE (ob_now() + 20 * OB_SECOND)

void connect_sockets(int *client, int *server);

/* Returns how the server's handshake went. */
ob_status try_pair(const ob_secret *client_secret, const ob_secret *server_secret, ob_link_options options, pair *made);
pair open_pair(ob_link_options options);
void close_pair(pair *links);

ob_status send_bytes(ob_link *link, const void *bytes, size_t size);
uint64_t next_random(uint64_t *seed);
void fill_randomly(uint8_t *bytes, size_t size, uint64_t seed);
void pause_ms(int milliseconds);

pthread_t start_thread(void *(*run)(void *), void *argument);

/* For a thread that returns a status. */
ob_status join_thread(pthread_t thread);
