/* The side channel carries the bytes of CUDA tensors between the store and a GPU's worker on the same machine,
 * through shared memory. This is the store's end; protocol/store_side_channel.h has the steps. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "store/service/client.h"

#define LINK_CHECK_INTERVAL (20 * OB_MILLISECOND)
#define TOKEN_PATIENCE (5 * OB_SECOND)
enum { BACKLOG = 16 };

void ob_serve_side_channel(ob_client *client)
{
    if (client->side_channel < 0 && getentropy(&client->side_channel_name, sizeof client->side_channel_name) == 0) {
        struct sockaddr_un address;
        socklen_t size = ob_side_channel_address(&client->side_channel_name, &address);
        int side_channel = ob_fd_above_stdio(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
        if (side_channel >= 0 && bind(side_channel, (struct sockaddr *)&address, size) == 0 &&
            listen(side_channel, BACKLOG) == 0)
            client->side_channel = side_channel;
        else if (side_channel >= 0)
            close(side_channel);
    }
    if (client->side_channel < 0)
        ob_fail_exhausted(&client->failure);
    client->answer.side_channel = client->side_channel_name;
}

static bool has_input_or_end(const ob_client *client)
{
    return ob_byte_stream_wait(client->connection.stream, OB_NO_WAIT) != OB_RESULT_AGAIN;
}

/* False once the link has ended or the trailer has come, for then the worker has nothing more to say. */
static bool await_worker(ob_client *client, int socket)
{
    for (bool is_over = false;; is_over = has_input_or_end(client)) {
        if (ob_fd_poll(&(struct pollfd){socket, POLLIN, 0}, 1, is_over ? 0 : ob_now() + LINK_CHECK_INTERVAL) > 0)
            return true;
        if (is_over)
            return false;
    }
}

/* Any process of this machine can connect, but only the worker has been told the token. */
static int admit_worker(ob_client *client)
{
    _Static_assert(sizeof(ob_side_channel_token) == sizeof(ob_secret), "a token is compared as a secret");
    ob_secret expected, given;
    memcpy(&expected, &client->connection.header.params.token, sizeof expected);
    while (client->side_channel >= 0 && await_worker(client, client->side_channel)) {
        int socket = ob_fd_above_stdio(accept4(client->side_channel, NULL, NULL, SOCK_CLOEXEC));
        if (socket < 0)
            break;
        if (ob_fd_receive(socket, &given, sizeof given, ob_now() + TOKEN_PATIENCE) == OB_OK &&
            ob_secret_equal(&given, &expected))
            return socket;
        close(socket);
    }
    /* A worker that is left in the backlog would wait for ever. */
    if (client->side_channel >= 0 && !has_input_or_end(client)) {
        close(client->side_channel);
        client->side_channel = -1;
    }
    return -1;
}

/* Sealed, so that the worker cannot make our writes fault. */
static bool share_slots(ob_shm_transfer *transfer)
{
    size_t size = ob_side_channel_file_size(transfer->total);
    int file = memfd_create("outboard-store-transfer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return false;
    void *slots = ftruncate(file, (off_t)size) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0
                      ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0)
                      : MAP_FAILED;
    transfer->slots = slots != MAP_FAILED ? slots : NULL;
    bool is_shared =
        transfer->slots != NULL && ob_fd_send_note(transfer->socket, &transfer->total, sizeof transfer->total, file);
    close(file);
    return is_shared;
}

void ob_shm_transfer_open(ob_client *client, uint64_t total, ob_shm_transfer *transfer)
{
    ob_store_connection *connection = &client->connection;
    *transfer = (ob_shm_transfer){.client = client, .socket = -1, .total = total};
    if (ob_connection_read(connection, NULL, connection->payload_left - OB_SIDE_CHANNEL_TRAILER, NULL))
        transfer->socket = admit_worker(client);
    transfer->is_broken = transfer->socket < 0 || client->failure.result != OB_STORE_OK || !share_slots(transfer);
}

static void move(ob_shm_transfer *transfer, const uint8_t *from, uint8_t *to, size_t size)
{
    uint8_t signal = 0;
    for (size_t done = 0, run; done < size && !transfer->is_broken; done += run) {
        size_t slot = transfer->done / OB_SIDE_CHANNEL_SLOT_SIZE, within = transfer->done % OB_SIDE_CHANNEL_SLOT_SIZE;
        bool waits = within == 0 && (to != NULL || slot >= OB_SIDE_CHANNEL_SLOTS);
        transfer->is_broken = waits && !(await_worker(transfer->client, transfer->socket) &&
                                         ob_fd_receive(transfer->socket, &signal, 1, 0) == OB_OK);
        if (transfer->is_broken)
            return;
        uint8_t *shared = transfer->slots + slot % OB_SIDE_CHANNEL_SLOTS * OB_SIDE_CHANNEL_SLOT_SIZE + within;
        run = ob_min(size - done, OB_SIDE_CHANNEL_SLOT_SIZE - within);
        memcpy(to != NULL ? to + done : shared, to != NULL ? shared : from + done, run);
        transfer->done += run;
        /* A worker that has given its last slot may be gone, so a failure shows only in the next wait. */
        if (within + run == OB_SIDE_CHANNEL_SLOT_SIZE || transfer->done == transfer->total)
            ob_fd_send(transfer->socket, &signal, 1, 0);
    }
}

void ob_shm_transfer_write(ob_shm_transfer *transfer, const uint8_t *bytes, size_t size)
{
    move(transfer, bytes, NULL, size);
}

void ob_shm_transfer_read(ob_shm_transfer *transfer, uint8_t *bytes, size_t size)
{
    if (bytes != NULL)
        move(transfer, NULL, bytes, size);
}

void ob_shm_transfer_close(ob_shm_transfer *transfer)
{
    ob_client *client = transfer->client;
    uint64_t worker_succeeded = false;
    if (transfer->socket >= 0)
        shutdown(transfer->socket, SHUT_WR); /* closing over unread signals could lose those that we sent */
    ob_connection_read(&client->connection, &worker_succeeded, sizeof worker_succeeded, NULL);
    if (transfer->socket >= 0)
        close(transfer->socket);
    if (transfer->slots != NULL)
        munmap(transfer->slots, ob_side_channel_file_size(transfer->total));
    if (transfer->is_broken || !worker_succeeded)
        ob_fail(&client->failure, OB_STORE_DEVICE, "the copy between the store and the GPU's worker broke off");
}
