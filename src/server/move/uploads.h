/* Where parcels have landed in device memory. A cache has pieces as uploads cut them, so a move cuts there too. These
 * are only hints: the memory may have changed or gone since. Any thread may call them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct ob_upload_place {
    uint64_t start, end;
} ob_upload_place;

void ob_uploads_note(uint64_t address, size_t size);

/* The first that starts at or after the address; all zeroes if there is none. */
ob_upload_place ob_uploads_from(uint64_t address);
