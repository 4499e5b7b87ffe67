/* tcp:// */
#pragma once

#include "link/core/transport.h"

extern const ob_transport ob_tcp_transport;
