/* The list of keys, once parsed: the keys that a server takes beside its owner's, and each one's terms, which are its
 * name, expiry and limits. */
#pragma once

#include <time.h>

#include "link/core/crypto.h"
#include "server/core/worker_config.h"

enum { OB_MAX_KEYS = 100, OB_MAX_TYPED_GPUS = 256, OB_MAX_KEY_LIST_DIGITS = 100 << 10 };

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
    bool is_text; /* else nothing is known of it */
    size_t count;
    ob_key_terms keys[OB_MAX_KEYS]; /* those whose entries have no mistake */

    /* Each line's hexadecimal digits: of the whole text, and of the entries with a mistake, comments left out. */
    char all_digits[OB_MAX_KEY_LIST_DIGITS], faulty_digits[OB_MAX_KEY_LIST_DIGITS];
} ob_key_list;

/* A file that does not exist is an empty list. One with a mistake gives OB_INVALID, and all that can be made of it. */
typedef ob_status (*ob_key_list_reader)(const char *path, ob_key_list *list, ob_error *error);

/* What a list has of a key, from most to least. It tells a key that was removed from one that has met with a typo. */
typedef enum ob_key_trace {
    OB_KEY_LISTED,
    OB_KEY_BESIDE_MISTAKE, /* all of it, in an entry with a mistake */
    OB_KEY_MISTYPED,       /* part of it, in such an entry */
    OB_KEY_MENTIONED,      /* at least part of it, in a comment or in another key */
    OB_KEY_ABSENT,
} ob_key_trace;

ob_key_trace ob_key_list_trace(const ob_key_list *list, const ob_secret *secret);

static inline bool ob_key_has_expired(const ob_key_terms *key)
{
    return key->expires != 0 && time(NULL) >= key->expires;
}
