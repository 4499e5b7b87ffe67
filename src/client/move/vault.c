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
    ob_gcm_tag tag;
    uint8_t bytes[OB_MOVE_MAX_RECORD];
} sealed_record;

#define HEAD_SIZE offsetof(sealed_record, bytes)

struct ob_vault {
    FILE *file;
    ob_secret key;
    uint64_t count;
    sealed_record current;
};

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
    vault->current.size = size;
    if (!ob_gcm_encrypt(&vault->key, vault->count++, record, vault->current.bytes, size, &vault->current.tag))
        return ob_error_no_memory(error);
    return fwrite(&vault->current, HEAD_SIZE + size, 1, vault->file) == 1 ? OB_OK : explain(error);
}

ob_status ob_vault_read(ob_vault *vault, ob_vault_cursor *cursor, const void **record, size_t *size, ob_error *error)
{
    if (cursor->number == vault->count)
        return OB_AGAIN;
    sealed_record *current = &vault->current;
    bool is_read = fseeko(vault->file, (off_t)cursor->offset, SEEK_SET) == 0 &&
                   fread(current, HEAD_SIZE, 1, vault->file) == 1 && current->size <= sizeof current->bytes &&
                   fread(current->bytes, 1, current->size, vault->file) == current->size;
    if (!is_read ||
        !ob_gcm_decrypt(&vault->key, cursor->number, current->bytes, current->bytes, current->size, current->tag))
        return ob_error_set(error, OB_DENIED, "its temporary file is damaged");
    *record = current->bytes;
    *size = current->size;
    *cursor = (ob_vault_cursor){cursor->number + 1, cursor->offset + HEAD_SIZE + current->size};
    return OB_OK;
}
