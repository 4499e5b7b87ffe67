#include "client/kernel/compile_cache.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/quantity.h"
#include "content/disk_cache.h"
#include "job/environment.h"
#include "job/key.h"

#define DEFAULT_LIMIT ((uint64_t)1 << 30) /* as the driver's */

enum { STAGE_ASSEMBLE = 1, STAGE_OPTIMIZE = 2 };

static bool open_disk_cache(bool create, ob_disk_cache *disk_cache)
{
    const char *chosen = ob_environment_get("CUDA_CACHE_PATH"), *home = ob_environment_get("HOME");
    char path[PATH_MAX];
    if ((chosen == NULL && home == NULL) ||
        snprintf(path, sizeof path, "%s%s/outboard-compiled/", chosen != NULL ? chosen : home,
                 chosen != NULL ? "" : "/.nv") >= (int)sizeof path)
        return false;
    if (create)
        ob_key_make_parent_folders(path);
    return ob_disk_cache_open(AT_FDCWD, path, "v1", create, disk_cache);
}

/* Not ob_digest_add, whose threads a forked child lacks: pools of such children compile. */
static void fold(ob_digest *digest, const void *bytes, size_t size)
{
    ob_digest both[2] = {*digest};
    ob_digest_piece(bytes, size, &both[1]);
    ob_digest_piece(both, sizeof both, digest);
}

/* Another release of a compiler gives other code for the same input. */
static bool add_compiler(ob_digest *key, const void *code)
{
    Dl_info unused;
    struct link_map *library;
    struct stat file;
    if (!dladdr1(code, &unused, (void **)&library, RTLD_DL_LINKMAP) ||
        stat(library->l_name[0] != '\0' ? library->l_name : "/proc/self/exe", &file) != 0)
        return false;
    int64_t facts[] = {file.st_size, file.st_mtim.tv_sec, file.st_mtim.tv_nsec};
    fold(key, facts, sizeof facts);
    return true;
}

/* NVRTC names a cubin by the bitcode that it started from and the assembler's options alone, which leaves out options
 * such as -prec-div. So the key also takes in that of the PTX, which the same thread made just before. */
static bool add_earlier_stage(ob_digest *key, unsigned stage, const ob_digest *input, bool is_bitcode)
{
    static _Thread_local ob_digest last_input, last_key;
    if (stage == STAGE_OPTIMIZE) {
        last_input = *input;
        last_key = *key;
    }
    if (stage == STAGE_OPTIMIZE || !is_bitcode)
        return true;
    fold(key, &last_key, sizeof last_key);
    return ob_digest_equal(input, &last_input);
}

CUresult ob_compile_cache_make_key(ob_digest **key, unsigned stage, const void *input, unsigned size,
                                   const char *options)
{
    static const char bitcode[] = {'B', 'C', '\xc0', '\xde'};
    if (ob_environment_is_on("CUDA_CACHE_DISABLE") || (stage != STAGE_ASSEMBLE && stage != STAGE_OPTIMIZE))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (key == NULL || input == NULL || options == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_digest of_input = {0};
    fold(&of_input, input, size);
    ob_digest made = of_input;
    bool is_bitcode = size >= sizeof bitcode && memcmp(input, bitcode, sizeof bitcode) == 0;
    fold(&made, &stage, sizeof stage);
    fold(&made, options, strlen(options));
    if (!add_compiler(&made, __builtin_return_address(0)) || !add_earlier_stage(&made, stage, &of_input, is_bitcode))
        return CUDA_ERROR_NOT_SUPPORTED;
    if ((*key = malloc(sizeof made)) == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    **key = made;
    return CUDA_SUCCESS;
}

CUresult ob_compile_cache_free_key(ob_digest *key)
{
    free(key);
    return CUDA_SUCCESS;
}

/* An entry is the output, and then this. */
static ob_digest seal(const ob_digest *key, const void *output, size_t size)
{
    ob_digest check = *key;
    fold(&check, output, size);
    return check;
}

CUresult ob_compile_cache_get(const ob_digest *key, unsigned flags, void **output, unsigned *size)
{
    if (key == NULL || flags != 0 || output == NULL || size == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_disk_cache disk_cache;
    if (!open_disk_cache(false, &disk_cache))
        return CUDA_ERROR_NOT_FOUND;
    ob_buffer entry = {0};
    ob_digest check;
    bool found = ob_disk_cache_read(&disk_cache, key, UINT_MAX, &entry, ob_read_clock(CLOCK_REALTIME)) &&
                 entry.size > sizeof check;
    ob_disk_cache_close(&disk_cache);
    size_t length = entry.size - sizeof check;
    if (found)
        check = seal(key, entry.bytes, length);
    if (!found || memcmp(&check, entry.bytes + length, sizeof check) != 0) {
        ob_buffer_free(&entry);
        return CUDA_ERROR_NOT_FOUND;
    }
    entry.bytes[length] = '\0'; /* in case PTX is read as a string */
    *output = entry.bytes;
    *size = (unsigned)length;
    return CUDA_SUCCESS;
}

CUresult ob_compile_cache_free_output(void *output)
{
    free(output);
    return CUDA_SUCCESS;
}

CUresult ob_compile_cache_put(const ob_digest *key, unsigned flags, const void *output, unsigned size)
{
    if (key == NULL || flags != 0 || output == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    ob_disk_cache_policy policy = {.kept_since = INT64_MAX, .used = ob_read_clock(CLOCK_REALTIME)};
    const char *limit = ob_environment_get("CUDA_CACHE_MAXSIZE");
    if (limit == NULL || !ob_parse_size(limit, &policy.limit))
        policy.limit = DEFAULT_LIMIT;
    ob_disk_cache disk_cache;
    if (!open_disk_cache(true, &disk_cache))
        return CUDA_ERROR_OPERATING_SYSTEM;
    ob_digest check = seal(key, output, size);
    uint8_t *entry = malloc(size + sizeof check);
    bool stored = entry != NULL;
    if (stored) {
        memcpy(mempcpy(entry, output, size), &check, sizeof check);
        stored = ob_disk_cache_put(&disk_cache, &policy, key, entry, size + sizeof check);
    }
    free(entry);
    ob_disk_cache_close(&disk_cache);
    return stored ? CUDA_SUCCESS : CUDA_ERROR_OPERATING_SYSTEM;
}
