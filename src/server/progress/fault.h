/* Failures that no waiting call will carry to the client. */
#pragma once

#include "generated/calls.h"

/* A faulted stream writes no marks, so a thread asks the driver about contexts whose marks stay unreached. */
bool ob_fault_start(void);

/* Reports a posted command's failure, or any call's sticky error. */
void ob_fault_report(ob_handle context, unsigned op, CUresult result);

/* Brackets the destruction of a context, which that thread must not be asking about. */
void ob_fault_pause(void);
void ob_fault_resume(void);
