#include "server/move/effects.h"

#include <string.h>

#include "base/compiler.h"

#define SHARES "it shares memory or events with another process"
#define FORBIDS(name, reason) [OB_OP_##name] = {.kind = OB_EFFECT_FORBIDS, .why = (reason)}
#define IS(name, what) [OB_OP_##name] = {.kind = OB_EFFECT_##what}
#define SETS(name, words) [OB_OP_##name] = {.kind = OB_EFFECT_SETS, .key = (words)}
#define SETS_IN_CONTEXT(name, words) [OB_OP_##name] = {.kind = OB_EFFECT_SETS, .key = (words), .is_of_context = true}
#define ONCE(name, words, of_context)                                                                                  \
    [OB_OP_##name] = {.kind = OB_EFFECT_ONCE, .key = (words), .is_of_context = (of_context)}
#define EARLY(name, what, words, of_context)                                                                           \
    [OB_OP_##name] = {.kind = OB_EFFECT_##what, .key = (words), .is_of_context = (of_context), .is_early = true}

// clang-format off
static ob_effect effects[OB_OP_COUNT] = {
    FORBIDS(cuIpcGetEventHandle, SHARES), FORBIDS(cuIpcOpenEventHandle, SHARES), FORBIDS(cuIpcGetMemHandle, SHARES),
    FORBIDS(obIpcOpenMemory, SHARES), FORBIDS(obPoolExport, SHARES), FORBIDS(obPoolImport, SHARES),
    FORBIDS(obAllocationExport, SHARES), FORBIDS(obAllocationImport, SHARES),
    FORBIDS(obProfileStart, "it has been profiled"),
    FORBIDS(obGreenCreate, "it has used a green context"),
    FORBIDS(cuGraphConditionalHandleCreate, "it has used conditional graph nodes"),

    EARLY(obInit, SETS, 0, false), SETS(obIntroduce, 0), SETS(obArenaNoteSpare, 0),
    EARLY(obPrimaryRetain, RETAINS, 0, false), EARLY(obPrimaryRelease, ENDS_CONTEXT, 0, false),
    EARLY(obContextCreate, NAMES, 0, false), EARLY(obContextDestroy, ENDS_CONTEXT, 0, false),
    EARLY(cuDevicePrimaryCtxSetFlags, SETS, 0x1, false), EARLY(cuDevicePrimaryCtxSetFlags_v2, SETS, 0x1, false),
    EARLY(cuCtxSetFlags, SETS, 0, true), EARLY(cuCtxSetLimit, SETS, 0x1, true),
    EARLY(cuCtxEnablePeerAccess, SETS, 0x1, true),
    SETS_IN_CONTEXT(cuCtxSetCacheConfig, 0), SETS_IN_CONTEXT(cuCtxSetSharedMemConfig, 0),

    IS(obStreamCreate, NAMES), SETS(cuStreamSetAttribute, 0x3), IS(obEventCreate, NAMES), IS(obListen, NAMES),
    IS(cuArrayCreate_v2, NAMES), IS(cuArray3DCreate_v2, NAMES),
    IS(cuMemPoolCreate, NAMES), SETS(cuDeviceSetMemPool, 0x1), SETS(cuMemSetMemPool, 0x7),
    SETS(cuMemPoolSetAttribute, 0x3), SETS(cuMemPoolSetAccess, 0xff), IS(obPointerAttributes, NAMES),

    IS(obLoad, LOADS), IS(obLoadAgain, LOADS), IS(obLoadCopies, LOADS),
    ONCE(obLookUp, 0xff, true), IS(obLookUpAgain, NAMES),
    IS(cuModuleEnumerateFunctions, NAMES), IS(cuLibraryEnumerateKernels, NAMES),
    ONCE(obDescribeFunction, 0x1, true), ONCE(cuFuncLoad, 0x1, false),
    SETS(cuKernelSetAttribute, 0xd), SETS(cuKernelSetCacheConfig, 0x5),
    SETS_IN_CONTEXT(cuFuncSetAttribute, 0x3), SETS_IN_CONTEXT(cuFuncSetCacheConfig, 0x1),
    SETS_IN_CONTEXT(cuFuncSetSharedMemConfig, 0x1),
};

/* The starts of names. */
static const char *const without_effect[] = {
    /* Work, and waiting for it. */
    "obLaunch", "obUpload", "obDownload", "obReadAhead", "obBox", "cuMemcpy", "cuMemset", "cuMemBatchDecompress",
    "obStoreCopy", "obStreamMark", "obStreamPublish", "obSettle", "obHostCall", "cuStreamWait", "cuStreamWrite",
    "cuStreamBatchMemOp", "cuStreamQuery", "cuStreamSynchronize", "cuCtxSynchronize", "cuCtxRecordEvent",
    "cuCtxWaitEvent", "obEventRecord", "obEventForgetTime", "obEventElapsedTime", "cuEvent", "cuFlushGPUDirect",
    "cuCtxResetPersistingL2Cache",
    /* Questions. */
    "obHello", "obEcho", "obTopology", "obRemember", "obNameNext", "obDescribeKernel", "obFunctionName",
    "cuOccupancy", "obClusterOccupancy", "obClusterSweep", "obBlockSweep", "cuFuncIsLoaded", "cuDeviceCanAccessPeer",
    "cuDeviceComputeCapability", "cuDevSmResourceSplit", "obTensorMapEncode", "obPoolTry", "cuLogsCurrent",
    "obLogsDump", "obProcess", "cuProfiler", "obMoveOffer",
    /* What is destroyed drops out of the journal. */
    "cuStreamDestroy", "cuModuleUnload", "cuLibraryUnload", "cuArrayDestroy", "cuMemPoolDestroy", "obStopListening",
    /* layout.c */
    "cuMemAlloc", "cuMemFree", "obAllocate", "obFreeSpares", "obHeadroomReturn", "cuPointerSetAttribute", "obArena",
    "cuMemAddress", "cuMemCreate", "cuMemUnmap", "cuMemSetAccess", "obAllocation", "cuMemPoolTrimTo",
    /* graphs.c, user_objects.c, textures.c and variables.c */
    "cuGraph", "obGraph", "obCapture", "cuStreamUpdateCaptureDependencies", "cuDeviceGraphMemTrim",
    "cuDeviceSetGraphMemAttribute", "cuTexObject", "cuSurfObject", "obFindVariable", "cuUserObject",
    "obUserObjectCreate",
    /* graph_allocations.c */
    "obPoolAllocate",
    /* mirrors.c */
    "obMirror", "obManaged",
    /* These are in the way only while their handles live: census.c. */
    "obImageParcel", "obLink", "cuMipmappedArray",
};
// clang-format on

static ob_effect_kind judge_by_name(const char *name)
{
    for (size_t i = 0; i < OB_COUNT(without_effect); i++)
        if (strncmp(name, without_effect[i], strlen(without_effect[i])) == 0)
            return OB_EFFECT_NONE;
    return strncmp(name, "cu", 2) == 0 && strstr(name, "Get") != NULL ? OB_EFFECT_NAMES : OB_EFFECT_FORBIDS;
}

const ob_effect *ob_effects(void)
{
    for (size_t op = 0; op < OB_OP_COUNT; op++)
        if (effects[op].kind == OB_EFFECT_FORBIDS && effects[op].why == NULL && ob_ops[op].name != NULL)
            effects[op].kind = (uint8_t)judge_by_name(ob_ops[op].name);
    return effects;
}
