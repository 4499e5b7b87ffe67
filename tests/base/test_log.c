/* Any text makes one whole line of the log. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>
#include <yyjson.h>

#include <cmocka.h>

#include "base/log.h"

static int ends[2];
static char line[16 << 10];

static size_t log_line(const char *text)
{
    ob_log_with((ob_log_fields){text, text, text, UINT64_MAX}, "%s", text);
    ssize_t size = read(ends[0], line, sizeof line - 1);
    assert_true(size > 0);
    line[size] = '\0';
    assert_ptr_equal(strchr(line, '\n'), line + size - 1);
    return (size_t)size;
}

static const char *repeated(char byte, size_t count)
{
    static char text[2 * OB_LOG_MAX_TEXT];
    text[count] = '\0';
    return memset(text, byte, count);
}

static void a_plain_line_escapes_only_control_characters(void **state)
{
    (void)state;
    log_line("caf\u00e9 \xff%s\n\x1b");
    assert_string_equal(line, "outboard: caf\u00e9 \xff%s\\x0a\\x1b\n");
    assert_int_equal(log_line(repeated('\n', OB_LOG_MAX_TEXT)), strlen("outboard: \n") + 4UL * (OB_LOG_MAX_TEXT - 1));
}

static void expect_message(const char *text, const char *message)
{
    size_t size = log_line(text);
    yyjson_doc *doc = yyjson_read(line, size, 0);
    assert_non_null(doc);
    assert_string_equal(yyjson_get_str(yyjson_obj_get(yyjson_doc_get_root(doc), "message")), message);
    yyjson_doc_free(doc);
}

static void a_json_line_is_json_at_any_length(void **state)
{
    (void)state;
    ob_log_as_json((ob_log_fields){0});
    expect_message("caf\u00e9 \U0001f600 \"\\\n", "caf\u00e9 \U0001f600 \"\\\n");
    expect_message("\xc0\x80 \xf4\x90\x80\x80 \xe2\x82", "\ufffd\ufffd \ufffd\ufffd\ufffd\ufffd \ufffd\ufffd");
    for (size_t length = 0; length < OB_LOG_MAX_TEXT; length++) {
        const char *text = repeated('\x01', length);
        expect_message(text, text);
    }
}

int main(void)
{
    if (pipe(ends) != 0)
        return 1;
    ob_log_redirect(ends[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_plain_line_escapes_only_control_characters),
        cmocka_unit_test(a_json_line_is_json_at_any_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
