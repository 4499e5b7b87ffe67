/* libnvidia-encode.so.1. Every other function is in a table that the first of these would fill. */
#include "client/absent/absent.h"

enum { NO_ENCODE_DEVICE = 1 /* NV_ENC_ERR_NO_ENCODE_DEVICE */ };

static void explain(void)
{
    ob_absent_explain("NVENC, the GPU's video encoder,", "encode on the CPU");
}

OB_ABSENT(NvEncodeAPICreateInstance, NO_ENCODE_DEVICE)
OB_ABSENT(NvEncodeAPIGetMaxSupportedVersion, NO_ENCODE_DEVICE)
