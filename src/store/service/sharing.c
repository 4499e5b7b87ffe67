/* What other keys may do in a space. It has a file of its own, so that a restart never undoes a withdrawal:
 *
 *     outboard-store-shares 2
 *     owner NAME
 *     read NAME
 *     key ID
 *     write NAME
 *
 * A "key" line ties the share before it to one key, so that a later key of that name does not inherit it. Format 1 has
 * none. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "store/service/client.h"

#define TITLE "outboard-store-shares "
#define EVERY_KEY "*"

enum { FORMAT = 2, MAX_SHARES = 1024, LONGEST_FILE = (MAX_SHARES + 2) * (OB_STORE_MAX_LABEL + OB_MAX_OWNER_ID + 16) };

typedef struct share_list {
    const char *owner_name;
    ob_share *shares;
    size_t count;
} share_list;

static bool is_for(const ob_share *share, const ob_key_identity *identity)
{
    return strcmp(share->key_name, EVERY_KEY) == 0 ||
           (strcmp(share->key_name, identity->name) == 0 &&
            (share->key_id[0] == '\0' || strcmp(share->key_id, identity->id) == 0));
}

ob_store_access ob_space_access(ob_space *space, const ob_key_identity *identity)
{
    if (strcmp(space->owner_id, identity->id) == 0)
        return OB_ACCESS_WRITE;
    ob_store_access access = OB_ACCESS_NONE;
    pthread_mutex_lock(&space->share_lock);
    for (const ob_share *each = space->shares; each != NULL && each < space->shares + space->share_count; each++) {
        if (each->access > access && is_for(each, identity))
            access = each->access;
    }
    pthread_mutex_unlock(&space->share_lock);
    return access;
}

static bool write_shares(ob_folder_file *file, const void *context)
{
    int fd = file->fd;
    const share_list *list = context;
    bool succeeds = dprintf(fd, TITLE "%d\nowner %s\n", FORMAT, list->owner_name) > 0;
    for (size_t i = 0; succeeds && i < list->count; i++)
        succeeds = dprintf(fd, "%s %s\n", list->shares[i].access == OB_ACCESS_WRITE ? "write" : "read",
                           list->shares[i].key_name) > 0 &&
                   (list->shares[i].key_id[0] == '\0' || dprintf(fd, "key %s\n", list->shares[i].key_id) > 0);
    return succeeds;
}

static bool save(ob_store_service *service, ob_space *space, const share_list *list, ob_failure *failure)
{
    return !space->is_persistent ||
           ob_folder_write(&(ob_folder_file){service, space, .suffix = OB_SHARES_SUFFIX}, write_shares, list, failure);
}

void ob_shares_bind(ob_store_service *service, ob_space *space)
{
    bool has_loose = false, has_bound = false;
    pthread_mutex_lock(&space->share_lock);
    for (size_t i = 0; i < space->share_count; i++)
        has_loose |= space->shares[i].key_id[0] == '\0' && strcmp(space->shares[i].key_name, EVERY_KEY) != 0;
    pthread_mutex_unlock(&space->share_lock);
    if (!has_loose)
        return;
    char owner_name[sizeof space->owner_name];
    pthread_mutex_lock(&service->lock);
    pthread_mutex_lock(&space->share_lock);
    memcpy(owner_name, space->owner_name, sizeof owner_name);
    for (ob_share *each = space->shares; each < space->shares + space->share_count; each++) {
        if (each->key_id[0] == '\0') {
            ob_keys_find_id(service, each->key_name, each->key_id);
            has_bound |= each->key_id[0] != '\0';
        }
    }
    pthread_mutex_unlock(&service->lock);
    if (has_bound) /* if it cannot be saved, the next start binds them again */
        save(service, space, &(share_list){owner_name, space->shares, space->share_count}, &(ob_failure){0});
    pthread_mutex_unlock(&space->share_lock);
}

static void append(share_list *list, const char *key_name, ob_store_access access)
{
    ob_share *share = &list->shares[list->count++];
    snprintf(share->key_name, sizeof share->key_name, "%s", key_name);
    share->access = access;
}

