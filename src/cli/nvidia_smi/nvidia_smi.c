/* What the supplied `nvidia-smi` runs: the server's, with its output and exit status brought here. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/log.h"
#include "cli/nvidia_smi/nvidia_smi.h"
#include "cli/nvidia_smi/pids.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "job/dial.h"
#include "job/servers.h"
#include "protocol/smi.h"

static ob_status encode(char **arguments, char *message, size_t *size, ob_error *error)
{
    message[0] = isatty(STDOUT_FILENO) ? OB_SMI_RUN_ON_TERMINAL : OB_SMI_RUN;
    for (*size = 1; *arguments != NULL; arguments++) {
        size_t length = strlen(*arguments) + 1;
        if (length > OB_SMI_MAX_MESSAGE - *size)
            return ob_error_set(error, OB_INVALID, "nvidia-smi's arguments exceed %d bytes; give fewer",
                                OB_SMI_MAX_MESSAGE);
        memcpy(message + *size, *arguments, length);
        *size += length;
    }
    return OB_OK;
}

static int complain_of_output(void)
{
    ob_log("cannot write nvidia-smi's output (%s); send it elsewhere", strerror(errno));
    return EXIT_FAILURE;
}

static int relay(ob_link *link, const ob_address *server, ob_smi_pids *pids, FILE *output)
{
    char message[OB_SMI_MAX_MESSAGE];
    size_t size;
    while (ob_link_receive(link, message, sizeof message, &size) == OB_OK && size > 1) {
        if (message[0] == OB_SMI_EXIT)
            return (unsigned char)message[1];
        if (message[0] == OB_SMI_PROBLEM)
            ob_log("%.*s", (int)size - 1, message + 1);
        else if (message[0] == OB_SMI_STDOUT ? !ob_smi_pids_write(pids, message + 1, size - 1, output)
                                             : !ob_fd_write(STDERR_FILENO, message + 1, size - 1))
            return complain_of_output();
    }
    ob_log("lost the server at %s (%s); check that `outboard serve` is still running there",
           ob_address_format(server).text, ob_link_failure(link));
    return EXIT_FAILURE;
}

int ob_smi_run(size_t server, char **arguments, FILE *output)
{
    char request[OB_SMI_MAX_MESSAGE];
    size_t size;
    ob_error error;
    ob_link *link;
    ob_pass pass;
    ob_servers_choose(server);
    if (encode(arguments, request, &size, &error) != OB_OK ||
        ob_dial_from_environment(OB_REQUEST_SMI, &link, &pass, &error) != OB_OK)
        return ob_exit_status_for(&error);
    ob_link_send(link, &(struct iovec){request, size}, 1); /* a failure shows in the first receive */
    output = output != NULL ? output : stdout;
    ob_smi_pids pids = ob_smi_pids_start(server, arguments);
    int exit_status = relay(link, &pass.server, &pids, output);
    if (!ob_smi_pids_finish(&pids, output) && exit_status == EXIT_SUCCESS)
        exit_status = complain_of_output();
    ob_link_close(link);
    return exit_status;
}

int ob_command_nvidia_smi(char **arguments)
{
    ob_servers servers;
    ob_error error;
    if (ob_servers_of_process(&servers, &error) != OB_OK)
        return ob_exit_status_for(&error);
    return servers.count == 1 ? ob_smi_run(0, arguments, NULL) : ob_smi_run_on_several(&servers, arguments);
}
