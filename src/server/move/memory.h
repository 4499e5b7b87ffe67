/* Sending the list of a session's device memory, and making the same on the other side. */
#pragma once

#include "server/placement/layout.h"

/* `regions` are as from `ob_layout_list`. */
ob_status ob_memory_send(const ob_buffer *regions, ob_error *error);

/* Which allocations the program holds handles of. While no command runs. */
ob_status ob_memory_send_names(ob_error *error);

/* Frees what is no longer listed, and makes what is new. */
void ob_memory_take(ob_reader *record);
void ob_memory_take_names(ob_reader *record);
void ob_memory_take_bytes(ob_reader *record);
void ob_memory_take_uploaded_bytes(ob_reader *record);
void ob_memory_take_zeros(ob_reader *record);
void ob_memory_await_writes(void);
