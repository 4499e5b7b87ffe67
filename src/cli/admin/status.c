/* `outboard status`, `outboard kill` and `outboard move`. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/quantity.h"
#include "cli/admin/status_table.h"
#include "cli/options/commands.h"
#include "cli/options/options.h"
#include "job/dial.h"
#include "job/environment.h"

enum { WATCH_SECONDS = 2, MOVE_POLL_MICROSECONDS = 100000, MAX_ANSWER = 4 << 20 };

#define PATIENCE (10 * OB_SECOND)
#define CLEAR_SCREEN "\033[H\033[J"

typedef struct target {
    ob_address server;
    ob_link_settings settings;
    ob_key key;
} target;

static ob_status aim(target *at, ob_error *error)
{
    bool is_named = ob_environment_server_text(ob_flags.server, &(const char *){NULL}) != NULL;
    if (ob_environment_server(is_named ? ob_flags.server : "localhost", &at->server, error) != OB_OK ||
        ob_environment_link_settings(&at->settings, error) != OB_OK)
        return error->status;
    at->settings.unencrypted = ob_flags.unencrypted != NULL;
    at->settings.bulk_lanes = OB_NO_BULK_LANES;
    return ob_key_load(ob_flags.key_file, &at->key, error);
}

static ob_dialing plan(const target *at, ob_request request, ob_error *error)
{
    return (ob_dialing){.server = &at->server,
                        .settings = &at->settings,
                        .key = &at->key.secret,
                        .key_origin = ob_key_origin(&at->key),
                        .request = request,
                        .deadline = ob_now() + PATIENCE,
                        .error = error};
}

/* Null, with `error` filled, on failure. */
static yyjson_doc *fetch(const target *at, ob_error *error)
{
    static char text[MAX_ANSWER];
    ob_link *link;
    ob_dialing dialing = plan(at, OB_REQUEST_STATUS, error);
    if (ob_dialing_open_link(&dialing, &link, NULL) != OB_OK)
        return NULL;
    size_t size;
    ob_status status;
    while ((status = ob_link_poll(link, &size)) == OB_AGAIN && ob_now() < dialing.deadline + PATIENCE)
        ob_link_wait(link, 100);
    bool has_text = status == OB_OK && size <= MAX_ANSWER && ob_link_read(link, text, size) == OB_OK;
    ob_link_close(link);
    yyjson_doc *answer = yyjson_read(text, has_text ? size : 0, 0);
    yyjson_val *root = yyjson_doc_get_root(answer);
    if (yyjson_is_arr(yyjson_obj_get(root, "sessions")) && yyjson_is_arr(yyjson_obj_get(root, "keys")))
        return answer;
    yyjson_doc_free(answer);
    ob_error_set(error, OB_CLOSED, "the server at %s gave no status; see its log", ob_address_format(&at->server).text);
    return NULL;
}

int ob_command_status(char **arguments)
{
    ob_options_parse(
        &(ob_usage){"status", NULL, "Shows a server's sessions: all to its owner, and to other keys their own."},
        arguments);
    target at;
    ob_error error;
    if (aim(&at, &error) != OB_OK)
        return ob_exit_status_for(&error);
    for (bool is_first = true; is_first || (ob_flags.watch != NULL && !ferror(stdout)); is_first = false) {
        if (!is_first)
            sleep(WATCH_SECONDS);
        yyjson_doc *answer = fetch(&at, &error);
        if (answer == NULL && (is_first || error.status == OB_DENIED))
            return ob_exit_status_for(&error);
        if (ob_flags.watch != NULL && ob_flags.json == NULL)
            fputs(isatty(STDOUT_FILENO) ? CLEAR_SCREEN : is_first ? "" : "\n", stdout);
        if (answer != NULL && ob_flags.json == NULL)
            ob_status_print_table(yyjson_doc_get_root(answer));
        else if (answer != NULL && !yyjson_write_fp(stdout, answer, YYJSON_WRITE_NEWLINE_AT_END, NULL, NULL)) {
            ob_log("cannot write the output (%s)", strerror(errno));
            exit(EXIT_FAILURE);
        }
        fflush(stdout);
        if (answer == NULL)
            ob_log("%s", error.message); /* a watch outlasts a restart */
        yyjson_doc_free(answer);
    }
    return ferror(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

static bool read_session(const ob_usage *usage, char **arguments, uint64_t *number)
{
    const char *typed = ob_options_parse_with_operand(usage, arguments);
    if (ob_parse_count(typed, UINT64_C(1) << 53, number))
        return true;
    ob_log("\"%.100s\" is not a session; give a number from `outboard status`", typed);
    return false;
}

static ob_status ask(const target *at, ob_request request, uint64_t number, ob_error *error)
{
    ob_dialing dialing = plan(at, request, error);
    memcpy(&dialing.session, &number, sizeof number);
    return ob_dialing_ask(&dialing, 0);
}

int ob_command_kill(char **arguments)
{
    uint64_t number;
    if (!read_session(
            &(ob_usage){"kill", "SESSION", "Ends a session: any for the server's owner, and for other keys their own."},
            arguments, &number))
        return OB_EXIT_USAGE;
    target at;
    ob_error error;
    bool is_done = aim(&at, &error) == OB_OK && ask(&at, OB_REQUEST_KILL, number, &error) == OB_OK;
    return is_done ? EXIT_SUCCESS : ob_exit_status_for(&error);
}

/* OB_AGAIN while the session is there; `*failures` and `error` then tell of its moves that failed. */
static ob_status look_for(const target *at, uint64_t number, uint64_t *failures, ob_error *error)
{
    yyjson_doc *answer = fetch(at, error);
    ob_status status = answer != NULL ? OB_OK : error->status;
    yyjson_val *sessions = yyjson_obj_get(yyjson_doc_get_root(answer), "sessions");
    for (yyjson_arr_iter each = yyjson_arr_iter_with(sessions); yyjson_arr_iter_has_next(&each);) {
        yyjson_val *session = yyjson_arr_iter_next(&each);
        if (yyjson_get_uint(yyjson_obj_get(session, "session")) != number)
            continue;
        const char *why = yyjson_get_str(yyjson_obj_get(session, "move_failure"));
        *failures = yyjson_get_uint(yyjson_obj_get(session, "failed_moves"));
        ob_error_set(error, OB_SYSTEM, "session %" PRIu64 " goes on where it was: %s", number, why != NULL ? why : "");
        status = OB_AGAIN;
    }
    yyjson_doc_free(answer);
    return status;
}

static ob_status move(const target *at, uint64_t number, ob_error *error)
{
    uint64_t before = 0, failures = 0;
    ob_status status = look_for(at, number, &before, error);
    if (status == OB_OK || status == OB_AGAIN)
        status = ask(at, OB_REQUEST_MOVE, number, error);
    if (status != OB_OK)
        return status;
    while ((status = look_for(at, number, &failures, error)) == OB_AGAIN && failures == before)
        usleep(MOVE_POLL_MICROSECONDS);
    return status == OB_OK ? ask(at, OB_REQUEST_MOVE, number, error) : error->status; /* it has moved, or else ended */
}

int ob_command_move(char **arguments)
{
    uint64_t number;
    if (!read_session(&(ob_usage){"move", "SESSION", "Moves a session to its standby, and waits until it is there."},
                      arguments, &number))
        return OB_EXIT_USAGE;
    target at;
    ob_error error;
    return aim(&at, &error) == OB_OK && move(&at, number, &error) == OB_OK ? EXIT_SUCCESS : ob_exit_status_for(&error);
}
