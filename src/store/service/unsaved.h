/* A record of which tensors and rows of a space have changed since it was last saved, so that writeback need write
 * only those. The caller holds the space's lock for writing. */
#pragma once

#include "store/service/history.h"

typedef struct ob_space ob_space;
typedef struct ob_stored_tensor ob_stored_tensor;

/* Of one tensor. All zeroes is no change. */
typedef struct ob_unsaved {
    uint64_t bytes; /* roughly what saving it writes; never 0 for a change */
    uint64_t *rows; /* a bit for each row of this server's part; null if all of it has changed, or it is gone */
    size_t word_count, row_count;
} ob_unsaved;

/* Roughly what the newest version of a tensor takes in a file. */
uint64_t ob_stored_tensor_file_size(const ob_stored_tensor *stored);

/* After a commit has changed those `rows` of the `part_rows` that this server has, or with null all of the tensor. */
void ob_unsaved_note(ob_space *space, ob_stored_tensor *stored, const ob_row_set *rows, size_t part_rows);

/* Moves each tensor's `unsaved` into its `being_saved`, which a save that failed has left as it was. Returns those
 * tensors, for the caller to free; null without memory. They last until `ob_unsaved_drop`. */
ob_stored_tensor **ob_unsaved_take(ob_space *space, size_t *count, uint64_t *bytes);

/* Once they are saved. */
void ob_unsaved_drop(ob_space *space, ob_stored_tensor *const *taken, size_t count);
