/* What the store's client and its service share: how they report failures, a tensor's spec (its type and shape), the
 * rules for names, and which of several servers has which rows. */
#pragma once

#include <outboard/store.h>
#include <stdbool.h>

#include "base/compiler.h"

#define OB_MAX_TENSOR_BYTES ((uint64_t)1 << 46)

#define OB_RAISE_KEY_LIMIT "have the server's owner raise the key's store-memory"

/* A failure, in words for the user. All zeroes is none. */
typedef struct ob_failure {
    ob_store_result result;
    char message[500];
} ob_failure;

/* Keeps the first failure. Returns false. */
bool ob_fail(ob_failure *failure, ob_store_result result, const char *format, ...) OB_PRINTF(3, 4);
bool ob_fail_exhausted(ob_failure *failure);

/* Makes it the thread's `ob_last_error`, if it is one. */
ob_store_result ob_failure_report(const ob_failure *failure);

/* Copies a caller's struct that starts with its size, and may be null, into `own`. `first_size` is the size that it had
 * in the first release. */
bool ob_struct_import(void *own, size_t own_size, size_t first_size, const void *given, const char *name,
                      ob_failure *failure);

typedef struct ob_spec {
    ob_type type;
    uint32_t rank;
    int64_t shape[OB_TENSOR_MAX_RANK]; /* zero past the rank */
} ob_spec;

typedef struct ob_spec_text {
    char text[160];
} ob_spec_text;

ob_spec ob_spec_of(const ob_tensor *tensor);
void ob_spec_export(const ob_spec *spec, ob_tensor *tensor);

/* SIZE_MAX if it is not valid. */
size_t ob_spec_size(const ob_spec *spec);

/* SIZE_MAX for a scalar, or if a row is no whole number of bytes. */
size_t ob_spec_row_size(const ob_spec *spec);

bool ob_spec_equal(const ob_spec *a, const ob_spec *b);

/* Makes single FP4 values into PyTorch's pairs, which are the same bytes, if the last dimension is even. */
static inline void ob_pair_fp4(ob_type *type, uint32_t rank, int64_t *shape)
{
    if (type->code == OB_TYPE_FLOAT4_E2M1FN && type->lanes == 1 && rank > 0 && shape[rank - 1] % 2 == 0) {
        type->lanes = 2;
        shape[rank - 1] /= 2;
    }
}

/* Whether `given` is `stored`, or with `by_rows` some rows of it. A matrix of FP4 may be given paired or not. */
bool ob_spec_check(const char *name, const ob_spec *stored, const ob_spec *given, bool by_rows, ob_failure *failure);

/* As in "float32[3, 4]". */
ob_spec_text ob_spec_format(const ob_spec *spec);

/* `what` is "tensor", "space" and so on. */
bool ob_name_check(const char *name, size_t longest, const char *what, ob_failure *failure);

/* A server's place in its list. */
typedef struct ob_shard {
    uint32_t index, count;
} ob_shard;

/* What one server has of a tensor. Every server knows every spec, but may have none of the bytes. */
typedef struct ob_part {
    int64_t first_row, rows;
    size_t offset, size;
} ob_part;

ob_part ob_part_of(const char *name, const ob_spec *spec, ob_shard shard);

static inline bool ob_part_has_row(const ob_part *part, int64_t row)
{
    return row >= part->first_row && row - part->first_row < part->rows;
}

bool ob_rows_check(const char *name, const ob_spec *stored, const int64_t *rows, size_t count, ob_failure *failure);
