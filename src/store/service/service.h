/* The service is the store's server side. It keeps spaces of tensors in memory, saves them, and answers clients. It
 * runs in a process of `outboard serve`, or inside a user's program through include/outboard/store.h. Each client
 * has a thread, which serves its requests in order.
 *
 *     service.c     spaces and clients              reads.c         get, prefetch
 *     embedded.c    the public functions            listing.c       describe, list
 *     client.c      one client's loop               writes.c        put, send, remove
 *     keys.c        keys and their quotas           waits.c         requests that wait
 *     memory.c      counting memory                 rounds.c        synchronous training
 *     eviction.c    clients that are long cut off   sharing.c       other keys' access
 *     space.c       names and pins                  side_channel.c  bytes to and from a GPU's worker
 *     history.c     a tensor's versions             writeback.c     saving in the background
 *     batch.c       writes that have arrived        unsaved.c       what has changed since a save
 *     commit.c      a batch becomes a version       folder.c        the store's directory
 *     arithmetic.c  the update rules                files.c         the files of one space
 *     row_set.c     sets of row ids                 snapshot.c      a space as a safetensors file
 *                                                   changes.c       a file of changes */
#pragma once

#include "base/deadline.h"
#include "store/handshake.h"
#include "store/service/folder.h"
#include "store/service/space.h"

#define OB_STORE_OWNER "owner" /* as an id: the server's own key, whose tensors outlast a change of it */

typedef enum ob_request_class { OB_CLASS_SEND, OB_CLASS_GET, OB_CLASS_PREFETCH, OB_REQUEST_CLASSES } ob_request_class;

/* The key that a client has proved. */
typedef struct ob_key_identity {
    char id[OB_MAX_OWNER_ID + 1]; /* names a folder: letters and digits */
    char name[OB_STORE_MAX_LABEL + 1];
} ob_key_identity;

enum { OB_MAX_SPACES_A_KEY = 1024 };

/* What the store keeps of a key; free while `id` is empty. Guarded by the service's lock. */
typedef struct ob_key_record {
    char id[OB_MAX_OWNER_ID + 1];
    char name[OB_STORE_MAX_LABEL + 1];
    ob_key_quota quota;
    size_t clients;
    size_t users;   /* spaces and clients */
    bool is_unread; /* its folder */
    /* With no folder, hashes of the spaces that were written to, so that the next process can tell which were lost. */
    size_t written_count;
    uint64_t written[OB_MAX_SPACES_A_KEY];
} ob_key_record;

typedef struct ob_key_limit {
    ob_key_identity identity;
    uint64_t limit;
} ob_key_limit;

/* What `outboard serve` gives its store. An embedded one has zeroes. */
typedef struct ob_service_host {
    ob_key_record *key_records; /* in memory that the supervisor reads, and that outlasts this process */
    size_t key_record_count;
    bool (*make_room)(uint64_t bytes); /* on the folder's disk. False if it could make none */
} ob_service_host;

struct ob_store_service {
    ob_store_service_options options; /* without their texts */
    char *directory;
    int folder; /* that directory, locked; or -1 */
    uint64_t id;
    time_t started_at;
    ob_store_quota quota;
    ob_service_host host;
    ob_disk disk;

    ob_store_listener *listener; /* null under `outboard serve` */
    ob_address address;
    ob_address_text address_text;

    pthread_mutex_t lock; /* guards the rest. Taken before a space's `lock` and `share_lock` */
    pthread_cond_t changed;
    LIST_HEAD(, ob_space) spaces;
    LIST_HEAD(, ob_client) clients;
    ob_key_record *key_records, only_key_record;
    size_t key_record_count;
    unsigned threads, loaders, busy_slots[OB_REQUEST_CLASSES];
    atomic_bool is_shut_down;
    ob_failure damage; /* the first among its files */
};

/* Takes all but the address and the key from `options`. `folder` is what `ob_folder_take` gave for its directory, or
 * -1. With a null `host` the owner is the only key, and its spaces start to load. */
