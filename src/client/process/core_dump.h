/* GPU core dumps. The worker sends each one; its file's name, and whether to abort, are known only here. */
#pragma once

#include "client/session/session.h"

/* Call before a context gets these flags. False if they are not supported, which it says once. */
bool ob_core_dump_admits(unsigned context_flags);

ob_status ob_core_dump_receive(ob_session *session, const ob_notice *notice);
