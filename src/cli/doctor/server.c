/* The doctor's checks of one server: whether it answers, takes the key and has a GPU, and how fast it is. */
#include <stdlib.h>

#include "cli/doctor/findings.h"
#include "cli/doctor/measure.h"
#include "job/dial.h"
#include "job/environment.h"

#define SLOW_TRIP 0.005 /* seconds; about a step of a small model */
#define SLOW_LINK 50e6  /* bytes a second */

/* The handshake settles these in this order, so its error says how far it got. */
static bool shake_hands(const ob_address *server, const ob_key *key, const ob_error *key_error)
{
    ob_error error;
    ob_status status = ob_dial_check(server, key_error == NULL ? key : &(ob_key){0}, &error);
    const char *failed = status == OB_OK        ? NULL
                         : status == OB_VERSION ? "protocol"
                         : status == OB_DENIED  ? "key"
                         : status == OB_NO_GPU  ? "gpu"
                                                : "server";
    bool has_key = status == OB_OK || status == OB_NO_GPU, has_protocol = has_key || status == OB_DENIED;
    if (has_protocol || status == OB_VERSION)
        ob_finding(OB_GRADE_OK, "server", "%s answers", ob_address_format(server).text);
    if (has_protocol)
        ob_finding(OB_GRADE_OK, "protocol", "both ends speak version %d", OB_PROTOCOL_VERSION);
    if (has_key)
        ob_finding(OB_GRADE_OK, "key", "the server accepts the key in %s", ob_key_origin(key));
    if (failed != NULL && (key_error == NULL || status != OB_DENIED))
        ob_finding(OB_GRADE_FAILED, failed, "%s", error.message);
    if (key_error != NULL)
        ob_finding(OB_GRADE_FAILED, "key", "%s", key_error->message);
    return failed == NULL && key_error == NULL;
}

static void judge_link(const ob_measures *found)
{
    double trip = found->round_trip, slower = found->upload < found->download ? found->upload : found->download;
    ob_finding(trip < SLOW_TRIP ? OB_GRADE_OK : OB_GRADE_WARNING, "round-trip",
               "%.3g ms for each synchronize, .item() or .cpu(): at most %.0f a second. Launches do not wait%s",
               trip * 1e3, 1 / trip, trip < SLOW_TRIP ? "" : "; read results less often, or use a nearer server");
    ob_finding_number("seconds", trip);
    ob_finding(slower >= SLOW_LINK ? OB_GRADE_OK : OB_GRADE_WARNING, "bandwidth",
               "%.4g MB/s up, %.4g MB/s down: a GB takes %.3g s to reach the GPU, and %.3g s to come back%s",
               found->upload / 1e6, found->download / 1e6, 1e9 / found->upload, 1e9 / found->download,
               slower >= SLOW_LINK ? "" : "; keep data on the GPU, and send batches in their smallest type");
    ob_finding_number("upload_bytes_per_second", found->upload);
    ob_finding_number("download_bytes_per_second", found->download);
}

void ob_examine_server(const ob_address *server, const ob_key *key, const ob_error *key_error, const char *shim,
                       int *cuda_version)
{
    if (!shake_hands(server, key, key_error) || shim == NULL)
        return;
    ob_measures found = ob_measure(server, key, shim);
    if (found.failure[0] != '\0') {
        bool is_hidden = found.gpu_count == 0 && getenv("CUDA_VISIBLE_DEVICES") != NULL;
        ob_finding(OB_GRADE_FAILED, "gpu", "%s; %s", found.failure,
                   is_hidden ? "check CUDA_VISIBLE_DEVICES here" : "see stderr, and the server's log");
        return;
    }
    ob_finding(OB_GRADE_OK, "gpu", "%d in all; the first is %s, with %.1f of %.1f GiB free; the driver has CUDA %d.%d",
               found.gpu_count, found.gpu_name, (double)found.free_memory / (1 << 30),
               (double)found.total_memory / (1 << 30), found.cuda_version / 1000, found.cuda_version % 1000 / 10);
    ob_finding_number("count", found.gpu_count);
    ob_finding_number("cuda_version", found.cuda_version);
    if (*cuda_version == 0 || found.cuda_version < *cuda_version)
        *cuda_version = found.cuda_version;
    judge_link(&found);
}
