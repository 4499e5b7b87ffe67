/* The ssh backend of `--via`. */
#include <stdio.h>
#include <string.h>

#include "cli/via/backend.h"

#define USER_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-+@"

/* ssh keeps the first value of each option. What suits only a login is turned off, as scp does. It may use the user's
 * shared connection, but must not become one, for that would outlive the job. */
static void add_options(const ob_plan *plan, ob_words *command)
{
    if (plan->user[0] != '\0')
        OB_WORDS_ADD(command, "-l", plan->user);
    if (plan->host.port != 0)
        ob_words_format(command, "-p%u", plan->host.port);
    OB_WORDS_JOIN(command, &plan->options);
    OB_WORDS_ADD(command, "-T", "-a", "-x", "-oControlMaster=no", "-oRemoteCommand=none", "-oClearAllForwardings=yes",
                 "-oPermitLocalCommand=no", "--", plan->host.host);
}

static void make_command(const ob_plan *plan, const char *script, bool is_redial, ob_words *command)
{
    OB_WORDS_ADD(command, "ssh");
    if (is_redial) /* the terminal is the program's by now */
        OB_WORDS_ADD(command, "-oBatchMode=yes", "-oConnectTimeout=10");
    add_options(plan, command);
    ob_words_format(command, "exec sh -c '%s'", script);
}

/* The user's configuration says what the name stands for. Behind a proxy, that name is not for this machine to dial. */
static ob_status find_direct_host(ob_plan *plan, ob_error *error)
{
    static char configuration[32 << 10];
    ob_words command = {0};
    OB_WORDS_ADD(&command, "ssh", "-G");
    add_options(plan, &command);
    if (ob_words_run(&command, "", configuration, sizeof configuration, error) != OB_OK)
        return error->status;
    const char *line = strstr(configuration, "\nhostname ");
    plan->wants_direct = ob_flags.via_tunnel == NULL && strstr(configuration, "\nproxyjump ") == NULL &&
                         strstr(configuration, "\nproxycommand ") == NULL && line != NULL &&
                         sscanf(line, " hostname %255s", plan->direct_host) == 1;
    return OB_OK;
}

static ob_status make_plan(ob_plan *plan, const char *rest, ob_error *error)
{
    char text[2 * OB_MAX_HOST];
    size_t length = (size_t)snprintf(text, sizeof text, "%s", rest != NULL ? rest : "");
    if (length > 0 && length < sizeof text && text[length - 1] == '/')
        text[length - 1] = '\0';
    char *at = strrchr(text, '@'), *host = at != NULL ? at + 1 : text;
    size_t user_length = at != NULL ? (size_t)(at - text) : 0;
    if (length >= sizeof text || user_length >= sizeof plan->user || strspn(text, USER_CHARACTERS) < user_length ||
        text[0] == '-' || strchr(host, '/') != NULL || !ob_address_parse(host, 0, &plan->host) ||
        plan->host.host[0] == '\0' || plan->host.host[0] == '-')
        return ob_error_set(error, OB_INVALID,
                            "--via is \"%.100s\", which names no host; write ssh://[USER@]HOST[:PORT]", ob_flags.via);
    snprintf(plan->user, sizeof plan->user, "%.*s", (int)user_length, text);
    snprintf(plan->place, sizeof plan->place, "%s", plan->host.host);
    return find_direct_host(plan, error);
}

const ob_backend ob_backend_ssh = {.name = "ssh",
                                   .program = "ssh",
                                   .can_redial = true,
                                   .may_prompt = true,
                                   .plan = make_plan,
                                   .command = make_command};
