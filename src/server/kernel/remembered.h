/* The file in which a key's sessions keep answers for later ones. docs/internals/cache.md has its format. */
#pragma once

#include "generated/calls.h"

/* Chooses the file by the driver, its settings and these devices. Fills `answers`, of OB_MAX_REMEMBERED bytes, and
 * returns how many it used. Without a file there are none, and none are kept. */
size_t ob_remembered_open(const ob_device_facts *devices, int count, uint64_t format, uint8_t *answers);

void ob_remembered_forget_all(void);
