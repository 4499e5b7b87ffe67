#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "cli/doctor/findings.h"
#include "cli/options.h"
#include "cli/run.h"
#include "cli/via.h"
#include "job/environment.h"
#include "job/servers.h"
#include "job/shim_folder.h"

static void examine_servers(const char *server_flag, const char *key_file, const char *shim, int *cuda_version)
{
    ob_error error;
    ob_servers servers;
    if (ob_servers_read(server_flag, &servers, &error) != OB_OK) {
        ob_finding(OB_GRADE_FAILED, "server", "%s", ob_error_with_origin(&error).message);
        return;
    }
    bool has_keys = ob_servers_load_keys(key_file, &servers, &error) == OB_OK;
    for (size_t i = 0; i < servers.count; i++) {
        ob_findings_concern(&servers.addresses[i]);
        ob_examine_server(&servers.addresses[i], &servers.keys[i], has_keys ? NULL : &error, shim, cuda_version);
        ob_findings_concern(NULL);
    }
}

static bool start_server(ob_via *via, const char **server_flag, const char **key_file)
{
    ob_error error;
    if (ob_via_start(via, server_flag, key_file, &error) != OB_OK) {
        ob_finding(OB_GRADE_FAILED, "via", "%s", ob_error_with_origin(&error).message);
        return false;
    }
    if (via->is_started)
        ob_finding(via->is_tunnelled ? OB_GRADE_NOTE : OB_GRADE_OK, "via", "%s started a server, which is reached %s",
                   via->target, via->is_tunnelled ? "through the tunnel; a direct connection is faster" : "directly");
    return true;
}

int ob_command_doctor(char **arguments)
{
    const char *server_flag = NULL, *key_file = NULL, *python = NULL, *json = NULL;
    const char *lanes = NULL, *bind = NULL, *paths = NULL, *socket_buffer = NULL, *unencrypted = NULL;
    ob_via via = {0};
    const ob_option options[] = {
        {"--server", "HOST[:PORT]", "as for `outboard run`", &server_flag},
        {"--key-file", "FILE", "likewise", &key_file},
        {"--lanes", "COUNT", "likewise", &lanes},
        {"--bind", "LIST", "likewise", &bind},
        {"--paths", "LIST", "likewise", &paths},
        {"--socket-buffer", "SIZE", "likewise", &socket_buffer},
        {"--unencrypted", NULL, "likewise", &unencrypted},
        OB_VIA_OPTIONS(via),
        {"--python", "PATH", "the interpreter to examine; default: python, or else python3", &python},
        {"--json", NULL, "print one JSON object", &json},
    };
    ob_options_parse(&(ob_usage){"doctor", NULL,
                                 "Checks what `outboard run` needs, and says what to expect and to fix.", options,
                                 OB_COUNT(options)},
                     arguments);
    ob_error error;
    for (size_t i = 0; i < OB_COUNT(options); i++) {
        if (ob_environment_export_link_flag(options[i].name, *options[i].value, &error) != OB_OK)
            return ob_exit_status_for(&error);
    }
    if (unencrypted != NULL)
        setenv(OB_ENV_UNENCRYPTED, unencrypted, 1);

    ob_findings_begin(json != NULL);
    char prefix[PATH_MAX], path[PATH_MAX + sizeof OB_SHIM_FOLDER "/libcuda.so.1"];
    const char *shim = NULL;
    if (ob_find_installation(prefix, &error) == OB_OK) {
        snprintf(path, sizeof path, "%s" OB_SHIM_FOLDER "/libcuda.so.1", prefix);
        shim = path;
        ob_finding(OB_GRADE_OK, "client", "Outboard %s in %s", OB_VERSION_STRING, prefix);
    } else {
        ob_finding(OB_GRADE_FAILED, "client", "%s", error.message);
    }
    int cuda_version = 0;
    if (start_server(&via, &server_flag, &key_file))
        examine_servers(server_flag, key_file, shim, &cuda_version);
    ob_via_stop(&via);
    ob_examine_programs(python, shim, cuda_version);
    return ob_findings_end();
}
