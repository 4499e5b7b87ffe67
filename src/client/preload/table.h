/* What the preloaded library gets from the shim's cuGetExportTable. */
#pragma once

#include <stddef.h>

#define OB_CUPTI_TABLE_ID "outboard's cupti" /* the 16 bytes of a CUuuid */

typedef struct ob_cupti_table {
    size_t size;
    void *(*find)(const char *name); /* null if it is not supported */
    int (*refuse)(const char *name); /* says so once, and returns CUPTI's error */
} ob_cupti_table;
