/* `outboard serve`: listens, starts the supervisor, and prints the command for the client. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "cli/serve/configure.h"
#include "cli/system/output_file.h"
#include "job/environment.h"
#include "link/transports.h"
#include "supervisor/process/own_shims.h"
#include "supervisor/supervisor.h"

#define SAFE_IN_A_SHELL "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,:/@"

/* Otherwise a socket could become a worker's stderr. */
static void open_missing_stdio(void)
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO) {
    }
    if (fd >= 0)
        close(fd);
}

/* A file in the current folder is meant as a path, though `dlopen` would search for a name without a slash. */
static ob_status choose_driver(const char *flag, char *path, ob_error *error)
{
    if (flag == NULL || (strchr(flag, '/') == NULL && access(flag, F_OK) != 0)) {
        snprintf(path, PATH_MAX, "%s", flag != NULL ? flag : "libcuda.so.1");
        return OB_OK;
    }
    if (ob_own_shims_include(flag))
        return ob_error_set(error, OB_INVALID, "%.300s is Outboard's own client; give --driver NVIDIA's libcuda.so.1",
                            flag);
    snprintf(path, PATH_MAX, "%s%s", strchr(flag, '/') == NULL ? "./" : "", flag);
    return OB_OK;
}

static void print_for_shell(const char *word)
{
    if (word[strspn(word, SAFE_IN_A_SHELL)] == '\0') {
        fputs(word, stdout);
        return;
    }
    putchar('\'');
    for (; *word != '\0'; word++) {
        if (*word == '\'')
            fputs("'\\''", stdout);
        else
            putchar(*word);
    }
    putchar('\'');
}

static bool is_every_interface(const char *host)
{
    return host[0] == '\0' || strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0;
}

/* The key itself is shown only on a terminal: anything else may be a log that others read. */
static void print_client_command(ob_address address, const ob_key *key)
{
    if (is_every_interface(address.host))
        gethostname(address.host, sizeof address.host - 1);
    char key_path[PATH_MAX];
    bool show_key = isatty(STDOUT_FILENO);
    bool show_path = !show_key && realpath(key->path, key_path) != NULL;
    ob_log("on the client, %srun:", show_key    ? ""
                                    : show_path ? "with a copy of the key file, "
                                                : "with the same " OB_ENV_KEY ", ");
    if (show_key)
        printf(OB_ENV_KEY "=%s ", ob_key_format(&key->secret).text);
    fputs("outboard run --server ", stdout);
    print_for_shell(ob_address_format(&address).text);
    if (address.scheme == OB_SCHEME_RDMA)
        fputs(" --unencrypted", stdout);
    if (show_path) {
        fputs(" --key-file ", stdout);
        print_for_shell(key_path);
    }
    puts(" -- nvidia-smi");
    fflush(stdout);
}

static void announce(const ob_address *address, const ob_key *key, bool is_successor)
{
    ob_key_warn_if_exposed(key->path);
    ob_log("listening on %s%s, with the %skey in %s", address->host[0] == '\0' ? "*" : "",
           ob_address_format(address).text, key->is_new ? "new " : "", ob_key_origin(key));
    if (!is_successor || key->is_new) /* whoever read our stdout may have stopped */
        print_client_command(*address, key);
}

/* `flag` is a list, or null for the default. */
static ob_status parse_listeners(const char *flag, ob_listeners *listeners, ob_error *error)
{
    listeners->count = flag != NULL ? ob_list_length(flag) : 1;
    if (listeners->count > OB_MAX_LISTENERS)
        return ob_error_set(error, OB_INVALID, "--listen has more than %d addresses; give fewer", OB_MAX_LISTENERS);
    if (listeners->count == 1)
        return ob_environment_listener(flag, listeners->addresses, error);
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < listeners->count; i++) {
        char entry[OB_MAX_SETTING];
        ob_list_pick(flag, i, entry);
        status = ob_environment_listener(entry, &listeners->addresses[i], error);
    }
    return status;
}

