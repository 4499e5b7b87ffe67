/* The store's service, for `outboard serve` and for include/outboard/store.h. Each client is a guest with a thread,
 * which serves its requests in order.
 *
 *     service.c  spaces and guests          reads.c     get, prefetch, describe, list     space.c    names and pins
 *     embedded.c the public functions       writes.c    put, send, remove                 history.c  versions
 *     guest.c    a guest's loop             rounds.c    synchronous training              commit.c   a batch's effect
 *     waits.c    requests that wait         sharing.c   other keys                        door.c     to a CUDA worker
 *     folder.c   the store's directory      snapshot.c  a space as a safetensors file */
#pragma once

#include "link/engine.h"
#include "store/service/folder.h"
#include "store/service/space.h"

#define OB_STORE_OWNER "owner" /* as an id: the server's own key, whose tensors outlast a change of it */

typedef enum ob_duty { OB_DUTY_SEND, OB_DUTY_GET, OB_DUTY_PREFETCH, OB_DUTIES } ob_duty;

/* Whose a guest is. */
typedef struct ob_tenant {
    char id[OB_MAX_OWNER_ID + 1]; /* names a folder: letters and digits */
    char name[OB_STORE_MAX_LABEL + 1];
} ob_tenant;

struct ob_store_service {
    ob_store_service_options options; /* without their texts */
    char *directory;
    int folder; /* that directory, locked; or -1 */
    uint64_t id;
    ob_budget budget;

    ob_link_acceptor *acceptor; /* null under `outboard serve` */
    ob_address address;
    ob_address_text address_text;

    pthread_mutex_t lock; /* guards the rest. Taken before any lock of a space */
    pthread_cond_t changed;
    LIST_HEAD(, ob_space) spaces;
    LIST_HEAD(, ob_guest) guests;
    unsigned threads, on_duty[OB_DUTIES];
    bool is_loaded;
    atomic_bool is_shut_down;
    ob_failure damage; /* the first among its files */
};

/* Starts to load the snapshots. Takes the directory, the limit, the thread counts and the handlers from `options`.
 * `folder` is what `ob_folder_take` gave for that directory, or -1. */
ob_store_service *ob_service_new(const ob_store_service_options *options, int folder, ob_failure *failure);

/* Takes over `link`, even on failure. Shuts down the socket `notice`, unless that is -1, once the guest has left.
 * False for lack of memory, threads or descriptors, or after a shutdown. */
bool ob_service_admit(ob_store_service *service, ob_link *link, const ob_tenant *tenant, int notice);

/* Serves any bytes as one client's whole stream of requests, and drops the replies. Fuzzers start here. */
void ob_service_feed(ob_store_service *service, const ob_tenant *tenant, const void *bytes, size_t size);

/* Waits while the most threads that may are at that duty. */
void ob_service_begin_duty(ob_store_service *service, ob_duty duty);
void ob_service_end_duty(ob_store_service *service, ob_duty duty);

/* `ob_service_note_thread_left` follows each success. */
bool ob_service_start_thread(ob_store_service *service, const char *name, void *(*run)(void *), void *argument);
void ob_service_note_thread_left(ob_store_service *service);

/* Makes it if need be. The caller holds the service's lock. */
ob_space *ob_service_find_space(ob_store_service *service, const char *owner_id, const char *stem, ob_failure *failure);

/* ---- folder.c ---- */

void ob_folder_load(ob_store_service *service);

/* Reads its files, unless that has succeeded before. A space is served only then, or an empty snapshot could take their
 * place. The caller holds the service's lock, which is let go meanwhile, and nobody else is reading them. */
bool ob_folder_read_space(ob_store_service *service, ob_space *space, ob_failure *failure);

/* For a file that is in a later format than this release reads. Returns false. */
bool ob_folder_refuse_later(uint64_t format, ob_failure *failure);
bool ob_folder_make_stem(const char *space_name, char stem[OB_MAX_STEM]);

/* Fills the file, and sets errno or `failure` if it cannot. */
typedef bool ob_file_writer(int fd, void *context, ob_failure *failure);

/* Replaces one of the space's files for good, or leaves it as it was. */
bool ob_folder_write(ob_store_service *service, const ob_space *space, const char *suffix, ob_file_writer *write,
                     void *context, ob_failure *failure);

#define OB_SNAPSHOT_SUFFIX ".safetensors"
#define OB_SHARES_SUFFIX ".shares"

/* ---- snapshot.c and sharing.c ---- */

bool ob_snapshot_save(ob_store_service *service, ob_space *space, const ob_pin *pin, const char *space_name,
                      ob_failure *failure);

/* These fill a space that nobody uses yet. */
bool ob_snapshot_load(ob_space *space, int fd, ob_failure *failure);
bool ob_shares_load(ob_space *space, int fd, ob_failure *failure);

ob_store_access ob_space_access(ob_space *space, const ob_tenant *tenant);
