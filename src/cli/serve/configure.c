#include "cli/serve/configure.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "cli/admin/cache.h"
#include "cli/keys/key_list.h"
#include "cli/options/flags.h"
#include "job/dial.h"
#include "job/environment.h"

enum { METRICS_PORT = 14834 };

#define SHORTEST_IMPLIED_GRACE (600 * OB_SECOND)

static ob_status parse_time(const char *flag, const char *text, int64_t *time, ob_error *error)
{
    if (text == NULL || ob_parse_duration(text, time))
        return OB_OK;
    return ob_error_set(error, OB_INVALID, "%s is \"%.100s\"; give a time such as 90s, 10m or 8h", flag, text);
}

ob_status ob_serve_setup_parse(ob_serve_setup *setup, const ob_succession *succession, int64_t grace, ob_error *error)
{
    ob_serve_options *parsed = &setup->parsed;
    const char *format = ob_flags.log_format != NULL ? ob_flags.log_format : "text";
    *parsed = (ob_serve_options){.read_key_list = ob_key_list_read,
                                 .drain_timeout = 25 * OB_SECOND, /* Kubernetes waits for 30 */
                                 .grace = grace > 0 ? grace : OB_USUAL_GRACE,
                                 .keep_parked = OB_USUAL_GRACE,
                                 .store_dir = ob_flags.store_dir,
                                 .store_limit = ob_flags.store_limit,
                                 .store_save_within = 5 * OB_SECOND,
                                 .is_for_one_job = ob_environment_is_on(OB_ENV_ONE_JOB),
                                 .is_unconfined = ob_flags.unconfined != NULL,
                                 .never_dials = ob_flags.no_direct_moves != NULL,
                                 .logs_json = strcasecmp(format, "json") == 0,
                                 .invocation = &succession->invocation,
                                 .bequest = succession->bequest,
                                 .is_rehearsal = succession->is_rehearsal};
    if (parsed->logs_json && !parsed->is_rehearsal)
        ob_log_as_json((ob_log_fields){0});
    if (!parsed->logs_json && strcasecmp(format, "text") != 0)
        return ob_error_set(error, OB_INVALID, "--log-format is \"%.100s\"; give text or json", format);
    if (ob_flags.metrics != NULL && (!ob_address_parse(ob_flags.metrics, METRICS_PORT, &setup->metrics_address) ||
                                     setup->metrics_address.scheme != OB_SCHEME_TCP))
        return ob_error_set(error, OB_INVALID, "--metrics is \"%.100s\"; give HOST:PORT, or :PORT for every interface",
                            ob_flags.metrics);
    parsed->never_parks = ob_flags.park_after != NULL && strcasecmp(ob_flags.park_after, "never") == 0;
    if (ob_flags.park_after == NULL || parsed->never_parks)
        parsed->keep_parked = parsed->grace; /* whoever gives --grace alone means every cut session */
    if (parse_time("--park-after", parsed->never_parks ? NULL : ob_flags.park_after, &parsed->park_after, error) !=
            OB_OK ||
        parse_time("--keep-parked", ob_flags.keep_parked, &parsed->keep_parked, error) != OB_OK ||
        parse_time("--store-save-within", ob_flags.store_save_within, &parsed->store_save_within, error) != OB_OK ||
        parse_time("--drain-timeout", ob_flags.drain_timeout, &parsed->drain_timeout, error) != OB_OK)
        return OB_INVALID;
    if (grace == 0 && parsed->keep_parked < parsed->grace) /* and so does a shorter --keep-parked */
        parsed->grace = parsed->keep_parked > SHORTEST_IMPLIED_GRACE ? parsed->keep_parked : SHORTEST_IMPLIED_GRACE;
    return OB_OK;
}

static ob_status serve_metrics(ob_address *address, ob_supervisor *supervisor, ob_error *error)
{
    int listener;
    ob_error cause;
    if (ob_succession_listen("metrics", address, &(ob_link_settings){0}, &listener, &cause) != OB_OK)
        return ob_error_set(error, cause.status, "%.*s; choose another address with --metrics",
                            (int)strcspn(cause.message, ";"), cause.message);
    if (!ob_supervisor_serve_metrics(supervisor, address, listener))
        return ob_error_no_memory(error);
    ob_log("/metrics and /healthz are on %s%s", address->host[0] == '\0' ? "*" : "", ob_address_format(address).text);
    return OB_OK;
}

static ob_status choose_cupti(const char *flag, ob_worker_config *config, ob_error *error)
{
    config->shuns_cupti = flag != NULL && strcasecmp(flag, "none") == 0;
    if (flag == NULL || config->shuns_cupti)
        return OB_OK;
    struct stat file;
    if (realpath(flag, config->cupti) == NULL || stat(config->cupti, &file) != 0 || !S_ISREG(file.st_mode))
        return ob_error_set(error, OB_INVALID, "--cupti is \"%.300s\"; give the file libcupti.so, or none", flag);
    return OB_OK;
}

ob_status ob_serve_setup_apply(ob_serve_setup *setup, const ob_key *key, ob_supervisor *supervisor, ob_error *error)
{
    ob_worker_config *common = ob_supervisor_common_config(supervisor);
    if (ob_cache_set_up(&common->cache, error) != OB_OK || choose_cupti(ob_flags.cupti, common, error) != OB_OK)
        return error->status;
    if (key->path[0] != '\0')
        setup->parsed.key_file = key->path;
    if (ob_flags.key_list != NULL || key->path[0] != '\0') {
        if (ob_key_list_locate(ob_flags.key_list, key, setup->key_list_path, error) != OB_OK)
            return error->status;
        setup->parsed.key_list = setup->key_list_path;
        ob_key_make_parent_folders(setup->key_list_path); /* so that it can be hidden before it exists */
    }
    ob_status status = ob_supervisor_configure(supervisor, &setup->parsed, error);
    if (status == OB_OK && ob_flags.metrics != NULL)
        status = serve_metrics(&setup->metrics_address, supervisor, error);
    return status;
}
