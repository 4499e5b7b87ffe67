/* The store's end of protocol/store_door.h. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "store/service/guest.h"

#define LINK_CHECK_INTERVAL (20 * OB_MILLISECOND)
#define TOKEN_PATIENCE (5 * OB_SECOND)
enum { BACKLOG = 16 };

void ob_serve_door(ob_guest *guest)
{
    if (guest->door < 0 && getentropy(&guest->door_name, sizeof guest->door_name) == 0) {
        struct sockaddr_un address;
        socklen_t size = ob_door_address(&guest->door_name, &address);
        int door = ob_fd_above_stdio(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
        if (door >= 0 && bind(door, (struct sockaddr *)&address, size) == 0 && listen(door, BACKLOG) == 0)
            guest->door = door;
        else if (door >= 0)
            close(door);
    }
    if (guest->door < 0)
        ob_fail_exhausted(&guest->failure);
    guest->answer.door = guest->door_name;
}

static bool has_input_or_end(const ob_guest *guest)
{
    return ob_byte_stream_wait(guest->connection.stream, OB_NO_WAIT) != OB_RESULT_AGAIN;
}

/* False once the link has ended or the trailer has come, for then the worker has nothing more to say. */
static bool await_worker(ob_guest *guest, int socket)
{
    for (bool is_over = false;; is_over = has_input_or_end(guest)) {
        if (ob_fd_poll(&(struct pollfd){socket, POLLIN, 0}, 1, is_over ? 0 : ob_now() + LINK_CHECK_INTERVAL) > 0)
            return true;
        if (is_over)
            return false;
    }
}

/* Any process of this machine can knock, but only the worker has been told the token. */
static int admit_worker(ob_guest *guest)
{
    _Static_assert(sizeof(ob_door_token) == sizeof(ob_secret), "a token is compared as a secret");
    ob_secret expected, given;
    memcpy(&expected, &guest->connection.head.terms.token, sizeof expected);
    while (guest->door >= 0 && await_worker(guest, guest->door)) {
        int socket = ob_fd_above_stdio(accept4(guest->door, NULL, NULL, SOCK_CLOEXEC));
        if (socket < 0)
            break;
        if (ob_fd_receive(socket, &given, sizeof given, ob_now() + TOKEN_PATIENCE) == OB_OK &&
            ob_secret_equal(&given, &expected))
            return socket;
        close(socket);
    }
    /* A worker that is left in the backlog would wait for ever. */
    if (guest->door >= 0 && !has_input_or_end(guest)) {
        close(guest->door);
        guest->door = -1;
    }
    return -1;
}

/* Sealed, so that the worker cannot make our writes fault. */
static bool share_slots(ob_passage *passage)
{
    size_t size = ob_door_file_size(passage->total);
    int file = memfd_create("outboard-store-door", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return false;
    void *slots = ftruncate(file, (off_t)size) == 0 && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0
                      ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0)
                      : MAP_FAILED;
    passage->slots = slots != MAP_FAILED ? slots : NULL;
    bool is_shared =
        passage->slots != NULL && ob_fd_send_note(passage->socket, &passage->total, sizeof passage->total, file);
    close(file);
    return is_shared;
}

void ob_passage_open(ob_guest *guest, uint64_t total, ob_passage *passage)
{
    ob_store_connection *connection = &guest->connection;
    *passage = (ob_passage){.guest = guest, .socket = -1, .total = total};
    if (ob_connection_read(connection, NULL, connection->payload_left - OB_DOOR_TRAILER, NULL))
        passage->socket = admit_worker(guest);
    passage->is_broken = passage->socket < 0 || guest->failure.result != OB_STORE_OK || !share_slots(passage);
}

static void move(ob_passage *passage, const uint8_t *from, uint8_t *to, size_t size)
{
    uint8_t signal = 0;
    for (size_t done = 0, run; done < size && !passage->is_broken; done += run) {
        size_t slot = passage->done / OB_DOOR_SLOT_SIZE, within = passage->done % OB_DOOR_SLOT_SIZE;
        bool waits = within == 0 && (to != NULL || slot >= OB_DOOR_SLOTS);
        passage->is_broken = waits && !(await_worker(passage->guest, passage->socket) &&
                                        ob_fd_receive(passage->socket, &signal, 1, 0) == OB_OK);
        if (passage->is_broken)
            return;
        uint8_t *shared = passage->slots + slot % OB_DOOR_SLOTS * OB_DOOR_SLOT_SIZE + within;
        run = ob_min(size - done, OB_DOOR_SLOT_SIZE - within);
        memcpy(to != NULL ? to + done : shared, to != NULL ? shared : from + done, run);
        passage->done += run;
        /* A worker that has given its last slot may be gone, so a failure shows only in the next wait. */
        if (within + run == OB_DOOR_SLOT_SIZE || passage->done == passage->total)
            ob_fd_send(passage->socket, &signal, 1, 0);
    }
}

void ob_passage_give(ob_passage *passage, const uint8_t *bytes, size_t size)
{
    move(passage, bytes, NULL, size);
}

void ob_passage_take(ob_passage *passage, uint8_t *bytes, size_t size)
{
    if (bytes != NULL)
        move(passage, NULL, bytes, size);
}

void ob_passage_close(ob_passage *passage)
{
    ob_guest *guest = passage->guest;
    uint64_t worker_succeeded = false;
    if (passage->socket >= 0)
        shutdown(passage->socket, SHUT_WR); /* closing over unread signals could lose those that we sent */
    ob_connection_read(&guest->connection, &worker_succeeded, sizeof worker_succeeded, NULL);
    if (passage->socket >= 0)
        close(passage->socket);
    if (passage->slots != NULL)
        munmap(passage->slots, ob_door_file_size(passage->total));
    if (passage->is_broken || !worker_succeeded)
        ob_fail(&guest->failure, OB_STORE_DEVICE, "the copy between the store and the GPU's worker broke off");
}
