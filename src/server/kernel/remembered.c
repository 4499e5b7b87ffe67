#include "server/kernel/remembered.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/table.h"
#include "server/core/driver.h"
#include "server/core/worker_config.h"

enum { MAX_FILE = 2 * OB_MAX_REMEMBERED, MAX_FILES = 16, MAX_NAME = 64 };

/* Set by obInit, before any command that uses them. */
static int folder = -1, file = -1;
static char name[MAX_NAME];
static uint64_t identity;

static uint64_t hash_driver(uint64_t hash)
{
    Dl_info library;
    struct stat facts;
    int version;
    if (dladdr((void *)ob_driver.cuInit, &library) == 0 || stat(library.dli_fname, &facts) != 0 ||
        ob_driver.cuDriverGetVersion(&version) != CUDA_SUCCESS)
        return 0;
    int64_t build[] = {version, facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec};
    return ob_hash(hash, build, sizeof build);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* In any order. Which devices are visible shows in their facts. */
static uint64_t hash_settings(void)
{
    uint64_t sum = 0;
    for (char **setting = environ; *setting != NULL; setting++)
        if (starts_with(*setting, "CUDA_") && !starts_with(*setting, "CUDA_VISIBLE_DEVICES=") &&
            !starts_with(*setting, "CUDA_CACHE_PATH=") && !starts_with(*setting, "CUDA_COREDUMP_FILE="))
            sum += ob_hash(0, *setting, strlen(*setting));
    return sum;
}

static uint64_t hash_model(uint64_t hash, ob_device_facts facts)
{
    static const CUdevice_attribute of_the_slot[] = {
        CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,    CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID,
        CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD_GROUP_ID,
        CU_DEVICE_ATTRIBUTE_NUMA_ID,       CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID};
    for (size_t i = 0; i < OB_COUNT(of_the_slot); i++)
        facts.attributes[of_the_slot[i]] = 0;
    hash = ob_hash(hash, facts.name, strnlen(facts.name, sizeof facts.name));
    return ob_hash(hash, facts.attributes, sizeof facts.attributes);
}

/* Removes the file that was used longest ago, if there are too many. */
static bool remove_oldest(void)
{
    int fd = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *listing = fd >= 0 ? fdopendir(fd) : NULL;
    if (listing == NULL)
        return false;
    char oldest[NAME_MAX + 1] = "";
    time_t oldest_use = 0;
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(listing)) != NULL;) {
        struct stat facts;
        if (fstatat(folder, entry->d_name, &facts, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(facts.st_mode))
            continue;
        if (count++ == 0 || facts.st_mtime < oldest_use) {
            oldest_use = facts.st_mtime;
            snprintf(oldest, sizeof oldest, "%s", entry->d_name);
        }
    }
    closedir(listing);
    return count >= MAX_FILES && unlinkat(folder, oldest, 0) == 0;
}

static int open_file(const char *path, int flags)
{
    return openat(folder, path, O_RDWR | O_APPEND | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | flags, 0600);
}

/* A record is a key, a block and a word that checks both. Null if the next one is cut short or damaged. */
static const uint8_t *read_record(ob_reader *reader, size_t *size)
{
    const uint8_t *start = reader->at;
    ob_get_word(reader);
    bool has_block = ob_get_block(reader, &(size_t){0}) != NULL;
    *size = (size_t)(reader->at - start);
    return has_block && ob_get_word(reader) == ob_hash(identity, start, *size) ? start : NULL;
}

/* Sessions that have the old file open go on adding to that, which costs later ones some round trips. */
static void replace_file(const uint8_t *records, size_t size)
{
    char draft[2 * MAX_NAME];
    snprintf(draft, sizeof draft, "%s.%d", name, getpid());
    close(file);
    file = open_file(draft, O_CREAT | O_TRUNC);
    if (file >= 0 && (write(file, records, size) != (ssize_t)size || renameat(folder, draft, folder, name) != 0))
        unlinkat(folder, draft, 0);
}

/* Keeps the records before the first damaged one; of too many, the newer half. */
static size_t read_answers(uint8_t *answers)
{
    uint8_t *records = malloc(MAX_FILE);
    ssize_t read_size = records != NULL ? pread(file, records, MAX_FILE, 0) : -1;
    size_t size = read_size > 0 ? (size_t)read_size : 0, used = 0, first = 0, end = 0, record_size;
    size_t too_old = size > OB_MAX_REMEMBERED ? size - OB_MAX_REMEMBERED / 2 : 0;
    ob_reader reader = ob_reader_over(records, size);
    for (const uint8_t *record; end < size && (record = read_record(&reader, &record_size)) != NULL;) {
        bool is_kept = end >= too_old;
        end = (size_t)(reader.at - records);
        if (is_kept) {
            memcpy(answers + used, record, record_size);
            used += record_size;
        } else {
            first = end;
        }
    }
    if (first > 0 || end < size)
        replace_file(records + first, end - first);
    free(records);
    return used;
}

static int open_folder(void)
{
    const char *cache = ob_worker_config_get()->cache.folder;
    char path[PATH_MAX + sizeof "/" OB_ANSWERS_FOLDER];
    if (cache[0] == '\0')
        return -1;
    snprintf(path, sizeof path, "%s/" OB_ANSWERS_FOLDER, cache);
    mkdir(cache, 0700);
    mkdir(path, 0700);
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NOFOLLOW);
}

size_t ob_remembered_open(const ob_device_facts *devices, int count, uint64_t format, uint8_t *answers)
{
    /* An answer holds what the worker said, in the client's terms, so a change to either end starts a new file. */
    uint64_t builds[] = {ob_signatures_digest(), format};
    identity = hash_driver(ob_hash(hash_settings(), builds, sizeof builds));
    if (identity == 0 || folder >= 0 || (folder = open_folder()) < 0)
        return 0;
    for (int i = 0; i < count; i++)
        identity = hash_model(identity, devices[i]);
    snprintf(name, sizeof name, "v%d-%016" PRIx64, OB_REMEMBERED_VERSION, identity);
    if ((file = open_file(name, 0)) < 0) {
        while (remove_oldest()) {
        }
        file = open_file(name, O_CREAT);
    }
    return file >= 0 && futimens(file, NULL) == 0 ? read_answers(answers) : 0;
}

void ob_remembered_forget_all(void)
{
    if (file >= 0)
        unlinkat(folder, name, 0);
}

/* One write, so that sessions can add at once. Whatever goes wrong costs a later session a round trip. */
CUresult ob_serve_obRemember(uint64_t key, const void *answer, size_t size)
{
    struct stat facts;
    if (key == 0 || answer == NULL || size > OB_MAX_REMEMBERED_ANSWER)
        return CUDA_ERROR_INVALID_VALUE;
    if (file < 0 || fstat(file, &facts) != 0 || facts.st_size >= MAX_FILE)
        return CUDA_SUCCESS;
    uint8_t record[OB_MAX_REMEMBERED_ANSWER + 3 * OB_WORD], *at = record;
    ob_put_word(&at, key);
    ob_put_block(&at, answer, size);
    ob_put_word(&at, ob_hash(identity, record, (size_t)(at - record)));
    while (write(file, record, (size_t)(at - record)) < 0 && errno == EINTR) {
    }
    return CUDA_SUCCESS;
}
