#include "store/safetensors_checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "store/safetensors_json.h"

static ob_status cannot_read(const char *path, ob_status status, const char *cause, ob_error *error)
{
    return ob_error_set(error, status, "cannot read %.200s: %s", path, cause);
}

static bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcasecmp(text + length - tail, suffix) == 0;
}

/* Without O_NONBLOCK, opening a FIFO would wait for a writer. */
static int open_file(const char *path)
{
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
}

static ob_status add_shard(ob_checkpoint *checkpoint, const char *path, ob_error *error)
{
    ob_checkpoint_shard *shards = reallocarray(checkpoint->shards, checkpoint->count + 1, sizeof *shards);
    if (shards == NULL)
        return cannot_read(path, OB_NO_MEMORY, "out of memory", error);
    checkpoint->shards = shards;
    ob_checkpoint_shard *shard = &shards[checkpoint->count++];
    *shard = (ob_checkpoint_shard){.path = strdup(path)};
    int fd = shard->path != NULL ? open_file(path) : -1;
    if (fd < 0)
        return cannot_read(path, OB_SYSTEM, strerror(errno), error);
    ob_status status = ob_safetensors_read(fd, path, &shard->header, error);
    close(fd);
    return status;
}

static ob_status parse_index(int fd, json_object **index, ob_error *error)
{
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size > OB_SAFETENSORS_MAX_HEADER)
        return ob_error_set(error, OB_INVALID, "it is not a regular file of at most 100 MB");
    char *text = malloc(file.st_size + 1);
    ptrdiff_t size = text != NULL ? ob_fd_read(fd, text, file.st_size) : -1;
    size_t mark = size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    ob_status status = size >= 0 ? ob_safetensors_json_parse(text + mark, size - mark, index, error)
                                 : ob_error_set(error, OB_SYSTEM, "%s", strerror(errno));
    free(text);
    return status;
}

static bool stays_in_folder(const char *name)
{
    for (const char *part = name; part != NULL; part = strchr(part, '/')) {
        part += part != name;
        size_t length = strcspn(part, "/");
        if (length == 0 || (length == 2 && strncmp(part, "..", 2) == 0))
            return false;
        part += length;
    }
    return true;
}

/* Reads the shard `name`, all of whose tensors `map` must assign to it. */
static ob_status add_listed_shard(ob_checkpoint *checkpoint, const char *index, json_object *map, const char *name,
                                  ob_error *error)
{
    const char *slash = strrchr(index, '/');
    char path[PATH_MAX];
    if (!stays_in_folder(name) ||
        snprintf(path, sizeof path, "%.*s%s", slash != NULL ? (int)(slash - index + 1) : 0, index, name) >= PATH_MAX)
        return ob_error_set(error, OB_INVALID, "%.200s names the shard '%.200s', which is not in its folder", index,
                            name);
    ob_status status = add_shard(checkpoint, path, error);
    if (status != OB_OK)
        return status;
    const ob_safetensors *header = &checkpoint->shards[checkpoint->count - 1].header;
    for (size_t i = 0; i < header->count; i++) {
        json_object *listed = ob_safetensors_json_member(map, header->tensors[i].name, json_type_string);
        if (listed == NULL || strcmp(json_object_get_string(listed), name) != 0)
            return ob_error_set(error, OB_INVALID, "%.200s holds '%.200s', which the index does not list there", path,
                                header->tensors[i].name);
    }
    return OB_OK;
}

/* `opened` maps each shard's name to its place in the checkpoint. */
static ob_status add_shards(ob_checkpoint *checkpoint, const char *index, json_object *map, json_object *opened,
                            ob_error *error)
{
    json_object_object_foreach (map, tensor, value) {
        if (!json_object_is_type(value, json_type_string))
            return ob_error_set(error, OB_INVALID, "%.200s gives no file name for '%.200s'", index, tensor);
        const char *name = json_object_get_string(value);
        json_object *place = json_object_object_get(opened, name);
        if (place == NULL) {
            place = json_object_new_int64((int64_t)checkpoint->count);
            if (place == NULL || json_object_object_add(opened, name, place) != 0)
                return cannot_read(index, OB_NO_MEMORY, "out of memory", error);
            ob_status status = add_listed_shard(checkpoint, index, map, name, error);
            if (status != OB_OK)
                return status;
        }
        const ob_checkpoint_shard *shard = &checkpoint->shards[json_object_get_int64(place)];
        if (strcmp(tensor, OB_SAFETENSORS_METADATA) == 0 ||
            !json_object_object_get_ex(shard->header.json, tensor, NULL))
            return ob_error_set(error, OB_INVALID, "%.200s lacks '%.200s', which the index lists there", shard->path,
                                tensor);
    }
    return OB_OK;
}

static ob_status read_index(const char *path, ob_checkpoint *checkpoint, ob_error *error)
{
    int fd = open_file(path);
    if (fd < 0)
        return cannot_read(path, OB_SYSTEM, strerror(errno), error);
    json_object *index = NULL;
    ob_error cause;
    ob_status status = parse_index(fd, &index, &cause);
    close(fd);
    if (status != OB_OK)
        return cannot_read(path, status, cause.message, error);
    json_object *map = ob_safetensors_json_member(index, "weight_map", json_type_object);
    json_object *opened = json_object_new_object();
    if (map == NULL)
        status = cannot_read(path, OB_INVALID, "it has no weight_map, so it is not a checkpoint's index", error);
    else if (opened == NULL)
        status = cannot_read(path, OB_NO_MEMORY, "out of memory", error);
    else
        status = add_shards(checkpoint, path, map, opened, error);
    json_object_put(opened);
    json_object_put(index);
    return status;
}

/* Counts the files in `folder` that end in `suffix`, and writes the path of one. */
static int find_files(const char *folder, const char *suffix, char path[PATH_MAX])
{
    DIR *listing = opendir(folder);
    if (listing == NULL)
        return -1;
    int count = 0;
    for (struct dirent *entry; (entry = readdir(listing)) != NULL;)
        if (entry->d_name[0] != '.' && ends_with(entry->d_name, suffix))
            count += snprintf(path, PATH_MAX, "%s/%s", folder, entry->d_name) < PATH_MAX;
    closedir(listing);
    return count;
}

ob_status ob_checkpoint_read(const char *path, ob_checkpoint *checkpoint, ob_error *error)
{
    *checkpoint = (ob_checkpoint){0};
    char found[PATH_MAX];
    struct stat file;
    if (stat(path, &file) == 0 && S_ISDIR(file.st_mode)) {
        int count = find_files(path, ".safetensors.index.json", found);
        if (count == 0) {
            count = find_files(path, ".safetensors", found);
            if (count == 1 && strstr(strrchr(found, '/'), "-of-0") != NULL)
                return cannot_read(path, OB_INVALID, "it has a shard, but no *.safetensors.index.json", error);
        }
        if (count < 0)
            return cannot_read(path, OB_SYSTEM, strerror(errno), error);
        if (count != 1)
            return cannot_read(path, OB_INVALID,
                               count == 0 ? "it has no safetensors file" : "it has several checkpoints; name one file",
                               error);
        path = found;
    }
    return ends_with(path, ".json") ? read_index(path, checkpoint, error) : add_shard(checkpoint, path, error);
}

void ob_checkpoint_free(ob_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->count; i++) {
        ob_safetensors_free(&checkpoint->shards[i].header);
        free(checkpoint->shards[i].path);
    }
    free(checkpoint->shards);
    *checkpoint = (ob_checkpoint){0};
}
