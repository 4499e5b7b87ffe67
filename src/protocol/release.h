/* Outboard's release as a number, which is greater for a later one. */
#pragma once

#include <stdint.h>

typedef struct ob_release_text {
    char text[sizeof "1023.1023.1023"];
} ob_release_text;

uint32_t ob_release_own(void);
ob_release_text ob_release_format(uint32_t release);

/* What to tell the user of a client and a server that disagree. Zero stands for a release that is not known. */
const char *ob_release_advice(uint32_t client, uint32_t server);