static ob_status parse_link_settings(ob_link_settings *settings, ob_error *error)
{
    const struct {
        const char *name, *value;
    } flags[] = {{"--grace", ob_flags.grace},
                 {"--lanes", ob_flags.lanes},
                 {"--socket-buffer", ob_flags.socket_buffer},
                 {"--cpus", ob_flags.cpus}};
    *settings = (ob_link_settings){.unencrypted = ob_flags.unencrypted != NULL};
    ob_status status = OB_OK;
    for (size_t i = 0; status == OB_OK && i < OB_COUNT(flags); i++) {
        if (flags[i].value != NULL)
            status =
                ob_link_settings_parse(settings, flags[i].name + strlen("--"), flags[i].value, flags[i].name, error);
    }
    return status;
}

static ob_status open_listeners(ob_listeners *listeners, const ob_link_settings *settings, ob_error *error)
{
    for (size_t i = 0; i < listeners->count; i++) {
        ob_address *each = &listeners->addresses[i];
        if (settings->unencrypted && ob_transport_for(each->scheme)->needs_tls)
            return ob_error_set(error, OB_INVALID, "--unencrypted is only for rdma:// addresses; serve %s without it",
                                ob_address_format(each).text);
        if (ob_succession_listen("listeners", each, settings, &listeners->sockets[i], error) != OB_OK)
            return error->status;
    }
    return OB_OK;
}

static ob_status serve(const ob_listeners *listeners, const ob_link_settings *settings, const ob_key *key,
                       const char *driver, ob_serve_setup *setup, ob_error *error)
{
    ob_supervisor *supervisor = ob_supervisor_new(listeners, settings, &key->secret, driver);
    if (supervisor == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory or descriptors; raise this process's limits");
    const ob_address *address = listeners->addresses;
    ob_status status = ob_serve_setup_apply(setup, key, supervisor, error);
    bool is_successor = setup->parsed.bequest != NULL;
    if (is_successor && (status != OB_OK || setup->parsed.is_rehearsal))
        ob_succession_leave(listeners, status != OB_OK ? error : NULL);
    for (size_t i = 1; status == OB_OK && i < listeners->count; i++)
        ob_log("also listening on %s", ob_address_format(&address[i]).text);
    if (status == OB_OK)
        announce(address, key, is_successor);

    const char *port_file = ob_flags.port_file;
    char port[sizeof "65535\n"];
    snprintf(port, sizeof port, "%u\n", address->port);
    if (status == OB_OK && port_file != NULL)
        status = ob_output_file_write(port_file, port, error);
    if (is_successor && status != OB_OK) {
        ob_log("warning: %s", error->message);
        status = OB_OK;
    }
    if (status == OB_OK) {
        ob_succession_complete(supervisor);
        ob_supervisor_run(supervisor);
        if (port_file != NULL)
            ob_output_file_remove(port_file);
    }
    if (!ob_supervisor_free(supervisor) && status == OB_OK)
        status = ob_error_set(error, OB_SYSTEM, "stopped without saving all of the tensor store; see the lines above");
    for (size_t i = 0; i < listeners->count; i++)
        ob_transport_clean_up(&address[i]);
    return status;
}

static int start(const ob_succession *succession)
{
    open_missing_stdio();

    ob_error error;
    ob_listeners listeners = {0};
    ob_link_settings settings;
    ob_serve_setup setup = {0};
    ob_key key;
    char driver[PATH_MAX];
    ob_status status = parse_link_settings(&settings, &error);
    if (ob_serve_setup_parse(&setup, succession, settings.grace, &error) != OB_OK || status != OB_OK ||
        parse_listeners(ob_flags.listen, &listeners, &error) != OB_OK ||
        choose_driver(ob_flags.driver, driver, &error) != OB_OK || ob_succession_load_key(&key, &error) != OB_OK ||
        (ob_flags.port_file != NULL && succession->failure == NULL &&
         ob_output_file_check(ob_flags.port_file, &key, &error) != OB_OK) ||
        open_listeners(&listeners, &settings, &error) != OB_OK ||
        serve(&listeners, &settings, &key, driver, &setup, &error) != OB_OK) {
        if (succession->bequest != NULL)
            ob_succession_leave(&listeners, &error);
        return ob_exit_status_for(&error);
    }
    return EXIT_SUCCESS;
}

int ob_command_serve(char **arguments)
{
    return start(ob_succession_begin(arguments, false));
}

int ob_command_rehearse(char **arguments)
{
    return start(ob_succession_begin(arguments, true));
}
