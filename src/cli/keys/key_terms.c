#include "cli/keys/key_terms.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/quantity.h"
#include "cli/options/nearest.h"
#include "job/key.h"
#include "link/core/settings.h"

#define DIGITS "0123456789"
#define MIB (UINT64_C(1) << 20)

ob_status ob_key_terms_set_name(ob_key_terms *key, const char *name, ob_error *error)
{
    size_t length = strlen(name);
    bool is_valid = length <= OB_MAX_KEY_NAME && isalnum((unsigned char)name[0]);
    for (size_t i = 0; is_valid && i <= length; i++) {
        key->name[i] = (char)(name[i] == '_' ? '-' : tolower((unsigned char)name[i]));
        is_valid = isalnum((unsigned char)key->name[i]) || strchr("-.@", key->name[i]) != NULL;
    }
    if (!is_valid)
        return ob_error_set(error, OB_INVALID,
                            "\"%.20s\" cannot name a key; use up to %d ASCII letters, digits and -.@, and start with a "
                            "letter or digit",
                            name, OB_MAX_KEY_NAME);
    if (strcmp(key->name, OB_OWNER_NAME) == 0)
        return ob_error_set(error, OB_INVALID, OB_OWNER_NAME " is the key in the server's key file; name another");
    return OB_OK;
}

static bool set_secret(ob_key_terms *key, const char *text)
{
    return ob_key_parse(text, strlen(text), &key->secret);
}

/* A day alone lasts to its end. Without a zone, the time is UTC. */
static bool set_expiry(ob_key_terms *key, const char *text)
{
    static const char *const forms[] = {"%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M:%S",
                                        "%Y-%m-%d %H:%M"};
    char upper[64] = "";
    for (size_t i = 0; i < sizeof upper - 1 && text[i] != '\0'; i++)
        upper[i] = (char)toupper((unsigned char)text[i]);
    for (size_t i = 0; i < OB_COUNT(forms) && strspn(upper, DIGITS) == 4; i++) {
        struct tm parts = {0};
        const char *rest = strptime(upper, forms[i], &parts);
        if (rest != NULL && i > 0 && *rest != '\0')
            rest = strptime(rest, " %z", &parts);
        if (rest == NULL || *rest != '\0')
            continue;
        int day = parts.tm_mday;
        long offset = parts.tm_gmtoff;
        key->expires = timegm(&parts) - offset + (i == 0 ? 24 * 3600 - 1 : 0);
        return parts.tm_mday == day && key->expires > 0; /* `timegm` would move 30 February */
    }
    return false;
}

static bool is_gpu(const char *entry)
{
    size_t length = strlen(entry), prefix = strlen("GPU-");
    if (strncasecmp(entry, "GPU-", prefix) == 0)
        return length >= prefix + 8 && length < OB_GPU_NAME_SIZE &&
               strspn(entry + prefix, DIGITS "abcdefABCDEF-") == length - prefix;
    return length > 0 && length <= 2 && strspn(entry, DIGITS) == length && (entry[0] != '0' || length == 1);
}

static bool set_gpus(ob_key_terms *key, const char *text)
{
    size_t used = 0;
    for (size_t i = 0; i < ob_list_length(text); i++) {
        char entry[OB_MAX_SETTING];
        ob_list_pick(text, i, entry);
        used += (size_t)snprintf(key->gpus + used, sizeof key->gpus - used, "%s%s", i > 0 ? "," : "", entry);
        if (!is_gpu(entry) || used >= sizeof key->gpus)
            return false;
    }
    return used > 0;
}

/* Whoever writes 8 does not mean bytes. */
static bool parse_limit(const char *text, uint64_t *bytes)
{
    return ob_parse_size(text, bytes) && *bytes >= MIB;
}

static bool set_memory(ob_key_terms *key, const char *text)
{
    return parse_limit(text, &key->memory);
}

static bool parse_limit_or_none(const char *text, uint64_t *bytes)
{
    *bytes = OB_UNLIMITED;
    return strcasecmp(text, "unlimited") == 0 || parse_limit(text, bytes);
}

static bool set_host_memory(ob_key_terms *key, const char *text)
{
    return parse_limit_or_none(text, &key->host_memory);
}

static bool set_store(ob_key_terms *key, const char *text)
{
    return parse_limit_or_none(text, &key->store);
}

static bool set_sessions(ob_key_terms *key, const char *text)
{
    uint64_t count = 0;
    bool is_valid = ob_parse_count(text, OB_MAX_SESSIONS, &count) && count > 0;
    key->sessions = (unsigned)count;
    return is_valid;
}

ob_status ob_key_terms_set(ob_key_terms *key, const char *term, const char *value, ob_error *error)
{
    static const struct {
        const char *name, *usual;
        bool (*set)(ob_key_terms *key, const char *text);
        const char *expected;
    } terms[OB_KEY_TERMS] = {
        {"key", NULL, set_secret, "64 hexadecimal digits"},
        {"expires", "never", set_expiry, "a day such as 2030-01-31, a time such as 2030-01-31T12:00Z, or never"},
        {"gpus", "all", set_gpus, "numbers or UUIDs from `nvidia-smi -L` with commas between, or all"},
        {"memory", "unlimited", set_memory, "a size such as 512MiB or 20GiB, or unlimited"},
        {"sessions", "unlimited", set_sessions, "a number from 1 to 1024, or unlimited"},
        {"host-memory", "default", set_host_memory, "a size such as 512MiB or 20GiB, unlimited, or default"},
        {"store-memory", "default", set_store, "a size such as 512MiB or 20GiB, unlimited, or default"},
    };
    ob_nearest nearest = {.typed = term};
    for (size_t i = 0; i < OB_COUNT(terms); i++) {
        ob_nearest_offer(&nearest, terms[i].name);
        if (strcmp(term, terms[i].name) != 0)
            continue;
        if ((terms[i].usual != NULL && strcasecmp(value, terms[i].usual) == 0) || terms[i].set(key, value))
            return OB_OK;
        return ob_error_set(error, OB_INVALID, "%s must be %s", term, terms[i].expected);
    }
    /* Only the start, which gives nothing away if it is a key on a line of its own. */
    return ob_error_set(error, OB_INVALID, "unknown setting %.12s; the nearest is %s", term, nearest.name);
}

ob_time_text ob_time_format(time_t when)
{
    ob_time_text result = {0};
    strftime(result.text, sizeof result.text, "%FT%TZ", gmtime_r(&when, &(struct tm){0}));
    return result;
}

static void write_limit(const char *term, uint64_t bytes, FILE *to)
{
    uint64_t rounded = 0;
    if (bytes == OB_UNLIMITED)
        fprintf(to, "%s = unlimited\n", term);
    else if (bytes != 0 && ob_parse_size(ob_format_size(bytes).text, &rounded) && rounded == bytes)
        fprintf(to, "%s = %s\n", term, ob_format_size(bytes).text);
    else if (bytes != 0)
        fprintf(to, "%s = %" PRIu64 "\n", term, bytes);
}

void ob_key_terms_write(const ob_key_terms *key, FILE *to)
{
    fprintf(to, "[%s]\nkey = %s\n", key->name, ob_key_format(&key->secret).text);
    if (key->expires != 0)
        fprintf(to, "expires = %s\n", ob_time_format(key->expires).text);
    if (key->gpus[0] != '\0')
        fprintf(to, "gpus = %s\n", key->gpus);
    write_limit("memory", key->memory, to);
    if (key->sessions != 0)
        fprintf(to, "sessions = %u\n", key->sessions);
    write_limit("host-memory", key->host_memory, to);
    write_limit("store-memory", key->store, to);
}
