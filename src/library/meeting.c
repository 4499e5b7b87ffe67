/* Dialing, and how two peers end with one connection however many they open.
 *
 * On a new link both ends introduce themselves. One of them, the same for every link of the pair, then says whether to
 * keep it: the one with the lower identity, or the caller of a handler. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "library/library.h"
#include "link/dial.h"

#define ATTEMPT_PATIENCE (10 * OB_SECOND)
#define FIRST_PAUSE (5 * OB_MILLISECOND)
#define LONGEST_PAUSE (500 * OB_MILLISECOND)

enum { FORMAT = 1 }; /* of introductions and envelopes */

typedef struct introduction {
    uint32_t format; /* first in every format */
    uint32_t has_handler;
    ob_identity identity;
} introduction;

static int64_t earlier(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

/* A new link has room, so this never waits. */
static ob_status say(ob_endpoint *endpoint, const void *bytes, size_t size)
{
    return ob_link_submit(endpoint->link, &(struct iovec){(void *)bytes, size}, 1, (ob_link_terms){0},
                          &endpoint->sent_before);
}

static ob_status hear(ob_endpoint *endpoint, void *bytes, size_t size, int64_t deadline)
{
    size_t arrived;
    ob_status status;
    while ((status = ob_link_poll(endpoint->link, &arrived)) == OB_AGAIN) {
        int64_t left = deadline - ob_now();
        if (left <= 0)
            return OB_TIMED_OUT;
        ob_link_wait(endpoint->link, (int)(left / OB_MILLISECOND) + 1);
    }
    if (status != OB_OK)
        return status;
    endpoint->received_before++;
    status = ob_link_read(endpoint->link, bytes, ob_min(arrived, size));
    return status == OB_OK && arrived != size ? OB_VERSION : status;
}

/* Not one that is cut, which the peer may have given up. The caller holds the hub's lock, here and below. */
static ob_endpoint *find_by_identity(ob_hub *hub, const ob_identity *peer)
{
    for (ob_endpoint *each = LIST_FIRST(&hub->endpoints); each != NULL; each = LIST_NEXT(each, entry)) {
        if (each->is_met && !each->is_served && memcmp(&each->peer, peer, sizeof *peer) == 0 &&
            ob_endpoint_get_state(each) == OB_ENDPOINT_CONNECTED)
            return each;
    }
    return NULL;
}

static bool has_alias(const ob_endpoint *endpoint, const ob_address_text *address)
{
    const ob_alias *alias = endpoint->aliases;
    while (alias != NULL && strcmp(alias->address.text, address->text) != 0)
        alias = alias->next;
    return alias != NULL;
}

static ob_endpoint *find_by_address(ob_hub *hub, const ob_address_text *address)
{
    ob_endpoint *each = LIST_FIRST(&hub->endpoints);
    while (each != NULL && !(has_alias(each, address) && ob_endpoint_get_state(each) != OB_ENDPOINT_ENDED))
        each = LIST_NEXT(each, entry);
    return each;
}

ob_status ob_meeting_hold(ob_endpoint *endpoint, const ob_identity *own, int64_t deadline,
                          void (*keep)(ob_endpoint *endpoint))
{
    introduction ours = {FORMAT, endpoint->is_served, *own}, theirs = {0};
    ob_status status = say(endpoint, &ours, sizeof ours);
    if (status == OB_OK)
        status = hear(endpoint, &theirs, sizeof theirs, deadline);
    endpoint->peer_format = theirs.format;
    if (status != OB_OK)
        return status;
    int order = memcmp(own, &theirs.identity, sizeof *own);
    if (theirs.format != FORMAT || order == 0)
        return order == 0 ? OB_INVALID : OB_VERSION;
    endpoint->peer = theirs.identity;
    bool decides = theirs.has_handler || (!ours.has_handler && order < 0);
    uint8_t is_kept = false;
    if (!decides && (status = hear(endpoint, &is_kept, sizeof is_kept, deadline)) != OB_OK)
        return status;

    pthread_mutex_lock(&endpoint->hub->lock);
    if (decides) {
        is_kept = find_by_identity(endpoint->hub, &endpoint->peer) == NULL;
        status = say(endpoint, &is_kept, sizeof is_kept); /* under the lock, to precede any message of the program's */
    }
    endpoint->is_met = is_kept && status == OB_OK;
    if (endpoint->is_met)
        keep(endpoint);
    pthread_mutex_unlock(&endpoint->hub->lock);
    return is_kept ? status : OB_AGAIN;
}

/* Without memory for the alias, the next look-up dials and finds the endpoint by its identity. */
static ob_result give_as(ob_endpoint *found, const ob_address_text *address, ob_endpoint **endpoint)
{
    ob_alias *alias = has_alias(found, address) ? NULL : malloc(sizeof *alias);
    if (alias != NULL) {
        *alias = (ob_alias){found->aliases, *address};
        found->aliases = alias;
    }
    return ob_hub_give(found, endpoint);
}

/* The dialer holds it from the moment that other threads can find it. */
static void keep_dialed(ob_endpoint *endpoint)
{
    endpoint->holders = 1;
}

/* Takes over `link`. */
static ob_result meet(ob_hub *hub, ob_link *link, const ob_address_text *address, int64_t deadline,
                      ob_endpoint **endpoint)
{
    ob_endpoint *made = ob_hub_add(hub, link, NULL);
    if (made == NULL)
        return ob_result_exhausted();
    ob_status status = ob_meeting_hold(made, &hub->identity, deadline, keep_dialed);
    ob_identity peer = made->peer;
    uint32_t format = made->peer_format;
    if (status == OB_TIMED_OUT)
        ob_link_abandon(link); /* a goodbye would wait for the same silent peer */
    if (status != OB_OK)
        ob_hub_remove(made);
    if (status == OB_INVALID)
        return ob_result_fail(OB_RESULT_INVALID, "%s is this hub's own address; use a second hub", address->text);
    if (status == OB_VERSION)
        return ob_result_fail(
            OB_RESULT_REFUSED,
            "the peer at %s speaks version %u of the library's protocol and this end version %d; upgrade Outboard %s",
            address->text, format, FORMAT, format < FORMAT ? "there" : "here");

    ob_result result = OB_RESULT_UNREACHABLE;
    pthread_mutex_lock(&hub->lock);
    ob_endpoint *found = status == OB_OK ? made : status == OB_AGAIN ? find_by_identity(hub, &peer) : NULL;
    if (status == OB_OK && !ob_hub_show(made))
        result = ob_result_exhausted();
    else if (found != NULL)
        result = give_as(found, address, endpoint);
    else
        ob_result_fail(result, "the peer at %s did not take the connection; check that it accepts", address->text);
    pthread_mutex_unlock(&hub->lock);
    if (status == OB_OK)
        ob_endpoint_close(made); /* the dialer's own hold */
    return result;
}

/* UNREACHABLE is worth another attempt. */
static ob_result attempt(ob_hub *hub, const ob_address *peer, int64_t deadline, bool is_first, ob_endpoint **endpoint)
{
    ob_link_settings settings = ob_hub_settings(hub);
    ob_error error;
    ob_dialing dialing = {.server = peer,
                          .settings = &settings,
                          .key = &hub->key,
                          .key_origin = "this hub",
                          .request = OB_REQUEST_LINK,
                          .deadline = earlier(deadline, ob_now() + ATTEMPT_PATIENCE),
                          .error = &error};
    ob_link *link;
    ob_status status = ob_dialing_open_link(&dialing, &link, NULL);
    explicit_bzero(&dialing.secrets, sizeof dialing.secrets);
    ob_address_text address = ob_address_format(peer);
    if (status == OB_OK)
        return meet(hub, link, &address, dialing.deadline, endpoint);
    if (status == OB_DENIED || status == OB_VERSION || dialing.outcome == OB_OUTCOME_REFUSED)
        return ob_result_adopt(OB_RESULT_REFUSED, &error, "give both hubs the same key and \"tls\" setting");
    if (status == OB_INVALID || status == OB_NO_MEMORY || status == OB_SYSTEM)
        return ob_result_adopt(status == OB_INVALID ? OB_RESULT_INVALID : OB_RESULT_SYSTEM, &error,
                               "check the address and the hub's settings");
    if (!is_first && ob_now() >= deadline)
        return OB_RESULT_UNREACHABLE; /* the attempt before this hurried one knew the cause */
    return ob_result_adopt(OB_RESULT_UNREACHABLE, &error, "check the address, its listener and any firewall");
}

static ob_result look_up(ob_hub *hub, const ob_address *peer, ob_endpoint **endpoint)
{
    ob_address_text address = ob_address_format(peer);
    pthread_mutex_lock(&hub->lock);
    ob_endpoint *found = find_by_address(hub, &address);
    ob_result result = found != NULL ? ob_hub_give(found, endpoint) : OB_RESULT_AGAIN;
    pthread_mutex_unlock(&hub->lock);
    return result;
}

ob_result ob_hub_connect(ob_hub *hub, const char *address, int timeout_ms, ob_endpoint **endpoint)
{
    if (hub == NULL || address == NULL || endpoint == NULL)
        return ob_result_missing(__func__);
    ob_address peer;
    ob_result result = ob_result_parse_address(address, &peer);
    if (result != OB_RESULT_OK)
        return result;
    if (peer.port == 0 && peer.scheme != OB_SCHEME_UNIX)
        return ob_result_fail(OB_RESULT_INVALID, "\"%.100s\" has no port; write HOST:PORT", address);
    int64_t deadline = ob_deadline_after(timeout_ms);
    for (int64_t pause = FIRST_PAUSE;; pause = earlier(2 * pause, LONGEST_PAUSE)) {
        if ((result = look_up(hub, &peer, endpoint)) != OB_RESULT_AGAIN || timeout_ms == OB_NO_WAIT)
            return result;
        if ((result = attempt(hub, &peer, deadline, pause == FIRST_PAUSE, endpoint)) != OB_RESULT_UNREACHABLE)
            return result;
        /* The clock's low digits spread out clients that started together. */
        int64_t now = ob_now();
        ob_fd_poll(NULL, 0, earlier(deadline, now + pause / 2 + now % (pause / 2)));
        if (ob_now() >= deadline)
            return result;
    }
}
