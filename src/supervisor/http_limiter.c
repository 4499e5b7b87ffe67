#include "supervisor/http_limiter.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>

enum { MAX_CONNECTIONS = 32 };

/* libevent closes the descriptor without telling us, and the number is then used again. */
typedef struct connection {
    int fd;
    ino_t inode;
} connection;

struct ob_http_limiter {
    struct evconnlistener *listener;
    size_t most_unread;
    struct bufferevent *newcomer;
    connection latest[MAX_CONNECTIONS];
    size_t arrivals;
};

static ino_t inode_of(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 && S_ISSOCK(file.st_mode) ? file.st_ino : 0;
}

/* Runs once libevent has given the newcomer its socket. */
static void displace_oldest(evutil_socket_t unused, short events, void *argument)
{
    (void)unused, (void)events;
    ob_http_limiter *limiter = argument;
    connection *oldest = &limiter->latest[limiter->arrivals++ % MAX_CONNECTIONS];
    if (oldest->inode != 0 && inode_of(oldest->fd) == oldest->inode)
        shutdown(oldest->fd, SHUT_RDWR);
    oldest->fd = bufferevent_getfd(limiter->newcomer);
    oldest->inode = inode_of(oldest->fd);
    bufferevent_decref(limiter->newcomer);
    evconnlistener_enable(limiter->listener);
}

static struct bufferevent *admit(struct event_base *loop, void *argument)
{
    ob_http_limiter *limiter = argument;
    if ((limiter->newcomer = bufferevent_socket_new(loop, -1, 0)) == NULL)
        return NULL;
    bufferevent_setwatermark(limiter->newcomer, EV_READ, 0, limiter->most_unread);
    if (event_base_once(loop, -1, EV_TIMEOUT, displace_oldest, limiter, NULL) == 0) {
        bufferevent_incref(limiter->newcomer);
        evconnlistener_disable(limiter->listener); /* or it would take its whole backlog first */
    }
    return limiter->newcomer;
}

ob_http_limiter *ob_http_limiter_new(struct evhttp *http, struct evhttp_bound_socket *listener, size_t most_unread)
{
    ob_http_limiter *limiter = malloc(sizeof *limiter);
    if (limiter == NULL)
        return NULL;
    *limiter = (ob_http_limiter){.listener = evhttp_bound_socket_get_listener(listener), .most_unread = most_unread};
    evhttp_set_bevcb(http, admit, limiter);
    return limiter;
}
