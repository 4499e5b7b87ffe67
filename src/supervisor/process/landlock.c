/* The files that a worker may open. Landlock can only allow, so to hide a path inside an allowed folder, every other
 * entry of each folder above it is allowed. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "supervisor/process/confine.h"
#include "supervisor/process/driver_files.h"

/* From the kernel's linux/landlock.h, which the systems that we build on may be too old to have. */
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446, ASK_VERSION = 1, RULE_PATH_BENEATH = 1 };
enum {
    EXECUTE = 1 << 0,
    WRITE_FILE = 1 << 1,
    READ_FILE = 1 << 2,
    READ_DIR = 1 << 3,
    MAKE_BLOCK = 1 << 11,
    FIRST_VERSIONS_RIGHTS = (1 << 13) - 1,
    REFER = 1 << 13,    /* since version 2 */
    TRUNCATE = 1 << 14, /* since version 3 */
    READING = EXECUTE | READ_FILE | READ_DIR,
    FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE,
    SCOPE_SIGNAL = 1 << 1, /* since version 6 */
};

#define EVERYTHING (~(uint64_t)MAKE_BLOCK)
#define TEST_VARIABLES "OUTBOARD_TEST_"

/* Programs and libraries, on the usual systems, WSL, NixOS and Guix, and where NVIDIA's GPU Operator puts the driver;
 * and the settings of the loader, the C library, the driver and rdma-core. The rest of /etc has root's secrets. */
// clang-format off
static const char *const readable[] = {
    "/usr", "/lib", "/lib64", "/bin", "/sbin", "/nix/store", "/gnu/store", "/sys", "/run/nvidia*",
    "/etc/ld.so.*", "/etc/localtime", "/etc/nsswitch.conf", "/etc/passwd", "/etc/group", "/etc/os-release",
    "/etc/nv[i_]*", "/etc/libibverbs.d", "/etc/libnl*",
};
// clang-format on

typedef struct ruleset_attributes {
    uint64_t files, network, scoped;
} ruleset_attributes;

typedef struct __attribute__((packed)) path_rule {
    uint64_t rights;
    int32_t fd;
} path_rule;

typedef struct ruleset {
    int fd;
    uint64_t handled;
    const ob_path_list *hidden;
} ruleset;

typedef enum standing { ELSEWHERE, ABOVE_HIDDEN, HIDDEN } standing;

int ob_landlock_version(void)
{
    long version = syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
    return version > 0 ? (int)version : 0;
}

