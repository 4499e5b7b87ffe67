/* Moves a session to its standby when its worker asks: docs/internals/move.md. */
#pragma once

#include "client/session/session.h"

/* If the environment names a standby, tells the worker so. Call it before the driver is started, without the lock. */
CUresult ob_move_offer(ob_thread *thread);

ob_notice_handler ob_move_receive;
