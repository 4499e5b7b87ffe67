/* Commands that start a session and describe its devices and contexts. */
#pragma once

#include "protocol/cuda/remembered.h"
#include "protocol/cuda/types.h"
#include "protocol/messages.h"

enum {
    OB_MAX_ERROR_TEXTS = 32768,
    OB_DEVICE_ATTRIBUTES = CU_DEVICE_ATTRIBUTE_MAX, /* a newer one could promise what we do not have */
    OB_DEVICE_ATTRIBUTE_ROOM = 256,                 /* so that a newer CUDA does not change obInit's signature */
};

typedef struct ob_device_facts {
    char name[256];
    CUuuid uuid;
    CUuuid whole_uuid; /* of the GPU that a MIG instance is part of; zeroes if unknown */
    size_t total_memory;
    int attributes[OB_DEVICE_ATTRIBUTE_ROOM];
    uint8_t has_attribute[OB_DEVICE_ATTRIBUTE_ROOM];
    uint64_t is_jit_forced; /* a variable, the client's or the server's, has the driver pass over cubins */
} ob_device_facts;
_Static_assert(OB_DEVICE_ATTRIBUTES <= OB_DEVICE_ATTRIBUTE_ROOM, "every attribute needs a place");

typedef struct ob_context_facts {
    unsigned long long id;
    size_t free_memory;
    CUdevice device;
    unsigned flags;
    unsigned api_version;
    int least_priority, greatest_priority;
} ob_context_facts;

/* The worker's signatures, by the number of the operation. */
typedef struct ob_signature_list {
    uint32_t release;
    uint32_t count; /* of those that come back: none if the two ends have the same ob_signatures_digest */
} ob_signature_list;

/* `texts` is "CODE TEXT\n" for each error code that the driver knows. `digest` is the client's. */
CUresult obHello(int *driver_version, uint64_t *address_space_end, char *texts, uint64_t digest, uint32_t room,
                 ob_signature_list *list, uint64_t *signatures);

/* `environment` is the client's NAME=VALUE settings for the driver, each ending in a NUL. `loading_mode` is a
 * CUmoduleLoadingMode, or zero if unknown. `answers` are those of obRemember, from clients that gave the
 * same `answers_format`. */
CUresult obInit(unsigned flags, const char *environment, size_t size, int *count, ob_device_facts *devices,
                int *loading_mode, size_t *answers_size, uint8_t *answers, uint64_t answers_format);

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
