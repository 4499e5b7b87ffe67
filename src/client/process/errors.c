/* Error names come from the header; their texts from the server's driver. */
#include <stdlib.h>

#include "client/process/start.h"
#include "generated/client_calls.h"

CUresult ob_cuGetErrorName(ob_thread *thread, CUresult error, const char **pStr)
{
    (void)thread;
    if (pStr == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    *pStr = ob_result_name(error);
    return *pStr != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuGetErrorString(ob_thread *thread, CUresult error, const char **pStr)
{
    if (pStr != NULL && ob_connect(thread) == CUDA_SUCCESS) {
        for (const char *line = ob_driver.error_texts; *line != '\0'; line += strlen(line) + 1) {
            char *text;
            if (strtol(line, &text, 10) == (long)error && *text == ' ') {
                *pStr = text + 1;
                return CUDA_SUCCESS;
            }
        }
    }
    return ob_cuGetErrorName(thread, error, pStr);
}
