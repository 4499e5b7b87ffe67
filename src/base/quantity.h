/* Sizes and times, as people type and read them. Units may be in any letter case, and follow a space. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct ob_quantity_text {
    char text[32];
} ob_quantity_text;

/* As in 512M, 2GiB or 1.5 GB. K, M, G and T are powers of 1024, with or without the B. */
bool ob_parse_size(const char *text, uint64_t *bytes);

/* As in 90, 90s, 10m, 8h, 30d or 2w; at most a hundred years. */
bool ob_parse_duration(const char *text, int64_t *nanoseconds);

/* A whole number, at most `most`. */
bool ob_parse_count(const char *text, uint64_t most, uint64_t *count);

/* Rounded, as in "1.5 GiB" and "12m". */
ob_quantity_text ob_format_size(uint64_t bytes);
ob_quantity_text ob_format_duration(int64_t nanoseconds);

/* In powers of 1000, as transfers are measured: "1.5 GB". */
ob_quantity_text ob_format_decimal_size(double bytes);
