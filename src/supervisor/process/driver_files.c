#include "supervisor/process/driver_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/compiler.h"
#include "job/environment.h"

#define CLUSTERS_FOLDER "/usr/local/nvidia" /* as on Google Kubernetes Engine */
#define SELF "/proc/self/exe"
#define NVML "libnvidia-ml.so.1"

typedef struct handshake {
    ob_file_visitor *visit;
    void *context;
} handshake;

typedef struct folder_name {
    char text[PATH_MAX];
} folder_name;

static void put_last(const char *variable, const char *folder, const char *when_unset)
{
    const char *set = ob_environment_get(variable), *rest = set != NULL ? set : when_unset;
    char *value;
    if (strstr(rest, folder) == NULL && asprintf(&value, "%s%s%s", rest, rest[0] != '\0' ? ":" : "", folder) >= 0) {
        setenv(variable, value, 1);
        free(value);
    }
}

/* Loading the driver by its path would not do: it opens its compilers by name. */
void ob_driver_files_extend_search(const char *driver)
{
    bool may_be_meant =
        strchr(driver, '/') == NULL || strncmp(driver, CLUSTERS_FOLDER "/", sizeof CLUSTERS_FOLDER) == 0;
    if (may_be_meant && access(CLUSTERS_FOLDER "/lib64/libcuda.so.1", R_OK) == 0) {
        put_last("LD_LIBRARY_PATH", CLUSTERS_FOLDER "/lib64", "");
        put_last("PATH", CLUSTERS_FOLDER "/bin", "/bin:/usr/bin");
    }
}

static bool is_drivers_library(const char *name)
{
    return fnmatch("libcuda*.so*", name, 0) == 0 || fnmatch("libnv*.so*", name, 0) == 0 ||
           fnmatch("libcupti.so*", name, 0) == 0;
}

static void visit_in(const handshake *to, const char *folder, const char *name)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path)
        to->visit(to->context, path);
}

/* Never the whole folder, which may be the user's home. */
static void visit_libraries_in(const handshake *to, const char *folder)
{
    DIR *listing = opendir(folder);
    if (listing == NULL)
        return;
    for (const struct dirent *each; (each = readdir(listing)) != NULL;) {
        if (is_drivers_library(each->d_name))
            visit_in(to, folder, each->d_name);
    }
    closedir(listing);
}

static void visit_smi_in(const handshake *to, const char *folder)
{
    visit_in(to, folder, "nvidia-smi");
}

static void visit_search_path(const handshake *to, const char *variable, void (*visit)(const handshake *, const char *))
{
    const char *set = ob_environment_get(variable);
    char *copy = set != NULL ? strdup(set) : NULL;
    for (char *rest = copy, *folder; (folder = strsep(&rest, ":")) != NULL;)
        visit(to, folder[0] != '\0' ? folder : ".");
    free(copy);
}

/* With its last slash; empty for a bare name. */
static folder_name folder_of(const char *path)
{
    folder_name folder;
    const char *slash = strrchr(path, '/');
    snprintf(folder.text, sizeof folder.text, "%.*s", slash != NULL ? (int)(slash + 1 - path) : 0, path);
    return folder;
}

/* The loader lists the files that it would load, and runs none of them. The caller has one thread. */
static _Noreturn void become_tracer(const char *driver, int output)
{
    const char *preloaded = getenv("LD_PRELOAD");
    char *libraries;
    if (asprintf(&libraries, "%s %s %s" NVML, preloaded != NULL ? preloaded : "", driver, folder_of(driver).text) >=
            0 &&
        setenv("LD_PRELOAD", libraries, 1) == 0 && setenv("LD_TRACE_LOADED_OBJECTS", "1", 1) == 0 &&
        dup2(output, STDOUT_FILENO) >= 0 && dup2(open("/dev/null", O_WRONLY), STDERR_FILENO) >= 0)
        execl(SELF, "outboard", "--version", NULL);
    _exit(EXIT_FAILURE);
}

/* A line is "NAME => PATH (ADDRESS)" or "PATH (ADDRESS)". */
static void visit_traced(const handshake *to, char *line)
{
    char *arrow = strstr(line, " => "), *path = arrow != NULL ? arrow + strlen(" => ") : line + strspn(line, "\t ");
    char *end = strrchr(path, '(');
    if (end == NULL || end == path)
        return;
    end[-1] = '\0';
    to->visit(to->context, path);
    if (is_drivers_library(basename(path)))
        visit_libraries_in(to, folder_of(path).text);
}

/* Only the loader knows what its cache and each library's run path lead to. */
static void visit_linked(const handshake *to, const char *driver)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return;
    pid_t tracer = fork();
    if (tracer == 0)
        become_tracer(driver, ends[1]);
    close(ends[1]);
    FILE *listing = fdopen(ends[0], "r");
    for (char line[2 * PATH_MAX]; listing != NULL && fgets(line, sizeof line, listing) != NULL;)
        visit_traced(to, line);
    if (listing != NULL)
        fclose(listing);
    else
        close(ends[0]);
    if (tracer > 0)
        waitpid(tracer, NULL, 0);
}

void ob_driver_files_visit(const char *driver, ob_file_visitor *visit, void *context)
{
    const handshake to = {visit, context};
    visit(context, SELF);
    visit_linked(&to, driver);
    if (strchr(driver, '/') != NULL) { /* which the loader cannot be asked about if it has a space or a colon */
        visit(context, driver);
        visit_libraries_in(&to, folder_of(driver).text);
    }
    visit_search_path(&to, "LD_LIBRARY_PATH", visit_libraries_in);
    visit_search_path(&to, "PATH", visit_smi_in);
}
