/* What the client does with each kind of notice from a worker. */
#pragma once

#include "client/session/session.h"

extern const ob_session_hooks ob_client_hooks;
