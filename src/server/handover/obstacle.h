/* What keeps a session from moving for the rest of its life. */
#pragma once

#include "base/compiler.h"
#include "base/error.h"

/* Any thread may call these. The first reason stands. It follows "cannot move: ". */
void ob_move_forbid(const char *format, ...) OB_PRINTF(1, 2);
ob_status ob_move_check_forbidden(ob_error *error);
