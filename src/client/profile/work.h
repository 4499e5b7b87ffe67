/* Takes in what a worker has timed, and passes it to the observer and to the job's trace. */
#pragma once

#include "client/session/session.h"

ob_notice_handler ob_work_receive;
