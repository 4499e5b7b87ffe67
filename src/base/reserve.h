/* Keeping addresses free of other mappings, at no cost in memory. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `placement` is MAP_FIXED, which drops whatever is there, or MAP_FIXED_NOREPLACE. */
bool ob_reserve_addresses(uint64_t address, size_t size, int placement);

/* The power of two below which this process's addresses lie. */
uint64_t ob_address_space_end(void);
