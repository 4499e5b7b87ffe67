/* Copies of boxes between any two kinds of memory, by the rules of copy.h. The caller holds the client's lock. */
#pragma once

#include "client/transfer/box_transfer.h"

/* Given `box`, `kind` and `stream`, fills in the places. Fails if the driver would refuse the copy at once. */
CUresult ob_box_copy_plan(const ob_thread *thread, ob_box_copy *copy);

CUresult ob_box_copy_run(ob_thread *thread, ob_box_copy *copy, bool blocking);
