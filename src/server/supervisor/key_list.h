/* The keys that a server takes beside its owner's, and what each allows. */
#pragma once

#include <time.h>

#include "link/crypto.h"
#include "server/grant.h"

enum { OB_MAX_KEYS = 100, OB_MAX_TYPED_GPUS = 256 };

#define OB_UNLIMITED UINT64_MAX

/* Zero means no limit, except where there is a default. */
typedef struct ob_key_terms {
    char name[OB_MAX_KEY_NAME + 1];
    ob_secret secret;
    time_t expires;
    char gpus[OB_MAX_TYPED_GPUS]; /* numbers as in nvidia-smi, or the starts of UUIDs, with commas between */
    uint64_t memory;
    unsigned sessions;
    uint64_t host_memory, store; /* bytes; zero for the default, or OB_UNLIMITED */
} ob_key_terms;

typedef struct ob_key_list {
    size_t count;
    ob_key_terms keys[OB_MAX_KEYS];
} ob_key_list;

/* A file that does not exist is an empty list. */
typedef ob_status (*ob_key_list_reader)(const char *path, ob_key_list *list, ob_error *error);

static inline bool ob_key_has_expired(const ob_key_terms *key)
{
    return key->expires != 0 && time(NULL) >= key->expires;
}