static bool is_within(const char *path, const char *folder)
{
    size_t length = strcmp(folder, "/") == 0 ? 0 : strlen(folder);
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

/* Such as an editor's "key~" or ".key.swp", or a draft that is about to be renamed. */
static bool may_be_copy(const char *path, const char *hidden)
{
    const char *name = strrchr(path, '/') + 1, *hidden_name = strrchr(hidden, '/') + 1;
    return name - path == hidden_name - hidden && strncmp(path, hidden, (size_t)(name - path)) == 0 &&
           strncmp(name + strspn(name, ".#"), hidden_name, strlen(hidden_name)) == 0;
}

static standing judge(const ob_path_list *hidden, const char *path, bool is_file)
{
    standing found = ELSEWHERE;
    for (const char *each = hidden->paths; *each != '\0'; each += strlen(each) + 1) {
        if (is_within(path, each) || (is_file && may_be_copy(path, each)))
            return HIDDEN;
        if (is_within(each, path))
            found = ABOVE_HIDDEN;
    }
    return found;
}

/* What cannot be opened or named in a rule stays denied. A link needs no rule: its target gets one of its own. */
static void allow(const ruleset *rules, const char *path, uint64_t rights, bool even_hidden)
{
    struct stat entry;
    int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return;
    standing found = HIDDEN;
    if (fstat(fd, &entry) == 0 && !S_ISLNK(entry.st_mode))
        found = even_hidden ? ELSEWHERE : judge(rules->hidden, path, S_ISREG(entry.st_mode));
    if (found == ELSEWHERE) {
        path_rule rule = {rights & rules->handled & (S_ISDIR(entry.st_mode) ? UINT64_MAX : FILE_RIGHTS), fd};
        syscall(ADD_RULE, rules->fd, RULE_PATH_BENEATH, &rule, 0);
    }
    close(fd);

    DIR *folder = found == ABOVE_HIDDEN ? opendir(path) : NULL;
    for (const struct dirent *each; folder != NULL && (each = readdir(folder)) != NULL;) {
        char inner[PATH_MAX];
        if (strcmp(each->d_name, ".") != 0 && strcmp(each->d_name, "..") != 0 &&
            snprintf(inner, sizeof inner, "%s/%s", path[1] == '\0' ? "" : path, each->d_name) < (int)sizeof inner)
            allow(rules, inner, rights, false);
    }
    if (folder != NULL)
        closedir(folder);
}

static void allow_target(const ruleset *rules, const char *path, uint64_t rights)
{
    char real[PATH_MAX];
    if (path != NULL && realpath(path, real) != NULL)
        allow(rules, real, rights, false);
}

/* By its descriptor, since this program's own file may have been replaced. */
static void allow_program(void *rules, const char *path)
{
    struct stat entry;
    int fd = open(path, O_PATH | O_CLOEXEC);
    if (fd < 0)
        return;
    if (fstat(fd, &entry) == 0 && S_ISREG(entry.st_mode))
        syscall(ADD_RULE, ((const ruleset *)rules)->fd, RULE_PATH_BENEATH, &(path_rule){EXECUTE | READ_FILE, fd}, 0);
    close(fd);
}

/* A home may lie inside one of these folders, as under /usr/home. */
static bool allow_system(ruleset rules)
{
    ob_path_list hidden = *rules.hidden;
    rules.hidden = &hidden;
    char home[PATH_MAX];
    bool has_home = getenv("HOME") != NULL && realpath(getenv("HOME"), home) != NULL;
    for (size_t i = 0; i < OB_COUNT(readable); i++) {
        glob_t found = {0};
        bool is_home_inside = has_home && is_within(home, readable[i]) && strcmp(home, readable[i]) != 0;
        if ((is_home_inside && ob_path_list_add(&hidden, home, NULL) != OB_OK) ||
            glob(readable[i], GLOB_NOSORT, NULL, &found) == GLOB_NOSPACE)
            return false;
        for (size_t match = 0; match < found.gl_pathc; match++)
            allow_target(&rules, found.gl_pathv[match], READING);
        globfree(&found);
    }
    return true;
}

/* Devices may be made later, so all of /dev is open. But /dev/shm is not to be listed: see jit_cache.c. */
static void allow_devices(const ruleset *rules)
{
    glob_t found = {0};
    allow_target(rules, "/dev", EVERYTHING & ~(uint64_t)READ_DIR);
    allow_target(rules, "/dev/shm", EVERYTHING & ~(uint64_t)READ_DIR); /* it may be a link */
    glob("/dev/nvidia*", GLOB_NOSORT | GLOB_ONLYDIR, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++)
        allow_target(rules, found.gl_pathv[i], READ_DIR);
    globfree(&found);
    allow_target(rules, "/dev/dri", READ_DIR);
}

/* The test driver and its kin are told of their files in this way. */
static void allow_test_files(const ruleset *rules)
{
    for (char **entry = environ; *entry != NULL; entry++) {
        const char *value = strchr(*entry, '=');
        if (strncmp(*entry, TEST_VARIABLES, strlen(TEST_VARIABLES)) == 0 && value != NULL && value[1] == '/')
            allow_target(rules, value + 1, EVERYTHING);
    }
}

bool ob_landlock_enter(const ob_worker_config *config)
{
    int version = ob_landlock_version();
    ruleset_attributes attributes = {.files = FIRST_VERSIONS_RIGHTS | (version >= 2 ? REFER : 0) |
                                              (version >= 3 ? TRUNCATE : 0),
                                     .scoped = version >= 6 ? SCOPE_SIGNAL : 0};
    ruleset rules = {(int)syscall(CREATE_RULESET, &attributes, sizeof attributes, 0), attributes.files,
                     &config->hidden};
    if (rules.fd < 0)
        return false;

    const char *mps = getenv("CUDA_MPS_PIPE_DIRECTORY");
    allow_devices(&rules);
    allow_target(&rules, "/proc", EVERYTHING); /* the driver names its threads there */
    allow_target(&rules, mps != NULL ? mps : "/tmp/nvidia-mps", EVERYTHING);
    allow_test_files(&rules);
    ob_driver_files_visit(config->driver, allow_program, &rules);
    allow_program(&rules, config->cupti);
    for (const char *each = config->own.paths; *each != '\0'; each += strlen(each) + 1)
        allow(&rules, each, EVERYTHING, true);

    bool entered = allow_system(rules) && syscall(RESTRICT_SELF, rules.fd, 0) == 0;
    int cause = errno;
    close(rules.fd);
    errno = cause;
    return entered;
}
