/* libnvcuvid.so.1 */
#include "client/absent/absent.h"

enum { NOT_SUPPORTED = 801 /* CUDA_ERROR_NOT_SUPPORTED */, STATE_ERROR = -1 /* cudaVideoState_Error */ };

static void explain(void)
{
    ob_absent_explain("NVDEC, the GPU's video decoder,", "decode on the CPU");
}

OB_ABSENT(cuvidCreateDecoder, NOT_SUPPORTED)
OB_ABSENT(cuvidCreateVideoParser, NOT_SUPPORTED)
OB_ABSENT(cuvidCreateVideoSource, NOT_SUPPORTED)
OB_ABSENT(cuvidCreateVideoSourceW, NOT_SUPPORTED)
OB_ABSENT(cuvidCtxLock, NOT_SUPPORTED)
OB_ABSENT(cuvidCtxLockCreate, NOT_SUPPORTED)
OB_ABSENT(cuvidCtxLockDestroy, NOT_SUPPORTED)
OB_ABSENT(cuvidCtxUnlock, NOT_SUPPORTED)
OB_ABSENT(cuvidDecodePicture, NOT_SUPPORTED)
OB_ABSENT(cuvidDecodePictureAsync, NOT_SUPPORTED)
OB_ABSENT(cuvidDestroyDecoder, NOT_SUPPORTED)
OB_ABSENT(cuvidDestroyVideoParser, NOT_SUPPORTED)
OB_ABSENT(cuvidDestroyVideoSource, NOT_SUPPORTED)
OB_ABSENT(cuvidGetDecodeStatus, NOT_SUPPORTED)
OB_ABSENT(cuvidGetDecoderCaps, NOT_SUPPORTED)
OB_ABSENT(cuvidGetSourceAudioFormat, NOT_SUPPORTED)
OB_ABSENT(cuvidGetSourceVideoFormat, NOT_SUPPORTED)
OB_ABSENT(cuvidMapVideoFrame, NOT_SUPPORTED)
OB_ABSENT(cuvidMapVideoFrame64, NOT_SUPPORTED)
OB_ABSENT(cuvidParseVideoData, NOT_SUPPORTED)
OB_ABSENT(cuvidReconfigureDecoder, NOT_SUPPORTED)
OB_ABSENT(cuvidRegisterDecodeSurfaces, NOT_SUPPORTED)
OB_ABSENT(cuvidSetVideoSourceState, NOT_SUPPORTED)
OB_ABSENT(cuvidUnmapVideoFrame, NOT_SUPPORTED)
OB_ABSENT(cuvidUnmapVideoFrame64, NOT_SUPPORTED)
OB_ABSENT(cuvidGetVideoSourceState, STATE_ERROR)

/* Each nvJPEG handle asks these two about the hardware JPEG decoder, and calls them without checking that they exist.
 * When they fail it decodes with kernels, so nothing is said. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
OB_EXPORT int __std_2U4S4U_X08(void)
{
    return NOT_SUPPORTED;
}

OB_EXPORT int __std_2U4S4AD_X08(void)
{
    return NOT_SUPPORTED;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
