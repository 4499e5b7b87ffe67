#include "job/key.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "base/text.h"
#include "job/environment.h"

enum { MAX_KEY_FILE = 4096 };

static const char hex_digits[] = "0123456789abcdef";

/* What editors and shells put around text: spaces, quotes, control characters, and the bytes of a byte-order mark or an
 * invisible space. None of them can be mistaken for a digit. */
static bool is_padding(unsigned char c)
{
    return c <= ' ' || c >= 0x80 || c == '"' || c == '\'';
}

bool ob_key_parse(const char *text, size_t size, ob_secret *secret)
{
    *secret = (ob_secret){0};
    size_t digits = 0;
    bool in_comment = false;
    for (size_t i = 0; i < size; i++) {
        unsigned char c = (unsigned char)text[i];
        in_comment = c == '#' || (in_comment && c != '\n' && c != '\r');
        if (in_comment || is_padding(c))
            continue;
        const char *digit = strchr(hex_digits, tolower(c));
        if (digit == NULL || digits == OB_KEY_DIGITS)
            return false;
        secret->bytes[digits / 2] = (uint8_t)(secret->bytes[digits / 2] << 4 | (digit - hex_digits));
        digits++;
    }
    return digits == OB_KEY_DIGITS;
}

ob_key_text ob_key_format(const ob_secret *secret)
{
    ob_key_text result = {0};
    for (size_t i = 0; i < sizeof secret->bytes; i++) {
        result.text[2 * i] = hex_digits[secret->bytes[i] >> 4];
        result.text[2 * i + 1] = hex_digits[secret->bytes[i] & 0xf];
    }
    return result;
}

const char *ob_key_origin(const ob_key *key)
{
    return key->path[0] != '\0' ? key->path : OB_ENV_KEY;
}

ob_status ob_key_locate(const char *path, ob_key *key, ob_error *error)
{
    *key = (ob_key){0};
    if (path == NULL && ob_environment_get(OB_ENV_KEY) != NULL)
        return OB_OK;
    if (path == NULL)
        path = ob_environment_get(OB_ENV_KEY_FILE);
    int length = path != NULL ? snprintf(key->path, sizeof key->path, "%s", path)
                              : ob_environment_config_path("key", key->path, sizeof key->path);
    if (length <= 0 || (size_t)length >= sizeof key->path)
        return ob_error_set(error, OB_INVALID, "the key file's path is empty or too long; give another");
    return OB_OK;
}

static ob_status refuse_text(const ob_key *key, ob_error *error)
{
    return ob_error_set(error, OB_INVALID,
                        "%s does not hold a key (%d hexadecimal digits); copy the one that `outboard serve` made",
                        ob_key_origin(key), OB_KEY_DIGITS);
}

static ob_status read_located(ob_key *key, ob_error *error)
{
    const char *variable = ob_environment_get(OB_ENV_KEY);
    if (key->path[0] == '\0')
        return ob_key_parse(variable, strlen(variable), &key->secret) ? OB_OK : refuse_text(key, error);

    char bytes[MAX_KEY_FILE + 1], text[OB_TEXT_CAPACITY(sizeof bytes)];
    ptrdiff_t size = ob_fd_read_file(key->path, bytes, sizeof bytes);
    if (size < 0)
        return ob_error_set(error, OB_DENIED,
                            "cannot read the key file %s (%s); copy the server's key file there, or use --key-file "
                            "or " OB_ENV_KEY,
                            key->path, strerror(errno));
    size_t length;
    ob_text_decode(bytes, (size_t)size, text, &length); /* damage after the digits does no harm */
    bool parsed = size <= MAX_KEY_FILE && ob_key_parse(text, length, &key->secret);
    explicit_bzero(bytes, sizeof bytes);
    explicit_bzero(text, sizeof text);
    return parsed ? OB_OK : refuse_text(key, error);
}

static bool lies_in_private_folder(const char *path)
{
    char real[PATH_MAX];
    if (realpath(path, real) == NULL)
        return false;
    struct stat folder;
    for (char *slash; (slash = strrchr(real, '/')) != real;) {
        *slash = '\0';
        if (stat(real, &folder) == 0 && (folder.st_mode & (S_IXGRP | S_IXOTH)) == 0)
            return true;
    }
    return false;
}

void ob_key_warn_if_exposed(const char *path)
{
    struct stat file;
    struct statvfs mount;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode))
        return;
    /* Another's file that our group may read is how a service is given its key. */
    mode_t exposed = file.st_mode & (S_IROTH | S_IWOTH | (file.st_uid == geteuid() ? S_IRGRP | S_IWGRP : 0));
    /* A container's secrets are mounted read-only, so nobody there could follow the advice. */
    if (exposed == 0 || lies_in_private_folder(path) || (statvfs(path, &mount) == 0 && (mount.f_flag & ST_RDONLY)))
        return;
    ob_log("warning: other users can %s %s, and so run code on the server; `chmod 600` it",
           exposed & (S_IROTH | S_IRGRP) ? "read" : "change", path);
}

bool ob_key_make_parent_folders(char *path)
{
    bool has_room = true;
    for (char *slash = strchr(path + 1, '/'); has_room && slash != NULL; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        has_room = mkdir(path, S_IRWXU) == 0 || (errno != ENOSPC && errno != EDQUOT);
        *slash = '/';
    }
    return has_room;
}

/* Gives the finished file its name, unless another server was first. Not every file system has hard links. */
static bool publish(const char *draft, const char *path)
{
    return link(draft, path) == 0 ||
           (errno != EEXIST && renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_NOREPLACE) == 0);
}

/* Written under another name first, so that nobody ever reads half a key. */
static ob_status create(ob_key *key, ob_error *error)
{
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    snprintf(draft, sizeof draft, "%s.XXXXXX", key->path);
    bool is_ready = ob_key_make_parent_folders(draft) && getentropy(&key->secret, sizeof key->secret) == 0;
    int fd = is_ready ? mkostemp(draft, O_CLOEXEC) : -1;
    key->is_new = fd >= 0 && fchmod(fd, S_IRUSR | S_IWUSR) == 0 &&
                  dprintf(fd, "%s\n", ob_key_format(&key->secret).text) > 0 && fsync(fd) == 0 &&
                  publish(draft, key->path);
    int cause = errno;
    if (fd >= 0) {
        close(fd);
        unlink(draft);
    }
    if (key->is_new || cause == EEXIST)
        return OB_OK;
    return ob_error_set(error, OB_SYSTEM, "cannot make the key file %s (%s); choose another place with --key-file",
                        key->path, strerror(cause));
}

ob_status ob_key_load(const char *path, ob_key *key, ob_error *error)
{
    ob_status status = ob_key_locate(path, key, error);
    return status == OB_OK ? read_located(key, error) : status;
}

ob_status ob_key_load_given(const char *digits, const char *path, ob_key *key, ob_error *error)
{
    if (digits == NULL)
        return ob_key_load(path, key, error);
    *key = (ob_key){.path = "the options"};
    return ob_key_parse(digits, strlen(digits), &key->secret)
               ? OB_OK
               : ob_error_set(error, OB_INVALID, "the key is not %d hexadecimal digits", OB_KEY_DIGITS);
}

ob_status ob_key_load_or_create(const char *path, ob_key *key, ob_error *error)
{
    ob_status status = ob_key_locate(path, key, error);
    if (status == OB_OK && key->path[0] != '\0' && access(key->path, F_OK) != 0)
        status = create(key, error);
    return status == OB_OK ? read_located(key, error) : status;
}
