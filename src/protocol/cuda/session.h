/* Commands that start a session and describe its devices and contexts. */
#pragma once

#include "protocol/cuda/remembered.h"
#include "protocol/cuda/types.h"
#include "protocol/messages.h"

enum {
    OB_MAX_ERROR_TEXTS = 32768,
    OB_DEVICE_ATTRIBUTES = CU_DEVICE_ATTRIBUTE_MAX, /* a newer one could promise what we do not have */
};

typedef struct ob_device_facts {
    char name[256];
    CUuuid uuid;
    CUuuid whole_uuid; /* of the GPU that a MIG instance is part of; zeroes if unknown */
    size_t total_memory;
    int attributes[OB_DEVICE_ATTRIBUTES];
    uint8_t has_attribute[OB_DEVICE_ATTRIBUTES];
} ob_device_facts;

typedef struct ob_context_facts {
    unsigned long long id;
    size_t free_memory;
    CUdevice device;
    unsigned flags;
    unsigned api_version;
    int least_priority, greatest_priority;
} ob_context_facts;

/* `texts` is "CODE TEXT\n" for each error code that the driver knows. */
CUresult obHello(int *driver_version, uint64_t *address_space_end, char *texts);

/* `environment` is the client's NAME=VALUE settings for the driver, each ending in a NUL. `loading_mode` is a
 * CUmoduleLoadingMode, or zero if unknown. `answers` are those of obRemember. */
CUresult obInit(unsigned flags, const char *environment, size_t size, int *count, ob_device_facts *devices,
                int *loading_mode, size_t *answers_size, uint8_t *answers);

/* The client picks the handle of a primary context, because the runtime asks for it before retaining it. */
CUresult obPrimaryRetain(CUdevice device, ob_handle handle, ob_context_facts *facts);
CUresult obPrimaryRelease(CUdevice device, ob_handle handle, int reset);

CUresult obContextCreate(ob_handle handle, const CUexecAffinityParam *affinities, int count, unsigned flags,
                         CUdevice device, ob_context_facts *facts);
CUresult obContextDestroy(ob_handle handle);

/* Tells the client that the commands before it have been taken. */
CUresult obEcho(uint64_t value);

/* From one of the driver's undocumented tables, for the current context. */
enum { OB_MAX_TOPOLOGY = 4096 };
CUresult obTopology(uint8_t *bytes, size_t *size);
