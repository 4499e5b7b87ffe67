#include "cli/serve/succession.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/log.h"
#include "base/quantity.h"
#include "cli/options/options.h"
#include "cli/via/words.h"
#include "link/transports.h"

static ob_succession succession;
static ob_bequest bequest;
static ob_words command, environment, flags, earlier_flags;
static char failure[sizeof(ob_error)] = "its options or settings have a mistake; see the server's log";

/* Those of the predecessor's listeners that serve again. */
static yyjson_val *taken[OB_MAX_LISTENERS + 1];
static size_t taken_count;

static void go_back(void)
{
    if (succession.bequest != NULL)
        ob_bequest_execute(&bequest, ob_bequest_descriptor(bequest.root, "predecessor"), command.list, environment.list,
                           failure);
}

static void open_bequest(const char *descriptor)
{
    uint64_t file;
    ob_error error;
    if (!ob_parse_count(descriptor, INT_MAX, &file) || file <= STDERR_FILENO) {
        ob_log("only a server that restarts sets " OB_ENV_BEQUEST "; see `outboard restart --help`");
        exit(OB_EXIT_USAGE);
    }
    if (ob_bequest_open((int)file, &bequest, &error) != OB_OK)
        exit(ob_exit_status_for(&error));
    succession.bequest = &bequest;
    if (getenv(OB_ENV_RESTART_FAILURE) != NULL) {
        snprintf(failure, sizeof failure, "%s", getenv(OB_ENV_RESTART_FAILURE));
        succession.failure = failure;
    }
    unsetenv(OB_ENV_BEQUEST);
    unsetenv(OB_ENV_RESTART_FAILURE);
}

/* The path by which the first server was started, links and all, since an upgrade may point one elsewhere. */
static void note_program(void)
{
    const char *inherited = yyjson_get_str(yyjson_obj_get(bequest.root, "program"));
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    const char *path = inherited != NULL ? inherited : (const char *)getauxval(AT_EXECFN);
    snprintf(succession.invocation.program, sizeof succession.invocation.program, "%s", path);
    if (inherited != NULL) /* the kernel may have named it after a descriptor */
        prctl(PR_SET_NAME, strrchr(path, '/') != NULL ? strrchr(path, '/') + 1 : path);
}

/* The settings file may be what the successor failed on. */
static char **recall_flags(void)
{
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(bequest.root, "flags"));
    while (yyjson_arr_iter_has_next(&each))
        OB_WORDS_ADD(&earlier_flags, yyjson_get_str(yyjson_arr_iter_next(&each)));
    return earlier_flags.list;
}

static void note_flags(void)
{
    for (const ob_option *each = NULL; (each = ob_option_next("serve", each)) != NULL;) {
        if (*each->value != NULL && each->value_name != NULL)
            ob_words_format(&flags, "%s=%s", each->name, *each->value);
        else if (*each->value != NULL)
            OB_WORDS_ADD(&flags, each->name);
    }
    OB_WORDS_ADD(&flags, "--settings=/dev/null");
}

const ob_succession *ob_succession_begin(char **arguments, bool is_rehearsal)
{
    static char *no_variables[] = {NULL};
    ob_restart_hold_requests();
    const char *descriptor = getenv(OB_ENV_BEQUEST);
    if (descriptor != NULL || is_rehearsal)
        open_bequest(descriptor != NULL ? descriptor : "");
    succession.is_rehearsal = is_rehearsal;
    note_program();
    OB_WORDS_ADD(&command, program_invocation_name, "serve");
    ob_words_extend(&command, (const char *const *)arguments);
    ob_words_extend(&environment, (const char *const *)environ);
    if (environment.list == NULL)
        environment.list = no_variables;
    if (!is_rehearsal && succession.failure == NULL && atexit(go_back) != 0)
        go_back();
    ob_options_parse(&(ob_usage){"serve", NULL, "Lends this machine's GPUs to clients that hold the key."},
                     succession.failure != NULL ? recall_flags() : arguments);
    note_flags();
    succession.invocation.arguments = command.list;
    succession.invocation.environment = environment.list;
    succession.invocation.flags = flags.list;
    return &succession;
}

/* A rehearsal makes no key file, since its server may go on with the old key. */
ob_status ob_succession_load_key(ob_key *key, ob_error *error)
{
    ob_status status = ob_key_locate(ob_flags.key_file, key, error);
    bool keeps_key =
        succession.failure != NULL || (succession.is_rehearsal && key->path[0] != '\0' && access(key->path, F_OK) != 0);
    if (status != OB_OK || (keeps_key && ob_inheritance_owners_key(&bequest, &key->secret)))
        return status;
    return ob_key_load_or_create(ob_flags.key_file, key, error);
}

static bool is_taken(const yyjson_val *listener)
{
    for (size_t i = 0; i < taken_count; i++) {
        if (taken[i] == listener)
            return true;
    }
    return false;
}

ob_status ob_succession_listen(const char *list, ob_address *address, const ob_link_settings *settings, int *socket,
                               ob_error *error)
{
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(bequest.root, list));
    for (yyjson_val *listener; (listener = yyjson_arr_iter_next(&each)) != NULL;) {
        ob_address earlier;
        if (is_taken(listener) || !ob_bequest_get_address(listener, &earlier) || earlier.scheme != address->scheme ||
            strcmp(earlier.host, address->host) != 0 || (address->port != 0 && earlier.port != address->port))
            continue;
        if ((*socket = ob_bequest_copy_descriptor(listener, "socket")) < 0)
            return ob_error_set(error, OB_SYSTEM, "out of descriptors; raise this process's limits");
        taken[taken_count++] = listener;
        *address = earlier;
        return OB_OK;
    }
    return ob_transport_for(address->scheme)->listen(address, settings, socket, error);
}

void ob_succession_leave(const ob_listeners *listeners, const ob_error *error)
{
    for (size_t i = 0; i < listeners->count && listeners->sockets[i] > STDERR_FILENO; i++) {
        close(listeners->sockets[i]);
        ob_transport_clean_up(&listeners->addresses[i]); /* which spares one that the bequest keeps open */
    }
    if (error != NULL)
        snprintf(failure, sizeof failure, "%s", ob_error_with_origin(error).message);
    if (!succession.is_rehearsal && succession.failure == NULL)
        go_back();
    ob_log("%s", error != NULL ? failure : OB_REHEARSAL_PASSED);
    _exit(error != NULL ? EXIT_FAILURE : EXIT_SUCCESS);
}

void ob_succession_complete(ob_supervisor *supervisor)
{
    if (succession.bequest == NULL)
        return;
    succession.bequest = NULL;
    ob_address dropped[OB_MAX_LISTENERS];
    size_t count = 0;
    yyjson_arr_iter each = yyjson_arr_iter_with(yyjson_obj_get(bequest.root, "listeners"));
    for (yyjson_val *listener; count < OB_COUNT(dropped) && (listener = yyjson_arr_iter_next(&each)) != NULL;)
        count += !is_taken(listener) && ob_bequest_get_address(listener, &dropped[count]);
    ob_supervisor_take_over(supervisor, succession.failure);
    ob_bequest_close(&bequest, true);
    while (count-- > 0)
        ob_transport_clean_up(&dropped[count]);
}
