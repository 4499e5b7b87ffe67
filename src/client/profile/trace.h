/* The GPU's work as `outboard run --trace` shows it. */
#pragma once

#include "client/profile/observer.h"

void ob_trace_add_work(const ob_work *work);
