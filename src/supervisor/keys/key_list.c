#include "supervisor/keys/key_list.h"

#include <string.h>

#include "job/key.h"

/* A slip of the hand leaves one quarter of a key whole, and chance makes none. */
static bool has_part_of(const char *digits, const ob_key_text *key)
{
    enum { PART = OB_KEY_DIGITS / 4 };
    for (size_t at = 0; at < OB_KEY_DIGITS; at += PART) {
        if (memmem(digits, strlen(digits), key->text + at, PART) != NULL)
            return true;
    }
    return false;
}

ob_key_trace ob_key_list_trace(const ob_key_list *list, const ob_secret *secret)
{
    for (size_t i = 0; i < list->count; i++) {
        if (ob_secret_equal(&list->keys[i].secret, secret))
            return OB_KEY_LISTED;
    }
    ob_key_text key = ob_key_format(secret);
    return strstr(list->faulty_digits, key.text) != NULL ? OB_KEY_BESIDE_MISTAKE
           : has_part_of(list->faulty_digits, &key)      ? OB_KEY_MISTYPED
           : has_part_of(list->all_digits, &key)         ? OB_KEY_MENTIONED
                                                         : OB_KEY_ABSENT;
}
