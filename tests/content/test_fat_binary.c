/* Which entries of a fat binary are kept for which GPUs. A fat binary is written as its entries: c90a is a cubin for
 * sm_90a, p80 is PTX, and i80 is LTO-IR. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/compiler.h"
#include "protocol/fat_binary.h"

enum { ROOM = 4096, HEAD = 16, ENTRY_HEAD = 64, ENTRY = ENTRY_HEAD + 8 };
enum { KIND = 0, VERSION = 2, HEAD_SIZE = 4, PAYLOAD_SIZE = 8, CODE_MINOR = 24, ARCHITECTURE = 28, FLAGS = 40 };

static size_t build(const char *text, uint8_t image[ROOM])
{
    size_t size = HEAD;
    memset(image, 0, ROOM);
    for (char *end; *text != '\0'; text = end + strspn(end, "af "), size += ENTRY) {
        uint8_t *entry = image + size;
        entry[KIND] = *text == 'p' ? 1 : *text == 'c' ? 2 : 8;
        entry[VERSION] = entry[VERSION + 1] = entry[CODE_MINOR + 2] = 1;
        entry[HEAD_SIZE] = ENTRY_HEAD;
        entry[PAYLOAD_SIZE] = entry[CODE_MINOR] = 8;
        entry[ENTRY_HEAD] = entry[ARCHITECTURE] = (uint8_t)strtoul(text + 1, &end, 10);
        entry[FLAGS] = 0x11;
        entry[FLAGS + 2] = *end == 'a' ? 0x10 : *end == 'f' ? 0x20 : 0;
    }
    memcpy(image, (uint64_t[]){UINT64_C(0x00100001ba55ed50), size - HEAD}, HEAD);
    return size;
}

static void only_what_may_be_chosen_is_kept(void **state)
{
    (void)state;
    static const char library[] = "c75 c80 c86 c90 c100 p120 c120";
    const struct {
        const char *whole, *kept;
        ob_code_targets targets;
        bool is_ready;
    } cases[] = {
        {library, "c90", {1, {90}, false}, true},
        {library, "c75 c90", {3, {90, 75, 90}, false}, true},
        {library, "c86", {1, {89}, false}, false},
        {library, "c80 c86", {2, {89, 80}, false}, false},
        {library, "c80 c86", {1, {87}, false}, false},
        {library, "c120", {1, {120}, false}, true},
        {library, "c100 p120 c120", {1, {121}, false}, false},
        {library, "c100 c120", {1, {103}, false}, false},
        {"c80 p80 c90 c90a p90a c100f", "c90 c90a", {1, {90}, false}, true},
        {"c80 p80 c90 c90a p90a c100f", "p80 c100f", {1, {103}, false}, false},
        {"c75 p75 c80 p80 p100", "p75 p80", {1, {90}, false}, false},
        {"c75 c80 p86", "c80 p86", {1, {86}, false}, false},
        {"c80 i80 c90 p90 i90 i100", "c90", {1, {90}, false}, true},
        {"c80 i80 c90 p90 i90 i100", "i80 c90 p90 i90", {1, {90}, true}, false},
        {"p100f p101a p120", "p101a", {1, {110}, false}, false},
        {"c80 c100 p100 p120", "c80 p100", {1, {90}, false}, false}, /* nothing fits */
        {"c75 c80 c90", "c75 c90", {2, {90, 100}, false}, false},
    };
    for (size_t i = 0; i < OB_COUNT(cases); i++) {
        uint8_t whole[ROOM], expected[ROOM], trimmed[ROOM];
        size_t size = build(cases[i].whole, whole), kept = build(cases[i].kept, expected);
        if (ob_fat_binary_trim(whole, size, &cases[i].targets, trimmed) != kept || memcmp(trimmed, expected, kept) != 0)
            fail_msg("case %zu does not leave %s", i, cases[i].kept);
        assert_int_equal(ob_fat_binary_trim(whole, size, &cases[i].targets, NULL), kept);
        assert_int_equal(ob_fat_binary_trim(trimmed, kept, &cases[i].targets, NULL), 0);
        assert_int_equal(ob_fat_binary_is_ready(whole, size, &cases[i].targets), cases[i].is_ready);
    }
}

static void what_is_not_understood_goes_whole(void **state)
{
    (void)state;
    const ob_code_targets hopper = {1, {90}, false};
    const struct {
        size_t at;
        uint8_t value;
    } changes[] = {
        {0, 0},
        {4, 2},
        {6, 24},
        {HEAD + KIND, 16},
        {HEAD + VERSION, 2},
        {HEAD + HEAD_SIZE, 56},
        {HEAD + PAYLOAD_SIZE, 4},
        {HEAD + PAYLOAD_SIZE + 7, 255},
        {HEAD + CODE_MINOR, 9},
        {HEAD + FLAGS, 0x10},
        {HEAD + FLAGS + 4, 1},
    };
    uint8_t image[ROOM];
    for (size_t i = 0; i < OB_COUNT(changes); i++) {
        size_t size = build("c80 c90", image);
        image[changes[i].at] = changes[i].value;
        assert_int_equal(ob_fat_binary_trim(image, size, &hopper, NULL), 0);
        assert_false(ob_fat_binary_is_ready(image, size, &hopper));
    }
    size_t size = build("c80 c90", image);
    assert_int_equal(ob_fat_binary_trim(image, size, &hopper, NULL), HEAD + ENTRY);
    assert_int_equal(ob_fat_binary_trim(image, size - 1, &hopper, NULL), 0);
    assert_int_equal(ob_fat_binary_trim(image, size, &(ob_code_targets){0}, NULL), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_what_may_be_chosen_is_kept),
        cmocka_unit_test(what_is_not_understood_goes_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
