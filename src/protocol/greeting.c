#include "protocol/greeting.h"

#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(ob_greeting) == 64 && sizeof(ob_verdict) == 416, "these sizes are part of the wire format");

static const char magic[8] = {'O', 'U', 'T', 'B', 'O', 'A', 'R', 'D'};

bool ob_greeting_make(ob_request request, ob_greeting *greeting)
{
    *greeting = (ob_greeting){.version = OB_PROTOCOL_VERSION, .request = (uint16_t)request};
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
