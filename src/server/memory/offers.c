#include "server/memory/offers.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/table.h"
#include "base/thread.h"
#include "generated/server_calls.h"
#include "link/core/crypto.h"
#include "protocol/wire.h"
#include "server/core/handles.h"
#include "server/core/worker_config.h"
#include "server/memory/memory.h"
#include "server/progress/park.h"

#define SHARES "it shares memory or events with another process"
#define PATIENCE (10 * OB_SECOND)
enum { FIRST_PRUNING = 1024 };

_Static_assert(sizeof(ob_token) <= CU_IPC_HANDLE_SIZE && sizeof(CUmemPoolPtrExportData) == CU_IPC_HANDLE_SIZE &&
                   sizeof(CUmemFabricHandle) == CU_IPC_HANDLE_SIZE,
               "a token takes the place of a handle");

typedef struct goods {
    ob_offer_kind kind;
    int descriptor; /* -1 for a handle */
    uint8_t handle[CU_IPC_HANDLE_SIZE];
} goods;

/* What one worker asks of another. */
typedef struct claim {
    ob_token token;
    char key_id[OB_KEY_ID_DIGITS];
} claim;

typedef struct offer {
    goods goods;
    ob_secret secret;
    uint64_t subject, buffer_id;
} offer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ob_table offers; /* by a hash of the goods */
static size_t next_pruning = FIRST_PRUNING;
static int listener = -1;
static uint64_t own_name[2];

/* In the abstract namespace, so that it goes with the worker. A token cannot name any other kind of socket. */
static int open_socket(const uint64_t worker[2], bool listens)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "outboard-offers-%016" PRIx64 "%016" PRIx64, worker[0],
             worker[1]);
    const struct sockaddr *name = (const struct sockaddr *)&address;
    int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (opened < 0 || (listens ? bind(opened, name, sizeof address) == 0 && listen(opened, SOMAXCONN) == 0
                               : connect(opened, name, sizeof address) == 0))
        return opened;
    close(opened);
    return -1;
}

static bool is_same_user(int socket)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/* Goods on their way through a socket. */
typedef struct parcel {
    struct msghdr message;
    struct iovec bytes;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} parcel;

static struct msghdr *wrap(parcel *wrapped, goods *contents)
{
    *wrapped = (parcel){.bytes = {contents, sizeof *contents}};
    wrapped->message = (struct msghdr){.msg_iov = &wrapped->bytes,
                                       .msg_iovlen = 1,
                                       .msg_control = wrapped->control,
                                       .msg_controllen = sizeof wrapped->control};
    return &wrapped->message;
}

static void send_goods(int socket, goods *sent)
{
    parcel wrapped;
    struct msghdr *message = wrap(&wrapped, sent);
    struct cmsghdr *rights = (struct cmsghdr *)wrapped.control;
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &sent->descriptor, sizeof(int));
    if (sent->descriptor < 0)
        message->msg_controllen = 0;
    sendmsg(socket, message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

static bool receive_goods(int socket, goods *received)
{
    parcel wrapped;
    struct msghdr *message = wrap(&wrapped, received);
    if (ob_fd_poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, ob_now() + PATIENCE) <= 0 ||
        recvmsg(socket, message, MSG_CMSG_CLOEXEC) != (ssize_t)sizeof *received)
        return false;
    struct cmsghdr *rights = CMSG_FIRSTHDR(message);
    received->descriptor = -1;
    if (rights != NULL && rights->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&received->descriptor, CMSG_DATA(rights), sizeof(int));
    return !(message->msg_flags & MSG_CTRUNC);
}

static void answer(int visitor)
{
    claim asked;
    if (!is_same_user(visitor) || ob_fd_receive(visitor, &asked, sizeof asked, ob_now() + PATIENCE) != OB_OK ||
        memcmp(asked.key_id, ob_worker_config_get()->key_id, sizeof asked.key_id) != 0)
        return;
    pthread_mutex_lock(&lock);
    offer *found = ob_table_get(&offers, asked.token.offer);
    if (found != NULL && ob_secret_equal(&found->secret, (const ob_secret *)asked.token.secret))
        send_goods(visitor, &found->goods);
    pthread_mutex_unlock(&lock);
}

static void *answer_visitors(void *unused)
{
    (void)unused;
    for (;;) {
        int visitor = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (visitor < 0) {
            ob_fd_poll(NULL, 0, ob_now() + 10 * OB_MILLISECOND); /* out of descriptors, for now */
            continue;
        }
        answer(visitor);
        close(visitor);
    }
    return NULL;
}

static bool fill_randomly(void *bytes, size_t size)
{
    return getrandom(bytes, size, 0) == (ssize_t)size;
}

static bool start_listening(void)
{
    if (listener >= 0)
        return true;
    if (!fill_randomly(own_name, sizeof own_name) || (listener = open_socket(own_name, true)) < 0)
        return false;
    if (ob_thread_start("ob-offers", answer_visitors, NULL))
        return true;
    close(listener);
    listener = -1;
    return false;
}

static bool is_stale(const offer *old)
{
    void *real;
    if (old->goods.kind == OB_OFFER_EVENT)
        return !ob_handles_import(OB_HANDLE_CUevent, old->subject, &real);
    return old->subject != 0 && ob_memory_buffer_id(old->subject) != old->buffer_id;
}

