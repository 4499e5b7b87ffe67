#include "command_examples.h"

#include "content/codec.h"
#include "content/link_meter.h"
#include "mirror/diff.h"
#include "mirror/pages.h"
#include "protocol/messages.h"
#include "protocol/window.h"

/* clang-format off */
#define EXAMPLE(op, ...) (next++ == index && send != NULL ? send(op, (fuzz_argument[FUZZ_MAX_ARGUMENTS]){__VA_ARGS__}) : (void)0)
#define COMMAND(name, ...) EXAMPLE(OB_OP_##name, __VA_ARGS__)
#define MESSAGE(type, subject, tag, body_type, ...) EXAMPLE(FUZZ_MESSAGE, {type}, {subject}, {tag}, {sizeof(body_type)}, BYTES(body_type, __VA_ARGS__))
#define USUAL {0}
#define NONE {OB_WIRE_NULL}
#define BYTES(type, ...) {.bytes = &(type){__VA_ARGS__}, .size = sizeof(type)}
#define NEWEST(kind) fuzz_newest(OB_HANDLE_##kind)
#define HANDLE(kind) ((kind)NEWEST(kind))
#define NODE(size, payload, ...) COMMAND(obGraphAdd, USUAL, USUAL, NONE, NONE, USUAL, BYTES(ob_graph_node, __VA_ARGS__), payload, {(size) > 0 ? (size) : OB_WIRE_NULL}, USUAL, NONE)
#define GET_NODE(type) COMMAND(obGraphGet, {NEWEST(CUgraphNode)}, {CU_GRAPH_NODE_TYPE_##type})

#define MEMORY fuzz_first_address()
#define MIRROR (OB_FIRST_WINDOW + OB_HOST_ZONE)
#define GRANULE (2 << 20)
#define DEVICE {CU_MEM_LOCATION_TYPE_DEVICE}
#define ONE_THREAD {1, 1, 1}, {1, 1, 1}
#define PARAMETERS BYTES(uint64_t[2], MEMORY, 5)
#define IMAGE BYTES(image, sizeof ".version 9", ".version 9")
#define ARRAY BYTES(CUDA_ARRAY3D_DESCRIPTOR, 8, 8, 0, CU_AD_FORMAT_FLOAT, 1)
#define BOX_END {.type = CU_MEMORYTYPE_UNIFIED, .device = MEMORY, .pitch = 16, .height = 2}
#define BOX(...) BYTES(ob_box, {__VA_ARGS__, .width = 8, .height = 2, .depth = 1})
#define WRITE BYTES(CUstreamBatchMemOpParams, .writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, MEMORY})
#define KERNEL_NODE {CU_GRAPH_NODE_TYPE_KERNEL, .kernel = {HANDLE(CUfunction), 1, 1, 1, 1, 1, 1}}
#define JIT BYTES(ob_jit_options, 3, 64, 0, 24, {CU_JIT_INFO_LOG_BUFFER, CU_JIT_REFERENCED_KERNEL_COUNT, CU_JIT_REFERENCED_KERNEL_NAMES}, {1, 1, 1}), IMAGE

typedef struct image { uint64_t size; char text[16]; } image;
typedef struct diff { ob_diff_header header; ob_diff_run run; uint64_t mask, word; } diff;

