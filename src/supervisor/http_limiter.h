/* Limits an HTTP server's connections and their buffers, which libevent 2.1 does not. Whoever can reach the metrics
 * could otherwise take every descriptor from the clients. */
#pragma once

#include <event2/http.h>

typedef struct ob_http_limiter ob_http_limiter;

/* Null without memory. Free it with free(), after `http`. */
ob_http_limiter *ob_http_limiter_new(struct evhttp *http, struct evhttp_bound_socket *listener, size_t most_unread);
