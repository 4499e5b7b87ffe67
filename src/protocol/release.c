#include "protocol/release.h"

#include <stdio.h>
#include <stdlib.h>

enum { PARTS = 3, PART_BITS = 10, LARGEST_PART = (1 << PART_BITS) - 1 };

uint32_t ob_release_own(void)
{
    uint32_t release = 0;
    char *rest = "." OB_VERSION_STRING;
    for (int part = 0; part < PARTS; part++)
        release = release << PART_BITS | (uint32_t)strtoul(rest + 1, &rest, 10);
    return release;
}

ob_release_text ob_release_format(uint32_t release)
{
    ob_release_text result;
    snprintf(result.text, sizeof result.text, "%u.%u.%u", release >> 2 * PART_BITS & LARGEST_PART,
             release >> PART_BITS & LARGEST_PART, release & LARGEST_PART);
    return result;
}

const char *ob_release_advice(uint32_t client, uint32_t server)
{
    if (client == 0 || server == 0 || client == server)
        return "install the same build of Outboard on both";
    return client < server ? "upgrade Outboard on the client" : "upgrade Outboard on the server";
}
