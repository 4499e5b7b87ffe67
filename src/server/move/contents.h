/* Sending the bytes of device memory, each round only the pieces that differ from what was last sent. */
#pragma once

#include "server/placement/layout.h"

/* `regions` are as from `ob_layout_list`. */
ob_status ob_contents_send(const ob_buffer *regions, ob_error *error);

/* The next round sends everything. */
void ob_contents_forget(void);
