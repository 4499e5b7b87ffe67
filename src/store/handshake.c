#include "store/handshake.h"

#include <stdlib.h>

#include "base/deadline.h"
#include "job/dial.h"
#include "library/wrap.h"

#define LONGEST_PAUSE (500 * OB_MILLISECOND)

bool ob_handshake_fail(const ob_error *error, bool was_refused, ob_failure *failure)
{
    ob_store_result result = OB_STORE_UNREACHABLE;
    if (was_refused || error->status == OB_DENIED || error->status == OB_VERSION)
        result = OB_STORE_REFUSED;
    else if (error->status == OB_INVALID)
        result = OB_STORE_INVALID;
    else if (error->status == OB_NO_MEMORY || error->status == OB_SYSTEM)
        result = OB_STORE_SYSTEM;
    return ob_fail(failure, result, "%s", error->message);
}

ob_endpoint *ob_handshake_dial(const ob_address *server, const ob_key *key, int64_t deadline, ob_failure *failure)
{
    for (int64_t pause = 5 * OB_MILLISECOND;; pause = pause < LONGEST_PAUSE ? 2 * pause : pause) {
        ob_link *link;
        ob_error error;
        bool was_refused;
        ob_failure attempt = {0};
        if (ob_dial_store(server, key, &link, &was_refused, &error) == OB_OK)
            return ob_endpoint_wrap(link);
        ob_handshake_fail(&error, was_refused, &attempt);
        if (attempt.result != OB_STORE_UNREACHABLE || ob_now() >= deadline) {
            *failure = attempt;
            return NULL;
        }
        ob_fd_poll(NULL, 0, ob_now() + pause < deadline ? ob_now() + pause : deadline);
    }
}

struct ob_store_listener {
    ob_link_acceptor *acceptor;
    ob_store_on_accept *on_accept;
    void *context;
};

static void accept_link(void *context, ob_link *link)
{
    const ob_store_listener *listener = context;
    listener->on_accept(listener->context, ob_endpoint_wrap(link));
}

ob_store_listener *ob_handshake_listen(ob_address *address, const ob_key *key, ob_store_on_accept *on_accept,
                                       void *context, ob_error *error)
{
    ob_store_listener *made = malloc(sizeof *made);
    if (made == NULL) {
        ob_error_set(error, OB_NO_MEMORY, "out of memory; raise this process's limit");
        return NULL;
    }
    *made = (ob_store_listener){.on_accept = on_accept, .context = context};
    ob_link_settings settings;
    if (ob_environment_link_settings(&settings, error) == OB_OK &&
        ob_link_acceptor_start_for(OB_REQUEST_STORE, address, &key->secret, &settings, accept_link, made,
                                   &made->acceptor, error) == OB_OK)
        return made;
    free(made);
    return NULL;
}

void ob_handshake_stop(ob_store_listener *listener)
{
    if (listener != NULL)
        ob_link_acceptor_stop(listener->acceptor);
    free(listener);
}
