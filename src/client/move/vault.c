#include "client/move/vault.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/fd.h"
#include "job/environment.h"
#include "protocol/cuda/move.h"

typedef struct sealed_record {
    uint64_t size;
    ob_secret tag;
    uint8_t bytes[OB_MOVE_MAX_RECORD];
} sealed_record;

#define HEAD_SIZE offsetof(sealed_record, bytes)

struct ob_vault {
    FILE *file;
    ob_secret key;
    uint64_t count;
    sealed_record current;
};

typedef enum purpose { FOR_CIPHER, FOR_TAG } purpose;

/* Each record has keys of its own, since the cipher's counter always starts at zero. */
static bool derive(const ob_vault *vault, uint64_t number, purpose use, ob_secret *key)
{
    return ob_secret_derive(&vault->key, (uint64_t[]){number, use}, sizeof(uint64_t[2]), key);
}

static bool apply_cipher(ob_vault *vault, uint64_t number, const void *from)
{
    ob_secret key;
    bool is_done = derive(vault, number, FOR_CIPHER, &key) &&
                   ob_aes_256_ctr(key.bytes, from, vault->current.bytes, vault->current.size);
    explicit_bzero(&key, sizeof key);
    return is_done;
}

static bool make_tag(const ob_vault *vault, uint64_t number, ob_secret *tag)
{
    ob_secret key;
    bool is_done =
        derive(vault, number, FOR_TAG, &key) && ob_secret_derive(&key, vault->current.bytes, vault->current.size, tag);
    explicit_bzero(&key, sizeof key);
    return is_done;
}

static ob_status explain(ob_error *error)
{
    return ob_error_set(error, OB_SYSTEM, "cannot keep it in a temporary file (%s); make room, or set TMPDIR",
                        strerror(errno));
}

/* Not in /tmp, which is often in memory. */
ob_status ob_vault_open(ob_vault **vault, ob_error *error)
{
    ob_vault *made = calloc(1, sizeof *made);
    if (made == NULL)
        return ob_error_no_memory(error);
    char path[PATH_MAX];
    const char *folder = ob_environment_get("TMPDIR");
    snprintf(path, sizeof path, "%s/outboard-session-XXXXXX", folder != NULL ? folder : "/var/tmp");
    int fd = ob_fd_above_stdio(mkostemp(path, O_CLOEXEC));
    if (fd >= 0 && unlink(path) == 0 && getentropy(&made->key, sizeof made->key) == 0 &&
        (made->file = fdopen(fd, "w+")) != NULL) {
        setvbuf(made->file, NULL, _IONBF, 0); /* or a child's exit would flush it too */
        *vault = made;
        return OB_OK;
    }
    ob_status status = explain(error);
    if (fd >= 0)
        close(fd);
    free(made);
    return status;
}

void ob_vault_close(ob_vault *vault)
{
    if (vault == NULL)
        return;
    fclose(vault->file);
    explicit_bzero(&vault->key, sizeof vault->key);
    free(vault);
}

ob_status ob_vault_add(ob_vault *vault, const void *record, size_t size, ob_error *error)
{
    uint64_t number = vault->count++;
    vault->current.size = size;
    if (!apply_cipher(vault, number, record) || !make_tag(vault, number, &vault->current.tag))
        return ob_error_no_memory(error);
    return fwrite(&vault->current, HEAD_SIZE + size, 1, vault->file) == 1 ? OB_OK : explain(error);
}

ob_status ob_vault_read(ob_vault *vault, ob_vault_cursor *cursor, const void **record, size_t *size, ob_error *error)
{
    if (cursor->number == vault->count)
        return OB_AGAIN;
    sealed_record *current = &vault->current;
    ob_secret tag;
    bool is_read = fseeko(vault->file, (off_t)cursor->offset, SEEK_SET) == 0 &&
                   fread(current, HEAD_SIZE, 1, vault->file) == 1 && current->size <= sizeof current->bytes &&
                   fread(current->bytes, 1, current->size, vault->file) == current->size;
    if (is_read && !(make_tag(vault, cursor->number, &tag) && apply_cipher(vault, cursor->number, current->bytes)))
        return ob_error_no_memory(error);
    if (!is_read || !ob_secret_equal(&tag, &current->tag))
        return ob_error_set(error, OB_DENIED, "its temporary file is damaged");
    *record = current->bytes;
    *size = current->size;
    *cursor = (ob_vault_cursor){cursor->number + 1, cursor->offset + HEAD_SIZE + current->size};
    return OB_OK;
}
