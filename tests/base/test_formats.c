/* The wire's reader, module images and MD2. */
#include <elf.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "cudart/md2.h"
#include "protocol/image.h"
#include "protocol/wire.h"

static bool reads_back(const uint64_t *message, size_t size)
{
    uint8_t *copy = memcpy(malloc(size + 1), message, size); /* so that a sanitizer sees a read past the end */
    ob_reader reader = ob_reader_over(copy, size);
    uint16_t number;
    char five[5] = "";
    ob_get_value(&reader, &number, sizeof number);
    ob_get_block_into(&reader, five, sizeof five);
    ob_get_block_into(&reader, NULL, 0);
    const char *text = ob_get_string(&reader);
    bool whole = ob_reader_finished(&reader);
    if (whole) {
        assert_int_equal(number, 513);
        assert_memory_equal(five, "bytes", 5);
        assert_string_equal(text, "some text");
    }
    free(copy);
    return whole;
}

static void only_a_whole_message_reads_back(void **state)
{
    (void)state;
    uint64_t message[16] = {0};
    uint8_t *at = (uint8_t *)message;
    ob_put_value(&at, &(uint16_t){513}, 2);
    ob_put_block(&at, "bytes", 5);
    ob_put_block(&at, NULL, 99);
    ob_put_block(&at, "some text", 10);
    size_t size = (size_t)(at - (uint8_t *)message);
    for (size_t given = 0; given <= sizeof message; given++)
        assert_int_equal(reads_back(message, given), given == size);

    const uint64_t wrong_lengths[] = {6, 1000, UINT64_MAX - 3, OB_WIRE_NULL};
    for (size_t i = 0; i < OB_COUNT(wrong_lengths); i++) {
        message[1] = wrong_lengths[i];
        assert_false(reads_back(message, size));
    }
    message[1] = 5;
    message[4] = 9; /* text with no end */
    assert_false(reads_back(message, size));
}

static void a_count_cannot_overflow_a_size(void **state)
{
    (void)state;
    assert_int_equal(ob_array_size(3, 72), 216);
    assert_int_equal(ob_array_size(UINT64_C(1) << 61, 8), OB_WIRE_TOO_LARGE);
    assert_int_equal(ob_array_size((uint64_t)-1, 1), OB_WIRE_TOO_LARGE);
}

static void expect_image_size(const void *image, size_t size)
{
    assert_int_equal(ob_image_size(image, SIZE_MAX), size);
    assert_int_equal(ob_image_size(image, size), size);
    assert_int_equal(ob_image_size(image, size - 1), 0);
}

static void an_image_knows_its_length(void **state)
{
    (void)state;
    expect_image_size(".version 8.0", 13);
    const uint64_t fat_binary[6] = {0x00100001ba55ed50, 32};
    expect_image_size(fat_binary, 48);

    struct {
        Elf64_Ehdr head;
        Elf64_Shdr sections[3];
        Elf64_Phdr segment;
        uint8_t tail[40];
    } cubin = {
        .head = {.e_ident = ELFMAG, .e_shoff = 64, .e_shnum = 3, .e_phoff = 256, .e_phnum = 1, .e_phentsize = 56}};
    cubin.sections[1] = (Elf64_Shdr){.sh_type = SHT_NOBITS, .sh_offset = 64, .sh_size = 1 << 20};
    expect_image_size(&cubin, 312);
    cubin.sections[2] = (Elf64_Shdr){.sh_type = SHT_PROGBITS, .sh_offset = 312, .sh_size = 40};
    expect_image_size(&cubin, 352);
    cubin.sections[2].sh_size = UINT64_MAX;
    assert_int_equal(ob_image_size(&cubin, sizeof cubin), 0);
}

static void md2_gives_the_rfcs_digests(void **state)
{
    (void)state;
    const char *examples[][2] = {
        {"", "8350e5a3e24c153df2275c9f80692773"},
        {"abc", "da853b0d3f88d99b30283a69e6ded6bb"},
        {"abcdefghijklmnopqrstuvwxyz", "4e8ddff3650292ab5a4108c3aa47940b"},
    };
    for (size_t i = 0; i < OB_COUNT(examples); i++) {
        uint8_t digest[OB_MD2_SIZE];
        char hex[2 * OB_MD2_SIZE + 1];
        ob_md2(examples[i][0], strlen(examples[i][0]), digest);
        for (size_t k = 0; k < sizeof digest; k++)
            snprintf(hex + 2 * k, 3, "%02x", digest[k]);
        assert_string_equal(hex, examples[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_a_whole_message_reads_back),
        cmocka_unit_test(a_count_cannot_overflow_a_size),
        cmocka_unit_test(an_image_knows_its_length),
        cmocka_unit_test(md2_gives_the_rfcs_digests),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