size_t fuzz_example(size_t index, fuzz_sender *send)
{
    size_t next = 0;
    COMMAND(obInit, USUAL, BYTES(char[24], "CUDA_VISIBLE_DEVICES=0"), {24});
    COMMAND(obPrimaryRetain, USUAL);
    MESSAGE(OB_MESSAGE_COMMANDS, 0, 0, uint64_t[3], (uint64_t)sizeof(ob_selection) << 32 | OB_COMMAND_SELECT, 0, NEWEST(CUcontext));
    COMMAND(cuMemAlloc_v2, USUAL, {1 << 16});
    COMMAND(obStreamCreate, USUAL);
    COMMAND(obEventCreate, USUAL);
    COMMAND(obLoad, IMAGE, {sizeof(image)}, {1}, BYTES(ob_jit_options, 0), [7] = NONE);
    COMMAND(obLookUp, {NEWEST(CUlibrary)}, USUAL, {true});
    COMMAND(obLoad, IMAGE, {sizeof(image)}, {1}, BYTES(ob_jit_options, 0), [8] = NONE);
    COMMAND(obLookUp, USUAL, USUAL, {true});
    COMMAND(obGraphCreate, USUAL);
    NODE(12, PARAMETERS, KERNEL_NODE);
    COMMAND(obGraphInstantiate, USUAL);
    COMMAND(cuArray3DCreate_v2, USUAL, ARRAY);
    COMMAND(cuMemPoolCreate, USUAL, BYTES(CUmemPoolProps, CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, DEVICE));
    COMMAND(obUserObjectCreate, USUAL, {1}, {1}, {CU_USER_OBJECT_NO_DESTRUCTOR_SYNC});
    COMMAND(obLinkCreate, USUAL, BYTES(ob_jit_options, 0));
    COMMAND(cuMemCreate, USUAL, {GRANULE}, BYTES(CUmemAllocationProp, CU_MEM_ALLOCATION_TYPE_PINNED, 0, DEVICE));
    CHECK(next == FUZZ_OPENING_EXAMPLES);

    COMMAND(obLaunch, USUAL, USUAL, BYTES(ob_launch_shape, ONE_THREAD), USUAL, USUAL, PARAMETERS, {12});
    COMMAND(obLaunchAndReturn, USUAL, USUAL, BYTES(ob_launch_shape, ONE_THREAD, 0, OB_LAUNCH_EXTENDED, true),
            BYTES(CUlaunchAttribute, CU_LAUNCH_ATTRIBUTE_PRIORITY), {1}, PARAMETERS, {12});
    COMMAND(obDescribeFunction, {NEWEST(CUkernel)});
    COMMAND(obClusterSweep, USUAL, USUAL, BYTES(ob_launch_shape, ONE_THREAD));
    COMMAND(obLoad, IMAGE, {sizeof(image)}, {1}, JIT, [8] = NONE);
    COMMAND(obLinkAdd, {NEWEST(CUlinkState)}, {CU_JIT_INPUT_PTX}, IMAGE, {sizeof(image)}, USUAL, JIT);
    COMMAND(obLinkComplete, {NEWEST(CUlinkState)});
    COMMAND(obLinkRead, {NEWEST(CUlinkState)}, USUAL, USUAL, {4});
    COMMAND(cuStreamBatchMemOp_v2, USUAL, {1}, WRITE);
    COMMAND(obPointerAttributes, USUAL, BYTES(CUpointer_attribute[2], CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_RANGE_SIZE), {2});
    COMMAND(obTensorMapEncode, USUAL, BYTES(ob_tensor_shape, .sizes = {16}, .box = {16}, .steps = {1}, .rank = 1), {MEMORY});
    COMMAND(obBoxCopy, BOX(BOX_END, {.type = CU_MEMORYTYPE_ARRAY, .array = HANDLE(CUarray)}), {OB_BOX_3D});
    COMMAND(obBoxUpload, BOX(.to = BOX_END));
    COMMAND(obBoxDownload, BOX(BOX_END), USUAL, USUAL, {1});

    MESSAGE(OB_MESSAGE_BULK, 0, NEWEST(CUcontext), uint64_t[2], 0);
    COMMAND(obUploadBulk, USUAL, USUAL, USUAL, {2});
    MESSAGE(OB_MESSAGE_PARCEL, OB_PARCEL_WISHES, 0, ob_parcel_wishes, true, true, 1);
    MESSAGE(OB_MESSAGE_PARCEL, OB_PARCEL_LABEL, 0, ob_parcel_label, 0, 16, OB_PACKING_NONE, true);
    MESSAGE(OB_MESSAGE_PARCEL, OB_PARCEL_BODY, 0, uint64_t[2], 0);
    COMMAND(obUploadParcel, USUAL);
    MESSAGE(OB_MESSAGE_PARCEL, OB_PARCEL_LABEL, 0, ob_parcel_label, 1, 16);
    MESSAGE(OB_MESSAGE_PARCEL, OB_PARCEL_BODY, 0, char[16], ".version 9");
    COMMAND(obImageParcel, {1});
    COMMAND(obLoad, BYTES(uint64_t[2], OB_WIRE_NULL, 1), USUAL, {1}, BYTES(ob_jit_options, 0), [8] = NONE);
    MESSAGE(OB_MESSAGE_PARCEL, OB_PARCEL_METER, 0, ob_link_meter, 0);

    COMMAND(obMirrorOpen, {1}, {MIRROR}, {8192});
    MESSAGE(OB_MESSAGE_MIRROR, OB_MIRROR_DIFF, 0, diff, {1}, {1, 1}, 0xff, 7);
    COMMAND(cuMemcpyAsync, {MIRROR});
    COMMAND(cuCtxSynchronize, USUAL);
    COMMAND(obSettleRelaxed, NONE, NONE);

    COMMAND(cuMemAddressReserve, USUAL, {GRANULE}, USUAL, NONE);
    COMMAND(cuMemCreate, USUAL, {GRANULE}, BYTES(CUmemAllocationProp, CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, DEVICE));
    COMMAND(obAllocationMap, {fuzz_recent_address(1)}, {GRANULE}, USUAL, {fuzz_recent_address(0)});
    COMMAND(cuMemSetAccess, {fuzz_recent_address(1)}, {GRANULE}, BYTES(CUmemAccessDesc, DEVICE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE), {1});
    COMMAND(obAllocationExport, USUAL, {fuzz_recent_address(0)}, {CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR});
    COMMAND(cuMemUnmap, {fuzz_recent_address(1)}, {GRANULE});

    COMMAND(obGraphUpdate, USUAL);
    COMMAND(obGraphSet, USUAL, {NEWEST(CUgraphNode)}, BYTES(ob_graph_node, KERNEL_NODE), PARAMETERS, {12});
    GET_NODE(KERNEL);
    NODE(0, NONE, {CU_GRAPH_NODE_TYPE_MEMCPY, .memcpy.copyParams = (ob_box){{BOX_END, BOX_END, 8, 2, 1}}.plain});
    GET_NODE(MEMCPY);
    NODE(0, NONE, {CU_GRAPH_NODE_TYPE_MEMCPY, .memcpy.copyParams = (ob_box){{BOX_END, {.type = CU_MEMORYTYPE_HOST, .host = MIRROR, .pitch = 8, .height = 2}, 8, 2, 1}}.plain}, .deliver = 1);
    GET_NODE(MEMCPY);
    NODE(0, NONE, {CU_GRAPH_NODE_TYPE_MEMSET, .memset = {MEMORY, 0, 1, 1, 16, 1}});
    NODE(0, NONE, {CU_GRAPH_NODE_TYPE_HOST});
    NODE(0, NONE, {CU_GRAPH_NODE_TYPE_EVENT_RECORD, .eventRecord = {HANDLE(CUevent)}});
    GET_NODE(EVENT_RECORD);
    NODE(0, NONE, {CU_GRAPH_NODE_TYPE_MEM_ALLOC, .alloc = {{CU_MEM_ALLOCATION_TYPE_PINNED, 0, DEVICE}, .bytesize = 16}});
    COMMAND(obGraphInstantiate, USUAL);
    COMMAND(cuGraphLaunch, USUAL);
    COMMAND(cuStreamSynchronize, USUAL);
    COMMAND(obMirrorClose, BYTES(uint32_t, 1), {1});
    COMMAND(obMirrorOpen, {2}, {MIRROR}, {8192});
    COMMAND(obMirrorDrop, {2});

    COMMAND(obManagedAllocate, USUAL, {GRANULE}, {3});
    MESSAGE(OB_MESSAGE_MIRROR, OB_MIRROR_PAGES, 0, ob_page_request[3], {3, OB_PAGES_WATCH_ZEROS, 0, 2}, {3, OB_PAGES_FETCH, 2, 70}, {3, OB_PAGES_FETCH_IDLE, 80, 1});
    MESSAGE(OB_MESSAGE_MIRROR, OB_MIRROR_PAGES, 0, ob_page_request, 3, OB_PAGES_UNWATCH, 0, 100);
    COMMAND(obManagedAdvise, {fuzz_recent_address(0)}, {GRANULE}, {CU_MEM_ADVISE_SET_READ_MOSTLY});
    COMMAND(obManagedPrefetch, {fuzz_recent_address(0)}, {GRANULE});
    COMMAND(obMirrorDrop, {3});
    COMMAND(obManagedFree, {fuzz_recent_address(0)});
    MESSAGE(OB_MESSAGE_MIRROR, OB_MIRROR_OPEN, 0, ob_mirror_opening, 4, 0, MIRROR + GRANULE, 8192, NEWEST(CUcontext));

    COMMAND(obCaptureBegin, USUAL, {CU_STREAM_CAPTURE_MODE_RELAXED}, NONE, NONE, NONE, USUAL, {fuzz_new_name()});
    COMMAND(cuMemsetD8Async, USUAL);
    COMMAND(obCaptureInfo, USUAL);
    COMMAND(obCaptureEnd, USUAL, {true});

    COMMAND(obContextCreate, USUAL, NONE);
    COMMAND(obContextDestroy, {NEWEST(CUcontext)});
    return next;
}
/* clang-format on */