ob_store_service *ob_service_new(const ob_store_service_options *options, int folder, const ob_service_host *host,
                                 ob_failure *failure);

/* Half of the machine's or the container's memory. */
uint64_t ob_service_default_limit(void);

/* Loads the spaces of keys that are new. Those of keys that are gone are saved, and freed. False if some key must be
 * given again later. */
bool ob_service_set_keys(ob_store_service *service, const ob_key_limit *keys, size_t count);

/* Shuts it down, and waits for its threads. False if something that was acknowledged could not be saved. */
bool ob_service_finish(ob_store_service *service);

/* Takes over `endpoint`, even on failure. Shuts down the socket `exit_socket`, unless that is -1, once the client has
 * left. False for a null endpoint, for lack of memory, threads or descriptors, or after a shutdown. */
bool ob_service_admit(ob_store_service *service, ob_endpoint *endpoint, const ob_key_identity *identity,
                      int exit_socket);

/* Waits while as many threads as the options allow are serving requests of that class. */
void ob_service_acquire_slot(ob_store_service *service, ob_request_class request_class);
void ob_service_release_slot(ob_store_service *service, ob_request_class request_class);

/* `ob_service_note_thread_left` follows each success. */
bool ob_service_start_thread(ob_store_service *service, const char *name, void *(*run)(void *), void *argument);
void ob_service_note_thread_left(ob_store_service *service);
void ob_service_await_threads(ob_store_service *service);

/* The thread is given the space, and a reference to it. The caller must hold one too. */
bool ob_service_start_space_thread(ob_store_service *service, ob_space *space, const char *name, void *(*run)(void *));

/* Drops a reference. */
void ob_service_release_space(ob_store_service *service, ob_space *space);

/* For these two the caller holds the service's lock. The first makes the space if need be. */
ob_space *ob_service_find_space(ob_store_service *service, ob_key_record *key_record, const char *stem,
                                ob_failure *failure);
void ob_service_free_if_unused(ob_space *space);

/* ---- keys.c. The caller holds the service's lock, except for the last ---- */

ob_key_record *ob_keys_find(const ob_store_service *service, const char *id);

/* Leaves `id` as it is if no key has that name. */
void ob_keys_find_id(const ob_store_service *service, const char *name, char id[OB_MAX_OWNER_ID + 1]);
ob_key_record *ob_keys_record_of(const ob_space *space);
void ob_keys_release(ob_key_record *key_record);

/* Forgets what an earlier process has left in the key records, but for which spaces it had. */
void ob_keys_take_over(ob_store_service *service);
bool ob_keys_was_written(const ob_space *space);
void ob_keys_note_written(ob_store_service *service, ob_space *space);

/* ---- eviction.c: each ends stale clients ---- */

/* Those that hold memory which the space could use. False if there were none. */
bool ob_evict_for_memory(ob_store_service *service, const ob_space *space);

/* If the service or their key has more clients than that. */
void ob_evict_over_client_limit(ob_store_service *service, size_t most, size_t most_a_key);

/* The caller holds the space's `clients_lock`. */
void ob_evict_commit_lock_holder(ob_space *space);

/* ---- folder.c ---- */

#define OB_SNAPSHOT_SUFFIX ".safetensors"
#define OB_CHANGES_SUFFIX ".changes"
#define OB_SHARES_SUFFIX ".shares"
#define OB_UNSAVED_SUFFIX ".unsaved"
#define OB_LOST_SUFFIX ".lost"
#define OB_DRAFT_SUFFIX ".draft"

void ob_folder_load(ob_store_service *service, ob_key_record *key_record);

/* Reads its files, unless that has succeeded before. A space is served only then, or an empty snapshot could take their
 * place. The caller holds a reference to it, and the service's lock, which is let go meanwhile. */
bool ob_folder_read_space(ob_store_service *service, ob_space *space, ob_failure *failure);

/* For a file that is in a later format than this release reads. Returns false. */
bool ob_folder_refuse_later(uint64_t format, ob_failure *failure);
bool ob_folder_make_stem(const char *space_name, char stem[OB_MAX_STEM]);

