/* Moving the contents of arrays, and texture and surface objects, whose numbers kernels hold. */
#pragma once

#include "server/handover/record.h"

void ob_textures_start(void);
void ob_textures_forget_context(ob_handle context);

/* While no command runs. */
ob_status ob_textures_send(ob_error *error);

void ob_textures_take_array(ob_reader *record);
void ob_textures_take(ob_reader *record);
