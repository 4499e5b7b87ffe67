/* rdma:// */
#pragma once

#include "link/core/transport.h"

extern const ob_transport ob_rdma_transport;
