/* What Linux says of this machine's memory. A control group's limit counts as the machine's size. All in bytes. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

uint64_t ob_machine_memory_total(void);
uint64_t ob_machine_memory_available(void);

/* What the process holds that the kernel cannot drop: anonymous and shared memory. */
uint64_t ob_machine_memory_held_by(pid_t process);