typedef struct ob_folder_name {
    char text[256];
} ob_folder_name;

/* From the store's directory. */
ob_folder_name ob_folder_path(const ob_space *space, const char *suffix);

/* One of a space's files, while it is written. */
typedef struct ob_folder_file {
    const ob_store_service *service;
    ob_space *space;
    const char *suffix;
    uint64_t size;    /* 0: small */
    bool may_give_up; /* once the service stops, or the key is gone */
    int fd;
    size_t unflushed;
} ob_folder_file;

/* Fills the file, and sets errno if it cannot. It is called again after room has been made. */
typedef bool ob_file_writer(ob_folder_file *file, const void *context);
bool ob_folder_file_write(ob_folder_file *file, const void *bytes, size_t size);

/* Each of these outlasts a power cut. The first replaces the file, or leaves it as it was. */
bool ob_folder_write(ob_folder_file *file, ob_file_writer *write, const void *context, ob_failure *failure);
bool ob_folder_touch(const ob_store_service *service, const ob_space *space, const char *suffix, ob_failure *failure);
bool ob_folder_remove(const ob_store_service *service, const ob_space *space, const char *suffix, ob_failure *failure);

/* ---- files.c ---- */

/* What a space's `being_saved` say has changed from one version to a pinned one. */
typedef struct ob_changes {
    ob_space *space;
    const ob_pin *pin;
    uint64_t earlier;
    ob_stored_tensor *const *tensors;
    size_t count;
} ob_changes;

/* Fills a space that nobody uses yet, or leaves it without tensors. */
bool ob_files_read(ob_store_service *service, ob_space *space, ob_failure *failure);
bool ob_files_write_changes(ob_store_service *service, const ob_changes *changes, ob_failure *failure);

/* Deletes the changes that it covers. The caller holds `whole_lock`. */
bool ob_files_write_whole(ob_store_service *service, ob_space *space, const ob_pin *pin, bool may_give_up,
                          ob_failure *failure);

/* Whether there are changes, and the files take more than so many times what one snapshot would. */
bool ob_files_exceed(ob_space *space, double ratio);
bool ob_files_are_many(ob_space *space);

/* The flag is how the next start learns of a loss, so it is raised before any write that is acknowledged unsaved. */
bool ob_files_flag_unsaved(ob_store_service *service, ob_space *space, ob_failure *failure);
void ob_files_unflag_unsaved(const ob_store_service *service, const ob_space *space);
void ob_files_forget_loss(const ob_store_service *service, ob_space *space);

/* ---- snapshot.c, changes.c and sharing.c ---- */

/* Sets the file's size. */
bool ob_snapshot_save(ob_folder_file *file, const ob_pin *pin, ob_failure *failure);

/* False unless it is sure to, whatever the names. */
bool ob_snapshot_can_hold(const ob_pin *pin);

/* The `size` bytes that the pin sees of a tensor, or of its sums. */
bool ob_snapshot_write_layer(ob_folder_file *file, ob_space *space, ob_layer *const *history, const ob_pin *pin,
                             size_t size);

uint64_t ob_changes_measure(const ob_changes *changes);
ob_file_writer ob_changes_write;

/* So that a long load does not hold up a stop. A fuzzer's space has no service. */
static inline bool ob_loading_may_go_on(const ob_space *space, ob_failure *failure)
{
    return space->service == NULL || !space->service->is_shut_down ||
           ob_fail(failure, OB_STORE_CLOSED, "the store is stopping");
}

/* These add to a space that nobody uses yet. After a failure it must be cleared. */
bool ob_snapshot_load(ob_space *space, int fd, ob_failure *failure);
bool ob_changes_load(ob_space *space, int fd, ob_failure *failure);
bool ob_shares_load(ob_space *space, int fd, ob_failure *failure);

/* Ties the shares that so far have only a name to the keys that now have those names. The caller holds a reference. */
void ob_shares_bind(ob_store_service *service, ob_space *space);

ob_store_access ob_space_access(ob_space *space, const ob_key_identity *identity);
