#include "job/dial.h"

#include <string.h>

#include "base/clock.h"
#include "job/environment.h"
#include "job/servers.h"

/* Leaves time to say so within the five seconds that we promise. */
#define PATIENCE (4500 * OB_MILLISECOND)
#define RETRY_PATIENCE (1500 * OB_MILLISECOND)
enum { MAX_RETRIES = 3 };

static ob_dialing plan(const ob_address *server, const ob_link_settings *settings, const ob_key *key,
                       ob_request request, ob_error *error)
{
    return (ob_dialing){.server = server,
                        .settings = settings,
                        .key = &key->secret,
                        .key_origin = ob_key_origin(key),
                        .request = request,
                        .deadline = ob_now() + PATIENCE,
                        .error = error};
}

/* A cut may fall in the first handshake as well as anywhere else. The first failure is the one to report. */
static bool prepare_retry(ob_dialing *dialing, int *retries)
{
    int64_t deadline = ob_now() + RETRY_PATIENCE;
    bool is_worth_it = dialing->was_cut && ++*retries <= MAX_RETRIES;
    dialing->was_cut = false;
    dialing->error = NULL;
    dialing->deadline = deadline < dialing->deadline ? deadline : dialing->deadline;
    return is_worth_it;
}

static ob_status open_link(ob_dialing *dialing, ob_link **link, ob_pass *pass)
{
    ob_status status = ob_dialing_open_link(dialing, link, pass);
    for (int retries = 0; status != OB_OK && prepare_retry(dialing, &retries);)
        status = ob_dialing_open_link(dialing, link, pass) == OB_OK ? OB_OK : status;
    return status;
}

ob_status ob_dial_from_environment(ob_request request, ob_link **link, ob_pass *pass, ob_error *error)
{
    ob_address server;
    ob_link_settings settings;
    ob_key key;
    ob_status status = ob_servers_chosen(&server, &key, error);
    if (status == OB_OK)
        status = ob_environment_link_settings(&settings, error);
    if (status == OB_OK) {
        ob_dialing dialing = plan(&server, &settings, &key, request, error);
        status = open_link(&dialing, link, pass);
    }
    explicit_bzero(&key.secret, sizeof key.secret);
    return status;
}

ob_status ob_dial_standby(ob_request request, const ob_address *server, const ob_key *key, ob_link **link,
                          ob_pass *pass, ob_error *error)
{
    ob_link_settings settings;
    ob_status status = ob_environment_link_settings(&settings, error);
    ob_dialing dialing = plan(server, &settings, key, request, error);
    settings.paths[0] = '\0'; /* those lead to the first server */
    return status == OB_OK ? open_link(&dialing, link, pass) : status;
}

ob_status ob_dial_store(const ob_address *server, const ob_key *key, ob_link **link, bool *was_refused, ob_error *error)
{
    ob_link_settings settings;
    ob_status status = ob_environment_link_settings(&settings, error);
    ob_dialing dialing = plan(server, &settings, key, OB_REQUEST_STORE, error);
    if (status == OB_OK)
        status = open_link(&dialing, link, NULL);
    *was_refused = dialing.outcome == OB_OUTCOME_REFUSED;
    explicit_bzero(&dialing.secrets, sizeof dialing.secrets);
    return status;
}

ob_status ob_dial_check(const ob_address *server, const ob_key *key, ob_error *error)
{
    ob_link_settings settings;
    ob_status status = ob_environment_link_settings(&settings, error);
    if (status != OB_OK)
        return status;
    ob_dialing dialing = plan(server, &settings, key, OB_REQUEST_CHECK, error);
    status = ob_dialing_ask(&dialing, OB_DRIVER_START_SECONDS * OB_SECOND);
    for (int retries = 0; status != OB_OK && prepare_retry(&dialing, &retries);)
        status = ob_dialing_ask(&dialing, OB_DRIVER_START_SECONDS * OB_SECOND) == OB_OK ? OB_OK : status;
    return status;
}

bool ob_dial_end(const ob_pass *pass, bool *nobody_listens)
{
    ob_link_settings settings;
    ob_environment_link_settings(&settings, NULL);
    ob_dialing dialing = {.server = &pass->server,
                          .settings = &settings,
                          .key = &pass->secret,
                          .key_origin = "the session",
                          .request = OB_REQUEST_END,
                          .session = pass->id,
                          .deadline = ob_now() + PATIENCE};
    ob_dialing_ask(&dialing, 0);
    *nobody_listens = dialing.nobody_listens;
    return dialing.outcome != 0;
}
