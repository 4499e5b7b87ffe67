/* What is read in the cubin of varied_kernels.cu, and that no damage makes the reader stray. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/compiler.h"
#include "base/table.h"
#include "protocol/fat_binary.h"

enum { ROOM = 1 << 20, RESERVED_SHARED = 1024 };

static const char *const paths[] = {"varied_kernels.none.fatbin", "varied_kernels.speed.fatbin",
                                    "varied_kernels.default.fatbin"};

/* In a block of just its size, so that a sanitizer sees any read past it. */
static uint8_t *read_file(const char *path, size_t *size)
{
    uint8_t *bytes = malloc(ROOM);
    FILE *file = fopen(path, "rbe");
    assert_true(bytes != NULL && file != NULL);
    *size = fread(bytes, 1, ROOM, file);
    fclose(file);
    return realloc(bytes, ob_max(*size, 1));
}

static const ob_cubin_kernel *find(const ob_cubin *cubin, const char *name)
{
    const ob_cubin_kernel *kernel = ob_cubin_find(cubin, ob_hash(0, name, strlen(name)));
    assert_non_null(kernel);
    return kernel;
}

static void expect_parameters(const ob_cubin *cubin, const char *name, const char *wanted)
{
    const ob_cubin_kernel *kernel = find(cubin, name);
    char text[256] = "";
    for (uint32_t i = 0; i < kernel->parameter_count; i++) {
        ob_cubin_parameter each = ob_cubin_parameters(cubin, kernel)[i];
        snprintf(text + strlen(text), sizeof text - strlen(text), "%u+%u ", each.offset, each.size);
    }
    assert_string_equal(text, wanted);
}

static void kernels_are_read_as_their_source_has_them(void **state)
{
    (void)state;
    for (size_t i = 0, size; i < OB_COUNT(paths); i++) {
        uint8_t *image = read_file(paths[i], &size);
        assert_null(ob_image_read_cubin(image, size, 89, ROOM));
        ob_cubin *cubin = ob_image_read_cubin(image, size, 90, ROOM);
        assert_non_null(cubin);
        assert_int_equal(cubin->ptx_architecture, 90);
        assert_int_equal(cubin->constant_bytes, 400);
        assert_null(ob_cubin_find(cubin, ob_hash(0, "vprintf", strlen("vprintf"))));
        expect_parameters(cubin, "empty", "");
        expect_parameters(cubin, "mixed", "0+1 1+3 8+8 16+2 24+8 ");
        expect_parameters(cubin, "large", "0+4 4+6000 6008+8 ");
        assert_int_equal(find(cubin, "shared")->shared_bytes, RESERVED_SHARED + 400);
        assert_int_equal(find(cubin, "stack")->stack_bytes, 312);
        assert_in_range(find(cubin, "registers")->registers, 101, 128);
        assert_int_equal(find(cubin, "bounded")->most_threads, 96);
        assert_int_equal(find(cubin, "small_clusters")->most_blocks, 4);
        assert_memory_equal(find(cubin, "fixed_clusters")->cluster, ((uint32_t[]){2, 2, 1}), 3 * sizeof(uint32_t));
        ob_cubin_free(cubin);
        if (i > 0)
            assert_null(ob_image_read_cubin(image, size, 90, size));
        free(image);
    }
}

static void damage_is_survived_and_often_seen(void **state)
{
    (void)state;
    enum { TRIES = 3000 };
    unsigned seed = 1;
    for (size_t i = 0, size; i < OB_COUNT(paths); i++) {
        uint8_t *image = read_file(paths[i], &size);
        unsigned refused = 0;
        for (int try = 0; try < TRIES; try++) {
            size_t at = (size_t)rand_r(&seed) % size;
            uint8_t change = (uint8_t)(1 + rand_r(&seed) % UINT8_MAX);
            image[at] ^= change;
            ob_cubin *cubin = ob_image_read_cubin(image, size, 90, ROOM);
            refused += cubin == NULL;
            ob_cubin_free(cubin);
            image[at] ^= change;
        }
        assert_in_range(refused, TRIES / 20, TRIES - 1); /* the code itself is not looked at */
        assert_null(ob_image_read_cubin(image, size - 1, 90, ROOM));
        free(image);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_are_read_as_their_source_has_them),
        cmocka_unit_test(damage_is_survived_and_often_seen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
