#include "router/shims.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "base/reserve.h"
#include "base/table.h"
#include "router/lane.h"

int ob_server_count;
ob_shim ob_shims[OB_MAX_SERVERS];
const ob_seat *ob_seats[OB_MAX_SERVERS];
ob_address_text ob_server_names[OB_MAX_SERVERS];

static char shim_path[PATH_MAX + sizeof "/../libcuda.so.1"];

/* At once, because the router's own path may be relative, and the program may change its folder. */
__attribute__((constructor)) static void find_shim(void)
{
    Dl_info self;
    char path[PATH_MAX];
    if (dladdr(shim_path, &self) != 0 && realpath(self.dli_fname, path) != NULL)
        snprintf(shim_path, sizeof shim_path, "%.*s/../libcuda.so.1", (int)(strrchr(path, '/') - path), path);
}

/* The loader maps a file only once, so each further copy needs a file of its own. It also takes a name that it has seen
 * for the same library, so the file stays open and its number is never used again. */
static void *open_copy(ob_error *error)
{
    int original = open(shim_path, O_RDONLY | O_CLOEXEC);
    int copy = original >= 0 ? ob_fd_above_stdio(memfd_create("outboard-libcuda", MFD_CLOEXEC)) : -1;
    ssize_t sent = copy >= 0 ? 1 : -1;
    while (sent > 0 || (sent < 0 && copy >= 0 && errno == EINTR))
        sent = sendfile(copy, original, NULL, INT32_MAX);
    if (sent < 0)
        ob_error_set(error, OB_SYSTEM, "cannot copy %.300s (%s); build or install Outboard again", shim_path,
                     strerror(errno));
    if (original >= 0)
        close(original);
    char name[32];
    snprintf(name, sizeof name, "/proc/self/fd/%d", copy);
    return sent == 0 ? dlopen(name, RTLD_NOW | RTLD_LOCAL) : NULL;
}

static ob_status load_shim(size_t server, ob_error *error)
{
    error->status = OB_OK;
    void *library = server == 0 ? dlopen(shim_path, RTLD_NOW | RTLD_LOCAL) : open_copy(error);
    __typeof__(outboard_take_seat) *take_seat = library != NULL ? dlsym(library, "outboard_take_seat") : NULL;
    bool is_whole = take_seat != NULL;
    for (size_t i = 0; is_whole && i < OB_SHIM_SYMBOLS; i++) {
        void *function = dlsym(library, ob_symbols[i].name);
        memcpy((char *)&ob_shims[server] + i * sizeof function, &function, sizeof function);
        is_whole = function != NULL;
    }
    if (error->status != OB_OK)
        return error->status;
    if (!is_whole)
        return ob_error_set(error, OB_SYSTEM, "cannot load the client for %s (%.300s); install Outboard again",
                            ob_server_names[server].text, dlerror());
    if ((ob_seats[server] = take_seat(server)) == NULL)
        return ob_error_set(error, OB_NO_MEMORY,
                            "several servers need the addresses from 64 to 80 TiB, which this process %s; use one",
                            ob_address_space_end() > OB_FIRST_WINDOW ? "uses itself" : "does not have");
    /* The router's own memory lies there. This fails if the shim has reserved its whole window. */
    ob_reserve_addresses(OB_FIRST_WINDOW + server * OB_WINDOW_SIZE + OB_STAGING_OFFSET,
                         OB_HOST_ZONE - OB_STAGING_OFFSET, MAP_FIXED_NOREPLACE);
    return OB_OK;
}

static void load_all(void)
{
    static ob_servers servers;
    ob_error error;
    ob_status status = ob_servers_read(NULL, &servers, &error);
    for (size_t i = 0; status == OB_OK && i < servers.count; i++) {
        ob_server_names[i] = ob_address_format(&servers.addresses[i]);
        status = load_shim(i, &error);
    }
    if (status != OB_OK) {
        ob_log("%s", error.message);
        return;
    }
    ob_server_count = (int)servers.count;
}

bool ob_router_load(void)
{
    static pthread_once_t loaded = PTHREAD_ONCE_INIT;
    pthread_once(&loaded, load_all);
    return ob_server_count > 0;
}

static CUresult refuse_once(const char *what, const char *when)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static ob_table said;
    uint64_t key = ob_hash(0, what, strlen(what));
    pthread_mutex_lock(&lock);
    if (ob_table_get(&said, key) == NULL) {
        ob_table_put(&said, key, &said);
        ob_log("%s is not supported %s", what, when);
    }
    pthread_mutex_unlock(&lock);
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult ob_router_refuse(const char *what)
{
    return refuse_once(what, "with several servers");
}

CUresult ob_router_refuse_mix(const char *what)
{
    return refuse_once(what, "between the GPUs of two servers");
}
