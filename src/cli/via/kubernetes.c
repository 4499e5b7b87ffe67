/* The Kubernetes backend of `--via`. Its pod only waits. The server is copied into it and run there by `kubectl exec`,
 * as it would be by ssh. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "cli/via/backend.h"

#define DEFAULT_IMAGE "ubuntu:24.04"
#define IMAGE_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-/:@"
#define LONGEST_PAUSE (5 * OB_SECOND)
enum { MAX_IMAGE = 512, MAX_POD = 64 << 10 };

/* `cat` ends when the host closes the lifeline, or after ten minutes if no host has opened it. */
static const char pod_format[] =
    "{\"apiVersion\": \"v1\", \"kind\": \"Pod\","
    " \"metadata\": {\"name\": \"%s\", \"labels\": {\"app.kubernetes.io/managed-by\": \"outboard\"}},"
    " \"spec\": {\"restartPolicy\": \"Never\", \"terminationGracePeriodSeconds\": 1,"
    "  \"automountServiceAccountToken\": false, \"enableServiceLinks\": false,"
    "  \"securityContext\": {\"runAsNonRoot\": true, \"runAsUser\": 65532, \"runAsGroup\": 65532,"
    "   \"seccompProfile\": {\"type\": \"RuntimeDefault\"}},"
    "  \"tolerations\": [{\"key\": \"nvidia.com/gpu\", \"operator\": \"Exists\", \"effect\": \"NoSchedule\"}],"
    "  \"volumes\": [{\"name\": \"home\", \"emptyDir\": {}}],"
    "  \"containers\": [{\"name\": \"outboard\", \"image\": \"%s\","
    "   \"command\": [\"sh\", \"-c\", \"f=$" OB_ENV_LIFELINE "; mkfifo $f && { (sleep 600; : >$f) & cat $f; }\"],"
    "   \"env\": [{\"name\": \"HOME\", \"value\": \"/outboard\"},"
    "    {\"name\": \"" OB_ENV_LIFELINE "\", \"value\": \"/outboard/lifeline\"},"
    "    {\"name\": \"NVIDIA_DRIVER_CAPABILITIES\", \"value\": \"compute,utility\"}],"
    "   \"volumeMounts\": [{\"name\": \"home\", \"mountPath\": \"/outboard\"}],"
    "   \"resources\": {\"limits\": {\"nvidia.com/gpu\": %u}},"
    "   \"securityContext\": {\"allowPrivilegeEscalation\": false, \"capabilities\": {\"drop\": [\"ALL\"]}}}]}}";

static ob_words kubectl(const ob_plan *plan)
{
    ob_words command = {0};
    OB_WORDS_ADD(&command, "kubectl");
    OB_WORDS_JOIN(&command, &plan->options);
    return command;
}

static ob_status create_pod(const ob_plan *plan, ob_error *error)
{
    static char pod[MAX_POD];
    snprintf(pod, sizeof pod, pod_format, plan->pod, ob_flags.via_image != NULL ? ob_flags.via_image : DEFAULT_IMAGE,
             plan->gpus);
    if (ob_flags.via_pod != NULL) {
        ob_words patch = kubectl(plan);
        OB_WORDS_ADD(&patch, "patch", "--local", "--filename=-", "--output=json");
        ob_words_format(&patch, "--patch-file=%s", ob_flags.via_pod);
        if (ob_words_run(&patch, pod, pod, sizeof pod, error) != OB_OK)
            return error->status;
    }
    ob_words create = kubectl(plan);
    OB_WORDS_ADD(&create, "create", "--filename=-");
    return ob_words_run(&create, pod, pod, sizeof pod, error);
}

static bool is_hopeless(const char *state)
{
    static const char *const signs[] = {"Failed",
                                        "Succeeded",
                                        "Pending ErrImage",
                                        "Pending ImagePullBackOff",
                                        "Pending InvalidImageName",
                                        "Pending CreateContainer"};
    for (size_t i = 0; i < OB_COUNT(signs); i++) {
        if (strncmp(state, signs[i], strlen(signs[i])) == 0)
            return true;
    }
    return false;
}

static ob_status prepare(const ob_plan *plan, int cancel, ob_error *error)
{
    if (create_pod(plan, error) != OB_OK)
        return error->status;
    static const char output[] =
        "--output=jsonpath={.status.phase} {.status.containerStatuses[0].state.waiting['reason','message']}"
        "{.status.conditions[?(@.type==\"PodScheduled\")].message}{.status.message}";
    char state[300], shown[sizeof state] = "";
    for (int64_t pause = 250 * OB_MILLISECOND;; pause = (int64_t)ob_min((size_t)pause * 5 / 4, LONGEST_PAUSE)) {
        ob_words get = kubectl(plan);
        OB_WORDS_ADD(&get, "get", "pod", plan->pod, output);
        if (ob_words_run(&get, "", state, sizeof state, error) != OB_OK)
            return error->status;
        if (strncmp(state, "Running", strlen("Running")) == 0)
            return OB_OK;
        if (is_hopeless(state))
            return ob_error_set(error, OB_UNREACHABLE, "%s cannot run (%s); check --via-image and --via-pod",
                                plan->place, state);
        if (strcmp(state, shown) != 0)
            ob_log("waiting for %s: %s", plan->place, state);
        memcpy(shown, state, sizeof shown);
        if (ob_fd_poll(&(struct pollfd){.fd = cancel, .events = POLLIN}, 1, ob_now() + pause) != 0)
            return ob_error_set(error, OB_CLOSED, "gave up waiting for %s", plan->place);
    }
}

static void make_command(const ob_plan *plan, const char *script, bool is_redial, ob_words *command)
{
    (void)is_redial;
    *command = kubectl(plan);
    OB_WORDS_ADD(command, "exec", "--stdin", "--container=outboard", plan->pod, "--", "sh", "-c", script);
}

static bool clean_up(const ob_plan *plan)
{
    char output[1];
    ob_words delete = kubectl(plan);
    OB_WORDS_ADD(&delete, "delete", "pod", plan->pod, "--wait=false", "--ignore-not-found", "--request-timeout=30s");
    return ob_words_run(&delete, "", output, sizeof output, NULL) == OB_OK;
}

static ob_status make_plan(ob_plan *plan, const char *rest, ob_error *error)
{
    const char *image = ob_flags.via_image;
    uint64_t random;
    if (rest != NULL)
        return ob_error_set(error, OB_INVALID,
                            "--via takes no host for Kubernetes; write kubernetes, and --via-options '--context NAME'");
    if (image != NULL && (image[strspn(image, IMAGE_CHARACTERS)] != '\0' || strlen(image) > MAX_IMAGE))
        return ob_error_set(error, OB_INVALID, "--via-image is \"%.100s\", which is not an image's name", image);
    if (getentropy(&random, sizeof random) != 0)
        return ob_error_set(error, OB_SYSTEM, "the system gives no random bytes");
    snprintf(plan->pod, sizeof plan->pod, "outboard-%012" PRIx64, random >> 16);
    snprintf(plan->place, sizeof plan->place, "pod %s", plan->pod);
    return OB_OK;
}

const ob_backend ob_backend_kubernetes = {.name = "kubernetes",
                                          .program = "kubectl",
                                          .can_redial = true,
                                          .plan = make_plan,
                                          .prepare = prepare,
                                          .command = make_command,
                                          .clean_up = clean_up};
