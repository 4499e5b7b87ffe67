#include <unistd.h>

#include "generated/server_calls.h"
#include "server/core/accounting.h"

/* The key's NVML workers read it in nvml/worker.c. */
CUresult ob_serve_obIntroduce(unsigned pid, uint64_t pid_space)
{
    ob_own_account->client_pid = pid;
    ob_own_account->client_pid_space = pid_space;
    ob_own_account->worker_pid = (uint32_t)getpid();
    return CUDA_SUCCESS;
}