static void change_share(ob_client *client, const ob_share *share)
{
    ob_space *space = client->space;
    share_list list = {client->identity.name, .shares = calloc(space->share_count + 1, sizeof(ob_share))};
    if (list.shares == NULL) {
        ob_fail_exhausted(&client->failure);
        return;
    }
    for (size_t i = 0; i < space->share_count; i++) {
        if (strcmp(space->shares[i].key_name, share->key_name) != 0)
            list.shares[list.count++] = space->shares[i];
    }
    if (share->access != OB_ACCESS_NONE)
        list.shares[list.count++] = *share;
    if (list.count > MAX_SHARES)
        ob_fail(&client->failure, OB_STORE_INVALID, "a space is shared with %d keys at most", MAX_SHARES);
    else
        save(client->service, space, &list, &client->failure);
    if (client->failure.result != OB_STORE_OK) {
        free(list.shares);
        return;
    }
    free(space->shares);
    space->shares = list.shares;
    space->share_count = list.count;
}

/* So that a client that has lost its access gives up its waits and its pins. */
static void wake_all(ob_space *space)
{
    pthread_mutex_lock(&space->clients_lock);
    for (const ob_client *each = LIST_FIRST(&space->clients); each != NULL; each = LIST_NEXT(each, space_entry))
        ob_endpoint_wake(each->connection.endpoint);
    pthread_mutex_unlock(&space->clients_lock);
}

void ob_serve_share(ob_client *client)
{
    const ob_header *header = &client->connection.header;
    if (strcmp(client->space->owner_id, client->identity.id) != 0) {
        ob_fail(&client->failure, OB_STORE_DENIED, "only the key that owns a space may share it");
    } else if (header->count != 1 || header->params.number > OB_ACCESS_WRITE) {
        ob_fail(&client->failure, OB_STORE_INVALID, "the access is unknown; give none, read or write");
    } else if (ob_name_check(header->items[0].name, OB_STORE_MAX_LABEL, "key", &client->failure)) {
        ob_share share = {.access = (ob_store_access)header->params.number};
        snprintf(share.key_name, sizeof share.key_name, "%s", header->items[0].name);
        pthread_mutex_lock(&client->service->lock);
        ob_keys_find_id(client->service, share.key_name, share.key_id);
        pthread_mutex_unlock(&client->service->lock);
        pthread_mutex_lock(&client->space->share_lock);
        change_share(client, &share);
        pthread_mutex_unlock(&client->space->share_lock);
        wake_all(client->space);
    }
}

static bool parse_line(ob_space *space, share_list *list, const char *line)
{
    const char *name = strchr(line, ' ');
    if (name == NULL || !ob_name_check(++name, OB_STORE_MAX_LABEL, "key", &(ob_failure){0}))
        return false;
    if (strncmp(line, "key ", strlen("key ")) == 0)
        return list->count > 0 &&
               snprintf(list->shares[list->count - 1].key_id, OB_MAX_OWNER_ID + 1, "%s", name) <= OB_MAX_OWNER_ID;
    if (list->count == MAX_SHARES)
        return false;
    if (strncmp(line, "owner ", strlen("owner ")) == 0)
        snprintf(space->owner_name, sizeof space->owner_name, "%s", name);
    else if (strncmp(line, "read ", strlen("read ")) == 0)
        append(list, name, OB_ACCESS_READ);
    else if (strncmp(line, "write ", strlen("write ")) == 0)
        append(list, name, OB_ACCESS_WRITE);
    else
        return false;
    return true;
}

bool ob_shares_load(ob_space *space, int fd, ob_failure *failure)
{
    char *text = calloc(LONGEST_FILE + 1, 1), *rest = NULL;
    share_list list = {.shares = calloc(MAX_SHARES, sizeof(ob_share))};
    ptrdiff_t size = text != NULL && list.shares != NULL ? ob_fd_read(fd, text, LONGEST_FILE) : -1;
    int cause = errno;
    uint64_t format =
        size > 0 && strncmp(text, TITLE, strlen(TITLE)) == 0 ? strtoull(text + strlen(TITLE), NULL, 10) : 0;
    /* A name that was cut off could be another key's. */
    const char *line = size > 0 && text[size - 1] == '\n' ? strtok_r(text, "\r\n", &rest) : NULL;
    bool is_valid = line != NULL && (strcmp(line, TITLE "1") == 0 || strcmp(line, TITLE "2") == 0);
    while (is_valid && (line = strtok_r(NULL, "\r\n", &rest)) != NULL)
        is_valid = parse_line(space, &list, line);
    free(text);
    free(space->shares);
    space->shares = list.shares;
    space->share_count = is_valid ? list.count : 0;
    if (size < 0)
        return ob_fail(failure, OB_STORE_DISK, "%s", strerror(cause));
    return is_valid || (format > FORMAT ? ob_folder_refuse_later(format, failure)
                                        : ob_fail(failure, OB_STORE_DISK, "it is cut off or damaged"));
}
