#include "base/text.h"

#include <iconv.h>
#include <stdint.h>
#include <string.h>

#include "base/compiler.h"

static bool convert_utf16(char *bytes, size_t size, char **end)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return false;
    bool is_whole = iconv(converter, &bytes, &size, end, &(size_t){OB_TEXT_CAPACITY(size) - 1}) != (size_t)-1;
    iconv_close(converter);
    return is_whole;
}

bool ob_text_decode(const void *bytes, size_t size, char *text, size_t *length)
{
    char *end = text;
    bool is_whole = true;
    if (size >= 2 && (memcmp(bytes, "\xff\xfe", 2) == 0 || memcmp(bytes, "\xfe\xff", 2) == 0))
        is_whole = convert_utf16((char *)bytes, size, &end);
    else if (size > 0)
        end = mempcpy(text, bytes, size);
    *end = '\0';
    *length = (size_t)(end - text);
    return is_whole;
}

static size_t measure_space(const char *text)
{
    static const char *const spaces[] = {" ",      "\t",     "\r",     "\n",     "\x1a",
                                         "\ufeff", "\u200b", "\u00a0", "\u202f", "\u3000"};
    for (size_t i = 0; i < OB_COUNT(spaces); i++) {
        if (strncmp(text, spaces[i], strlen(spaces[i])) == 0)
            return strlen(spaces[i]);
    }
    return 0;
}

size_t ob_text_span_spaces(const char *text)
{
    size_t span = 0;
    for (size_t size; (size = measure_space(text + span)) > 0;)
        span += size;
    return span;
}
