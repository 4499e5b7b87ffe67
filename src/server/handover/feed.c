#include "server/handover/feed.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/doorbell.h"
#include "base/thread.h"
#include "link/admit.h"

#define PATIENCE (10 * OB_SECOND)

static ob_link *_Atomic feed;
static ob_doorbell accepted;

/* The supervisor knows no session of this link, so it can have no further lanes, and cannot resume. */
void ob_feed_accept(int socket, unsigned scheme, const ob_secret *secret, const ob_link_settings *settings)
{
    ob_link_settings own = *settings;
    own.bulk_lanes = OB_NO_BULK_LANES;
    own.grace = OB_SECOND;
    if (feed != NULL)
        close(socket);
    else
        feed = ob_link_accept(socket, scheme, secret, &own);
    ob_doorbell_ring(&accepted);
}

static bool is_there(void *unused)
{
    (void)unused;
    return feed != NULL;
}

ob_link *ob_feed_await(void)
{
    ob_doorbell_sleep(&accepted, is_there, NULL, PATIENCE);
    return feed;
}

static void *close_feed(void *unused)
{
    ob_link_close(feed);
    return unused;
}

void ob_feed_close(void)
{
    if (feed != NULL)
        ob_thread_start("ob-feed", close_feed, NULL);
}