static bool free_if_stale(void *each, const void *unused)
{
    (void)unused;
    if (!is_stale(each))
        return false;
    free(each);
    return true;
}

static void prune(void)
{
    ob_table_sweep(&offers, free_if_stale, NULL);
    next_pruning = ob_max(FIRST_PRUNING, 2 * offers.count);
}

static offer *find_or_add(uint64_t id, const goods *offered)
{
    offer *found = ob_table_get(&offers, id);
    if (found != NULL)
        return memcmp(&found->goods, offered, sizeof *offered) == 0 ? found : NULL;
    if (offers.count >= next_pruning)
        prune();
    if ((found = calloc(1, sizeof *found)) == NULL || !fill_randomly(&found->secret, sizeof found->secret) ||
        !ob_table_put(&offers, id, found)) {
        free(found);
        return NULL;
    }
    found->goods = *offered;
    return found;
}

/* Writes CU_IPC_HANDLE_SIZE bytes at `out`. */
static CUresult make_offer(const goods *offered, uint64_t subject, uint64_t buffer_id, void *out)
{
    ob_token token = {.offer = ob_hash(0, offered, sizeof *offered)};
    pthread_mutex_lock(&lock);
    offer *made = start_listening() ? find_or_add(token.offer, offered) : NULL;
    if (made != NULL) {
        made->subject = subject;
        made->buffer_id = buffer_id;
        memcpy(token.worker, own_name, sizeof own_name);
        memcpy(token.secret, &made->secret, sizeof token.secret);
    }
    pthread_mutex_unlock(&lock);
    memcpy(memset(out, 0, CU_IPC_HANDLE_SIZE), &token, sizeof token);
    return made != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult redeem(ob_offer_kind kind, const void *token_bytes, goods *redeemed)
{
    claim asked;
    memcpy(&asked.token, token_bytes, sizeof asked.token);
    memcpy(asked.key_id, ob_worker_config_get()->key_id, sizeof asked.key_id);
    *redeemed = (goods){.descriptor = -1};
    int socket = open_socket(asked.token.worker, false);
    if (socket < 0)
        return errno == ECONNREFUSED ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_OPERATING_SYSTEM;
    bool received = is_same_user(socket) && ob_fd_send(socket, &asked, sizeof asked, ob_now() + PATIENCE) == OB_OK &&
                    receive_goods(socket, redeemed);
    close(socket);
    if (received && redeemed->kind != kind && redeemed->descriptor >= 0)
        close(redeemed->descriptor);
    return received && redeemed->kind == kind ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_offer_handle(ob_offer_kind kind, void *handle, uint64_t subject)
{
    ob_park_forbid(SHARES);
    goods offered = {.kind = kind, .descriptor = -1};
    memcpy(offered.handle, handle, sizeof offered.handle);
    return make_offer(&offered, subject, kind != OB_OFFER_EVENT && subject != 0 ? ob_memory_buffer_id(subject) : 0,
                      handle);
}

CUresult ob_offer_redeem_handle(ob_offer_kind kind, void *handle)
{
    ob_park_forbid(SHARES);
    goods redeemed;
    CUresult result = redeem(kind, handle, &redeemed);
    memcpy(handle, redeemed.handle, sizeof redeemed.handle);
    return result;
}

static ob_offer_kind as_fabric(ob_offer_kind kind)
{
    return kind == OB_OFFER_POOL ? OB_OFFER_FABRIC_POOL : OB_OFFER_FABRIC_ALLOCATION;
}

CUresult ob_offer_shareable(ob_offer_kind kind, CUmemAllocationHandleType type, ob_shareable *shareable)
{
    ob_park_forbid(SHARES);
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        return ob_offer_handle(as_fabric(kind), &shareable->fabric, 0);
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return CUDA_ERROR_NOT_SUPPORTED;
    goods offered = {.kind = kind};
    memcpy(&offered.descriptor, shareable, sizeof offered.descriptor);
    CUresult result = make_offer(&offered, 0, 0, shareable);
    if (result != CUDA_SUCCESS)
        close(offered.descriptor);
    return result;
}

CUresult ob_offer_redeem_shareable(ob_offer_kind kind, CUmemAllocationHandleType type, ob_shareable *shareable,
                                   void **os_handle)
{
    ob_park_forbid(SHARES);
    *os_handle = &shareable->fabric;
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return type == CU_MEM_HANDLE_TYPE_FABRIC ? ob_offer_redeem_handle(as_fabric(kind), *os_handle)
                                                 : CUDA_ERROR_NOT_SUPPORTED;
    goods redeemed;
    CUresult result = redeem(kind, &shareable->token, &redeemed);
    *os_handle = ob_pointer_to((uint64_t)redeemed.descriptor);
    return result;
}

void ob_offer_close_shareable(CUmemAllocationHandleType type, void *os_handle)
{
    if (type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        close((int)ob_handle_of(os_handle));
}

CUresult ob_serve_obOfferWithdraw(uint64_t id)
{
    pthread_mutex_lock(&lock);
    offer *found = ob_table_get(&offers, id);
    if (found != NULL)
        ob_table_remove(&offers, id);
    pthread_mutex_unlock(&lock);
    if (found == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    if (found->goods.descriptor >= 0)
        close(found->goods.descriptor);
    free(found);
    return CUDA_SUCCESS;
}
