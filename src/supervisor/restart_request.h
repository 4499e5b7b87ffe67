/* How `outboard restart` asks a server on the same machine, which may be of another release, so none of this changes.
 * It sends the signal with a random value, and listens on the abstract socket of that number. The server connects at
 * once, and when it knows the outcome, writes one of the two letters and a line for the user. */
#pragma once

#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { OB_RESTART_SIGNAL = SIGUSR2, OB_RESTART_DONE = 'Y', OB_RESTART_FAILED = 'N' };

static inline socklen_t ob_restart_address(uint32_t number, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "outboard-restart-%08x", number);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}
