/* NumPy's .npy files, for plain types in row-major order. */
#pragma once

#include <outboard/store.h>
#include <stdbool.h>

enum { OB_NPY_MAX_HEADER = 512 }; /* of those that we write */

bool ob_npy_is(const uint8_t *bytes, size_t size);

/* Sets the tensor's type, shape and data. Returns what is wrong with the file, or null. */
const char *ob_npy_parse(uint8_t *bytes, size_t size, ob_tensor *tensor);

/* Returns the header's size, or 0 if NumPy has no such type. */
size_t ob_npy_format(const ob_tensor *tensor, char header[OB_NPY_MAX_HEADER]);

/* Reads counts with commas between, as in "3, 4" or "3,", and returns where they end. Null if they are too many. */
const char *ob_shape_parse(const char *text, ob_tensor *tensor);
