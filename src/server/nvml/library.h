/* Loads the server's own NVML, and finds its functions. */
#pragma once

#include <nvml.h>
#include <stdbool.h>
#include <stddef.h>

/* Loads the NVML that lies beside the CUDA driver at `driver_path`, and logs why if it cannot. */
void ob_nvml_library_open(const char *driver_path);

bool ob_nvml_library_is_open(void);

/* Notes a successful nvmlInit (+1) or nvmlShutdown (-1). */
void ob_nvml_library_count(int change);

bool ob_nvml_library_is_initialized(void);

/* Null if this version lacks the function. */
void *ob_nvml_library_find(const char *name);

/* Generated: calls `entry`, which is ob_nvml_functions[index], with the address of each slot's bytes. */
nvmlReturn_t ob_nvml_invoke(size_t index, void *entry, void *const *slots);

/* NVML's own function, which knows nothing of the session's key. */
void *ob_nvml_library_find_real(const char *name);
