#include "cli/via/via.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/quantity.h"
#include "cli/options/settings.h"
#include "cli/via/controller.h"
#include "job/environment.h"
#include "job/standby.h"
#include "protocol/messages.h"

/* A firewall that drops packets costs this much, during which the server's driver is starting anyway. */
#define DIRECT_PATIENCE (700 * OB_MILLISECOND)
#define DEFAULT_GRACE "24h"

static ob_status parse_number(const char *flag, const char *text, unsigned most, unsigned *number, ob_error *error)
{
    uint64_t value = *number;
    if (text != NULL && !ob_parse_count(text, most, &value))
        return ob_error_set(error, OB_INVALID, "%s is \"%.100s\"; write a number up to %u", flag, text, most);
    *number = (unsigned)value;
    return OB_OK;
}

static ob_status choose_backend(ob_plan *plan, ob_error *error)
{
    static const ob_backend *const backends[] = {&ob_backend_ssh, &ob_backend_slurm, &ob_backend_kubernetes};
    const char *target = ob_flags.via, *separator = strstr(target, "://");
    size_t length = separator != NULL ? (size_t)(separator - target) : strlen(target);
    for (size_t i = 0; i < OB_COUNT(backends); i++) {
        if (strlen(backends[i]->name) == length && strncasecmp(backends[i]->name, target, length) == 0) {
            plan->backend = backends[i];
            return backends[i]->plan(plan, separator != NULL ? separator + strlen("://") : NULL, error);
        }
    }
    return ob_error_set(error, OB_INVALID, "--via is \"%.100s\"; write ssh://[USER@]HOST[:PORT], slurm or kubernetes",
                        target);
}

static ob_status make_plan(ob_plan *plan, ob_start_note *start, ob_error *error)
{
    const char *grace = ob_flags.via_grace != NULL ? ob_flags.via_grace : DEFAULT_GRACE;
    ob_link_settings settings = {0};
    *plan = (ob_plan){.gpus = 1};
    if (ob_link_settings_parse(&settings, "grace", grace, "--via-grace", error) != OB_OK ||
        parse_number("--via-port", ob_flags.via_port, UINT16_MAX, &start->port, error) != OB_OK ||
        parse_number("--via-gpus", ob_flags.via_gpus, OB_MAX_DEVICES, &plan->gpus, error) != OB_OK ||
        ob_words_split(&plan->options, ob_flags.via_options, "--via-options", error) != OB_OK ||
        ob_words_split(&plan->serve_options, ob_flags.via_serve, "--via-serve", error) != OB_OK ||
        choose_backend(plan, error) != OB_OK)
        return error->status;
    ob_words_format(&plan->serve_options, "--grace=%.*s", OB_MAX_SETTING, grace);
    start->grace = settings.grace;
    start->wants_direct = plan->wants_direct;
    if (getentropy(&start->key, sizeof start->key) != 0)
        return ob_error_set(error, OB_SYSTEM, "the system gives no random bytes for a key");
    return OB_OK;
}

/* Another server could have that address here, but it would not know the key. */
static bool answers(const ob_address *server, const ob_secret *key)
{
    ob_link_settings settings;
    if (ob_environment_link_settings(&settings, NULL) != OB_OK)
        return false;
    ob_dialing dialing = {.server = server,
                          .settings = &settings,
                          .key = key,
                          .key_origin = "--via",
                          .request = OB_REQUEST_CHECK,
                          .deadline = ob_now() + DIRECT_PATIENCE};
    ob_status status = ob_dialing_ask(&dialing, OB_DRIVER_START_SECONDS * OB_SECOND);
    return status == OB_OK || status == OB_NO_GPU;
}

static ob_status start_server(ob_via *via, const ob_plan *plan, const ob_start_note *start, ob_error *error)
{
    ob_controller_report report;
    if ((via->controller = ob_controller_start(plan, start)) < 0)
        return ob_error_set(error, OB_SYSTEM, "cannot start a process (%s); raise the limit", strerror(errno));
    via->is_started = true;
    if (ob_fd_receive(via->controller, &report, sizeof report, OB_NO_DEADLINE) != OB_OK)
        return ob_error_set(error, OB_SYSTEM, "the outboard-via process was ended; leave it running");
    if (report.error.status != OB_OK) {
        ob_via_stop(via);
        *error = report.error;
        return error->status;
    }
    via->is_tunnelled = !plan->wants_direct || !answers(&report.direct, &start->key);
    if (via->is_tunnelled) {
        unsetenv(OB_ENV_BIND);
        unsetenv(OB_ENV_PATHS);
    }
    /* An `outboard run` inside the job joins this server. */
    if (setenv(OB_ENV_SERVER, ob_address_format(via->is_tunnelled ? &report.tunnelled : &report.direct).text, 1) != 0 ||
        setenv(OB_ENV_KEY, ob_key_format(&start->key).text, 1) != 0 || unsetenv("OUTBOARD_VIA") != 0)
        return ob_error_no_memory(error);
    return OB_OK;
}

ob_status ob_via_start(ob_via *via, ob_error *error)
{
    if (ob_flags.via == NULL ||
        (ob_flags.server != NULL && ob_settings_source("--server") > ob_settings_source("--via")))
        return OB_OK;
    if (ob_flags.server != NULL && ob_settings_source("--server") == ob_settings_source("--via"))
        return ob_error_set(error, OB_INVALID,
                            "--via starts a server, but one is named beside it; keep one of the two");
    bool has_standby = false;
    if (via->may_have_standby && ob_standbys_keep_usual_keys(ob_flags.key_file, &has_standby, error) != OB_OK)
        return error->status;
    ob_flags.server = ob_flags.key_file = NULL;
    ob_plan plan;
    ob_start_note start = {.has_standby = has_standby};
    ob_status status = make_plan(&plan, &start, error);
    if (status == OB_OK)
        status = start_server(via, &plan, &start, error);
    ob_words_free(&plan.options);
    ob_words_free(&plan.serve_options);
    return status;
}

void ob_via_follow(const ob_via *via, const ob_job_name *job)
{
    if (via->is_started)
        ob_fd_send(via->controller, job, sizeof *job, OB_NO_DEADLINE);
}

void ob_via_stop(const ob_via *via)
{
    ob_via_follow(via, &(ob_job_name){0});
    if (via->is_started)
        ob_fd_receive(via->controller, &(char){0}, 1, OB_NO_DEADLINE);
}
