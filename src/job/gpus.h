/* Numbers and names of GPUs: how the GPUs of several servers make one list, and which of a list's GPUs a value of
 * CUDA_VISIBLE_DEVICES selects. CUDA, NVML and nvidia-smi all follow these rules. The functions keep no state. */
#pragma once

#include "job/servers.h"

/* The joined list has the first server's GPUs in that server's order, then the second's, and so on. */
typedef struct ob_gpu_counts {
    unsigned of[OB_MAX_SERVERS];
} ob_gpu_counts;

typedef struct ob_gpu_place {
    size_t server;
    unsigned index; /* among that server's own */
} ob_gpu_place;

/* The joined index of that server's GPU 0. With the number of servers, the length of the list. */
unsigned ob_gpus_before(const ob_gpu_counts *counts, size_t server);

/* Where a GPU of the joined list is. An index past the end is past the end of the last server's GPUs too, so that
 * server refuses it in its own way. The last server's count is not read. */
ob_gpu_place ob_gpus_place(const ob_gpu_counts *counts, size_t servers, unsigned joined_index);

/* A GPU's UUID as `nvidia-smi -L` shows it. That of a MIG instance starts with "MIG-". */
typedef struct ob_gpu_name {
    char text[sizeof "GPU-01234567-0123-0123-0123-0123456789ab"];
} ob_gpu_name;

ob_gpu_name ob_gpu_name_of(const char uuid[16], bool is_mig);

/* The index of the GPU that `entry` names, or -1. The entry ends at a comma. It starts with an index, or is the
 * start of just one name. A GPU that two servers share is listed twice, and is found in its first place. */
int ob_gpus_find(const ob_gpu_name *names, size_t count, const char *entry);

/* Writes the indexes that a value of CUDA_VISIBLE_DEVICES selects, at most `room`, and returns how many. As with the
 * driver, the list ends at the first entry that names nothing. Repeats, which fail cuInit, are kept. */
size_t ob_gpus_select(const ob_gpu_name *names, size_t count, const char *visible, int *selected, size_t room);
