#include "link/greeting.h"

#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(ob_greeting) == 64 && sizeof(ob_verdict) == 416, "these sizes are part of the wire format");

static const char magic[8] = {'O', 'U', 'T', 'B', 'O', 'A', 'R', 'D'};

bool ob_greeting_make(uint16_t request, ob_greeting *greeting)
{
    *greeting = (ob_greeting){.version = OB_PROTOCOL_VERSION, .request = request};
    memcpy(greeting->magic, magic, sizeof magic);
    return getentropy(greeting->nonce, sizeof greeting->nonce) == 0;
}

bool ob_greeting_is_ours(const ob_greeting *greeting, size_t size)
{
    return memcmp(greeting->magic, magic, ob_min(size, sizeof magic)) == 0;
}

static bool derive(const ob_transcript *transcript, const ob_secret *key, char label, ob_secret *derived)
{
    char input[1 + sizeof *transcript] = {label};
    memcpy(input + 1, transcript, sizeof *transcript);
    return ob_secret_derive(key, input, sizeof input, derived);
}

bool ob_greeting_derive(const ob_transcript *transcript, const ob_secret *key, ob_greeting_secrets *secrets)
{
    return derive(transcript, key, 'C', &secrets->client_proof) &&
           derive(transcript, key, 'S', &secrets->server_proof) && derive(transcript, key, 'T', &secrets->session);
}

bool ob_greeting_check(const ob_transcript *transcript, const ob_secret *key, const ob_secret *proof,
                       ob_greeting_secrets *secrets)
{
    return ob_greeting_derive(transcript, key, secrets) && ob_secret_equal(proof, &secrets->client_proof);
}

const char *ob_greeting_find_mismatch(const ob_greeting *greeting, unsigned scheme, bool unencrypted)
{
    if (greeting->scheme != scheme)
        return "it listens there for another transport; give both ends the same scheme";
    if (greeting->unencrypted != unencrypted)
        return "only one end has encryption turned off; set both alike";
    if (greeting->lane > (greeting->request == OB_REQUEST_JOIN ? OB_MAX_BULK_LANES : 0))
        return "it has no such lane; install the same Outboard on both machines";
    return NULL;
}

ob_verdict ob_verdict_make(ob_outcome outcome, const char *reason, const ob_greeting_secrets *secrets)
{
    ob_verdict verdict = {.outcome = outcome};
    if (outcome == OB_OUTCOME_ACCEPTED)
        verdict.proof = secrets->server_proof;
    memcpy(verdict.reason, reason, strnlen(reason, sizeof verdict.reason - 1));
    return verdict;
}
