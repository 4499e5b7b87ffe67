#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/output_file.h"
#include "link/tcp.h"
#include "protocol/environment.h"
#include "server/supervisor/own_shims.h"
#include "server/supervisor/supervisor.h"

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
    if (show_path) {
        fputs(" --key-file ", stdout);
        print_for_shell(key_path);
    }
    puts(" -- nvidia-smi");
    fflush(stdout);
}

static void announce(const ob_address *address, const ob_key *key)
{
    struct stat file;
    if (stat(key->path, &file) == 0 && S_ISREG(file.st_mode) && (file.st_mode & S_IROTH) != 0)
        ob_log("warning: every user can read %s, and so run code as you; `chmod 600` it", key->path);
    ob_log("listening on %s%s, with the %skey in %s", address->host[0] == '\0' ? "*" : "",
           ob_address_format(address).text, key->is_new ? "new " : "", ob_key_origin(key));
    print_client_command(*address, key);
}

static ob_status serve(ob_address *address, const ob_key *key, const char *driver, const char *port_file,
                       ob_error *error)
{
    int listener;
    if (ob_tcp_listen(address, &listener, error) != OB_OK)
        return error->status;
    ob_supervisor *supervisor = ob_supervisor_new(listener, &key->secret, driver);
    if (supervisor == NULL)
        return ob_error_set(error, OB_NO_MEMORY, "out of memory or descriptors; raise this process's limits");
    announce(address, key);

    char port[sizeof "65535\n"];
    snprintf(port, sizeof port, "%u\n", address->port);
    ob_status status = port_file != NULL ? ob_output_file_write(port_file, port, error) : OB_OK;
    if (status == OB_OK) {
        ob_supervisor_run(supervisor);
        if (port_file != NULL)
            ob_output_file_remove(port_file);
    }
    ob_supervisor_free(supervisor);
    return status;
}

int ob_command_serve(char **arguments)
{
    const char *listen = NULL, *port_file = NULL, *key_file = NULL, *driver_flag = NULL;
    const ob_option options[] = {
        {"--listen", "HOST:PORT", "default: every interface, port 14833; port 0 picks a free one", &listen},
        {"--port-file", "FILE", "write the port there once clients can connect", &port_file},
        {"--key-file", "FILE", "made if missing; default: ~/.config/outboard/key", &key_file},
        {"--driver", "PATH", "the CUDA driver to load; default: libcuda.so.1", &driver_flag},
    };
    ob_options_parse(&(ob_usage){"serve", NULL, "Lends this machine's GPUs to clients that hold the key.", options,
                                 OB_COUNT(options)},
                     arguments);
    open_missing_stdio();

    ob_error error;
    ob_address address;
    ob_key key;
    char driver[PATH_MAX];
    if (ob_environment_listener(listen, &address, &error) != OB_OK ||
        choose_driver(driver_flag, driver, &error) != OB_OK || ob_key_load_or_create(key_file, &key, &error) != OB_OK ||
        (port_file != NULL && ob_output_file_check(port_file, &key, &error) != OB_OK) ||
        serve(&address, &key, driver, port_file, &error) != OB_OK)
        return ob_exit_status_for(&error);
    return EXIT_SUCCESS;
}
