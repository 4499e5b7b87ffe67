#include "store/safetensors/checkpoint.h"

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
#include "store/safetensors/strict_json.h"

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

static ob_status parse_index(int fd, yyjson_doc **index, ob_error *error)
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

/* An index's "weight_map", which gives each tensor's shard. */
typedef struct weight_map {
    ob_json_names tensors;
    bool *is_found; /* for each of them: its shard has been read, and has it */
} weight_map;

/* Reads the shard `name`, all of whose tensors `map` must assign to it. */
static ob_status add_listed_shard(ob_checkpoint *checkpoint, const char *index, weight_map *map, const char *name,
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
        yyjson_val **listed = ob_json_names_find(&map->tensors, header->tensors[i].name);
        if (listed == NULL || !yyjson_equals_str(yyjson_obj_iter_get_val(*listed), name))
            return ob_error_set(error, OB_INVALID, "%.200s holds '%.200s', which the index does not list there", path,
                                header->tensors[i].name);
        map->is_found[listed - map->tensors.sorted] = true;
    }
    return OB_OK;
}

static ob_status add_shards(ob_checkpoint *checkpoint, const char *index, yyjson_val *object, ob_error *error)
{
    weight_map map = {ob_json_names_sort(object), calloc(yyjson_obj_size(object) + 1, sizeof(bool))};
    ob_status status = OB_OK;
    if (map.tensors.sorted == NULL || map.is_found == NULL)
        status = cannot_read(index, OB_NO_MEMORY, "out of memory", error);
    for (size_t i = 0; status == OB_OK && i < map.tensors.count; i++) {
        const char *tensor = yyjson_get_str(map.tensors.sorted[i]);
        const char *shard = yyjson_get_str(yyjson_obj_iter_get_val(map.tensors.sorted[i]));
        if (shard == NULL)
            status = ob_error_set(error, OB_INVALID, "%.200s gives no file name for '%.200s'", index, tensor);
        else if (!map.is_found[i])
            status = add_listed_shard(checkpoint, index, &map, shard, error);
        if (status == OB_OK && !map.is_found[i])
            status = ob_error_set(error, OB_INVALID, "%.200s lacks '%.200s', which the index lists there",
                                  checkpoint->shards[checkpoint->count - 1].path, tensor);
    }
    free(map.tensors.sorted);
    free(map.is_found);
    return status;
}

static ob_status read_index(const char *path, ob_checkpoint *checkpoint, ob_error *error)
{
    int fd = open_file(path);
    if (fd < 0)
        return cannot_read(path, OB_SYSTEM, strerror(errno), error);
    yyjson_doc *index = NULL;
    ob_error cause;
    ob_status status = parse_index(fd, &index, &cause);
    close(fd);
    if (status != OB_OK)
        return cannot_read(path, status, cause.message, error);
    yyjson_val *map = yyjson_obj_get(yyjson_doc_get_root(index), "weight_map");
    status = yyjson_is_obj(map)
                 ? add_shards(checkpoint, path, map, error)
                 : cannot_read(path, OB_INVALID, "it has no weight_map, so it is not a checkpoint's index", error);
    yyjson_doc_free(index);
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
