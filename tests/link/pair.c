#include "pair.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "rdma_faults.h"

const ob_secret test_key = {{1, 2, 3}};

static _Atomic(ob_link *) newcomer;

static void welcome(void *unused, ob_link *link)
{
    (void)unused;
    newcomer = link;
}

ob_link *accepted_link(void)
{
    EVENTUALLY(newcomer != NULL);
    return atomic_exchange(&newcomer, NULL);
}

pair start_accepting(const char *address, ob_link_settings settings)
{
    pair made = {0};
    assert_true(ob_address_parse(address, 0, &made.address));
    assert_int_equal(ob_link_acceptor_start(&made.address, &test_key, &settings, welcome, NULL, &made.acceptor, NULL),
                     OB_OK);
    return made;
}

ob_address_text unix_test_address(void)
{
    static int count;
    ob_address_text made;
    snprintf(made.text, sizeof made.text, "unix://" P_tmpdir "/outboard-test-%d-%d.sock", getpid(), count++);
    return made;
}

bool is_over_rdma(void)
{
    return getenv("OUTBOARD_TEST_RDMA") != NULL;
}

void skip_over_rdma(void)
{
    if (is_over_rdma())
        skip();
}

static pair connect_pair(ob_link_settings settings, bool is_relayed)
{
    const char *rdma = getenv("OUTBOARD_TEST_RDMA");
    bool is_unix = getenv("OUTBOARD_TEST_UNIX") != NULL;
    if ((is_unix && is_relayed) || ((rdma != NULL || is_unix) && settings.key_lifetime != 0))
        skip();
    rdma_faults_enable(rdma != NULL && is_relayed);
    settings.unencrypted |= rdma != NULL;
    pair made = start_accepting(rdma != NULL ? rdma : is_unix ? unix_test_address().text : "127.0.0.1", settings);
    ob_address dialed = made.address;
    if (is_relayed)
        made.relay = relay_start(&made.address, &dialed);
    assert_int_equal(ob_link_dial(&dialed, &test_key, &settings, TEST_DEADLINE, &made.client, NULL), OB_OK);
    made.server = accepted_link();
    EVENTUALLY(ob_link_measure(made.client).is_connected && ob_link_measure(made.server).is_connected);
    return made;
}

pair open_pair(ob_link_settings settings)
{
    return connect_pair(settings, false);
}

pair open_relayed_pair(ob_link_settings settings)
{
    return connect_pair(settings, true);
}

void close_pair(pair *links)
{
    ob_link_close(links->client);
    ob_link_close(links->server);
    ob_link_acceptor_stop(links->acceptor);
    if (links->relay != NULL)
        relay_stop(links->relay);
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
