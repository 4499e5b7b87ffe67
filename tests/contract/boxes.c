/* Copies of boxes, between every two kinds of memory, and what is made of arrays. */
#include "contract.h"

typedef enum kind { PAGEABLE, PINNED, MAPPED, DEVICE, ARRAY, KINDS } kind;

/* Of 32-bit words. */
typedef struct extent {
    size_t x, y, z;
} extent;

typedef struct volume {
    kind kind;
    extent size;
    void *host;
    CUdeviceptr device;
    CUarray array;
} volume;

static size_t words_in(extent size)
{
    return size.x * size.y * size.z;
}

static CUDA_ARRAY3D_DESCRIPTOR array_shape(extent size)
{
    return (CUDA_ARRAY3D_DESCRIPTOR){
        size.x, size.y > 1 ? size.y : 0, size.z > 1 ? size.z : 0, CU_AD_FORMAT_UNSIGNED_INT32, 1, 0};
}

static volume new_volume(kind which, extent size)
{
    volume made = {.kind = which, .size = size};
    CUDA_ARRAY3D_DESCRIPTOR shape = array_shape(size);
    if (which == ARRAY)
        MUST(cuArray3DCreate(&made.array, &shape));
    else if (which == DEVICE)
        made.device = device_words(words_in(size));
    else
        made.host = which == PAGEABLE ? calloc(words_in(size), 4) : pinned_words(words_in(size));
    if (which == MAPPED)
        MUST(cuMemHostGetDevicePointer(&made.device, made.host, 0));
    return made;
}

static void drop(volume gone)
{
    if (gone.kind == PAGEABLE)
        free(gone.host);
    else
        OK(gone.kind == ARRAY    ? cuArrayDestroy(gone.array)
           : gone.kind == DEVICE ? cuMemFree(gone.device)
                                 : cuMemFreeHost(gone.host));
}

static CUmemorytype type_of(volume end)
{
    return end.kind == ARRAY    ? CU_MEMORYTYPE_ARRAY
           : end.kind == DEVICE ? CU_MEMORYTYPE_DEVICE
           : end.kind == MAPPED ? CU_MEMORYTYPE_UNIFIED
                                : CU_MEMORYTYPE_HOST;
}

#define END(end, place, at)                                                                                            \
    .end##XInBytes = (at).x * 4, .end##Y = (at).y, .end##Z = (at).z, .end##MemoryType = type_of(place),                \
    .end##Host = (place).host, .end##Device = (place).device, .end##Array = (place).array,                             \
    .end##Pitch = (place).size.x * 4, .end##Height = (place).size.y

static const extent origin;

static CUDA_MEMCPY3D describe(volume to, extent to_at, volume from, extent from_at, extent size)
{
    return (CUDA_MEMCPY3D){END(dst, to, to_at), END(src, from, from_at), .WidthInBytes = size.x * 4, .Height = size.y,
                           .Depth = size.z};
}

static void copy_whole(volume to, volume from)
{
    CUDA_MEMCPY3D copy = describe(to, origin, from, origin, from.size);
    OK(cuMemcpy3D(&copy));
    OK(cuStreamSynchronize(NULL));
}

/* Word i becomes first + i. */
static void number(volume target, uint32_t first)
{
    volume numbers = new_volume(PAGEABLE, target.size);
    for (uint32_t i = 0; i < words_in(target.size); i++)
        ((uint32_t *)numbers.host)[i] = first + i;
    copy_whole(target, numbers);
    drop(numbers);
}

enum { SOURCE = 1, PADDING = 0x40000000 };

static void expect_box(volume to, extent to_at, volume from, extent from_at, extent size)
{
    volume got = new_volume(PAGEABLE, to.size);
    copy_whole(got, to);
    for (size_t i = 0; i < words_in(to.size); i++) {
        size_t x = i % to.size.x - to_at.x, y = i / to.size.x % to.size.y - to_at.y,
               z = i / to.size.x / to.size.y - to_at.z;
        size_t source = ((from_at.z + z) * from.size.y + from_at.y + y) * from.size.x + from_at.x + x;
        if (!EQUAL(((uint32_t *)got.host)[i], x < size.x && y < size.y && z < size.z ? SOURCE + source : PADDING + i))
            break;
    }
    drop(got);
}

static void copy_between(kind to_kind, kind from_kind, extent size, CUstream stream)
{
    note("%zu x %zu x %zu from kind %d to %d, %s", size.x, size.y, size.z, from_kind, to_kind,
         stream ? "async" : "blocking");
    extent to_at = {3, 1, 1}, from_at = {1, 2, 0};
    volume to = new_volume(to_kind, (extent){size.x + 5, size.y + 2, size.z + 1});
    volume from = new_volume(from_kind, (extent){size.x + 2, size.y + 3, size.z});
    number(to, PADDING);
    number(from, SOURCE);
    CUDA_MEMCPY3D copy = describe(to, to_at, from, from_at, size);
    OK(stream != NULL ? cuMemcpy3DAsync(&copy, stream) : cuMemcpy3D(&copy));
    OK(cuStreamSynchronize(stream));
    expect_box(to, to_at, from, from_at, size);
    drop(to);
    drop(from);
}

CONTRACT(boxes_go_between_all_kinds_of_memory)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    for (int pair = 0; pair < KINDS * KINDS; pair++) {
        copy_between(pair / KINDS, pair % KINDS, (extent){37, 11, 5}, NULL);
        copy_between(pair / KINDS, pair % KINDS, (extent){37, 11, 5}, stream);
    }
}

CONTRACT(large_boxes_arrive_whole)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    static const extent sizes[] = {{100, 90, 70}, {1001, 300, 2}, {300001, 2, 2}};
    for (size_t i = 0; i < 3; i++) {
        kind far = i < 2 ? ARRAY : DEVICE;
        copy_between(far, i % 2 ? PINNED : PAGEABLE, sizes[i], stream);
        copy_between(i % 2 ? PAGEABLE : PINNED, far, sizes[i], stream);
    }
}

static const extent whole = {16, 8, 4}, part = {5, 3, 2}, inside = {2, 1, 1};

CONTRACT(a_pinned_box_is_read_in_stream_order)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    volume from = new_volume(DEVICE, whole), between = new_volume(PINNED, whole), to = new_volume(ARRAY, whole);
    number(from, SOURCE);
    number(to, PADDING);
    CUDA_MEMCPY3D down = describe(between, inside, from, inside, part),
                  up = describe(to, origin, between, inside, part);
    close_gate(stream);
    OK(cuMemcpy3DAsync(&down, stream));
    OK(cuMemcpy3DAsync(&up, stream));
    EQUAL(((uint32_t *)between.host)[(inside.z * whole.y + inside.y) * whole.x + inside.x], 0);
    open_gate();
    OK(cuStreamSynchronize(stream));
    expect_box(to, origin, from, inside, part);
}

CONTRACT(a_box_out_of_bounds_is_refused_whole)
{
    extent size = {600, 600, 2}, one_on[] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};
    volume from = new_volume(PAGEABLE, size);
    for (kind far = DEVICE; far <= ARRAY; far++) {
        volume to = new_volume(far, size);
        number(to, PADDING);
        for (size_t i = 0; i < 3; i++) {
            note("kind %d, axis %zu", far, i);
            CUDA_MEMCPY3D copy = describe(to, one_on[i], from, origin, size);
            RETURNS(cuMemcpy3D(&copy), CUDA_ERROR_INVALID_VALUE);
        }
        expect_box(to, origin, from, origin, origin);
    }
    drop(from);
}

CONTRACT(a_captured_box_reads_pinned_memory_at_each_launch)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    volume from = new_volume(PINNED, whole), to = new_volume(ARRAY, whole);
    CUDA_MEMCPY3D copy = describe(to, inside, from, origin, part);
    CUgraph graph;
    CUgraphExec runnable;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemcpy3DAsync(&copy, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuGraphInstantiate(&runnable, graph, 0));
    number(from, SOURCE);
    number(to, PADDING);
    OK(cuGraphLaunch(runnable, stream));
    OK(cuStreamSynchronize(stream));
    expect_box(to, inside, from, origin, part);
}

CONTRACT(a_peer_box_names_its_contexts)
{
    volume from = new_volume(DEVICE, whole), to = new_volume(DEVICE, whole);
    number(from, SOURCE);
    number(to, PADDING);
    CUDA_MEMCPY3D_PEER copy = {END(dst, to, inside),  END(src, from, origin),     .dstContext = primary,
                               .srcContext = primary, .WidthInBytes = part.x * 4, .Height = part.y,
                               .Depth = part.z};
    OK(cuMemcpy3DPeerAsync(&copy, NULL));
    expect_box(to, inside, from, origin, part);
}

CONTRACT(a_texture_names_the_level_that_it_was_made_of)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = array_shape((extent){32, 16, 8});
    CUmipmappedArray mipmap;
    CUarray again = NULL;
    volume level = {.kind = ARRAY, .size = whole};
    MUST(cuMipmappedArrayCreate(&mipmap, &shape, 3));
    MUST(cuMipmappedArrayGetLevel(&level.array, mipmap, 1));
    OK(cuMipmappedArrayGetLevel(&again, mipmap, 1));
    HOLDS(again == level.array);
    OK(cuArray3DGetDescriptor(&shape, level.array));
    EQUAL(shape.Width, whole.x);
    number(level, SOURCE);
    expect_box(level, origin, level, origin, whole);

    CUDA_RESOURCE_DESC resource = {.resType = CU_RESOURCE_TYPE_ARRAY, .res.array.hArray = level.array}, got = {0};
    CUtexObject texture;
    MUST(cuTexObjectCreate(&texture, &resource, &(CUDA_TEXTURE_DESC){.flags = CU_TRSF_READ_AS_INTEGER}, NULL));
    OK(cuTexObjectGetResourceDesc(&got, texture));
    HOLDS(got.res.array.hArray == level.array);
    OK(cuTexObjectDestroy(texture));
    OK(cuMipmappedArrayDestroy(mipmap));
}

CONTRACT(a_surface_names_its_array)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = array_shape(whole);
    CUDA_RESOURCE_DESC resource = {.resType = CU_RESOURCE_TYPE_ARRAY}, got = {0};
    CUsurfObject surface;
    shape.Flags = CUDA_ARRAY3D_SURFACE_LDST;
    MUST(cuArray3DCreate(&resource.res.array.hArray, &shape));
    MUST(cuSurfObjectCreate(&surface, &resource));
    OK(cuSurfObjectGetResourceDesc(&got, surface));
    HOLDS(got.res.array.hArray == resource.res.array.hArray);
    OK(cuSurfObjectDestroy(surface));
}

CONTRACT_OF_OUTBOARD(a_destroyed_array_never_reaches_the_driver)
{
    volume array = new_volume(ARRAY, whole), memory = new_volume(DEVICE, whole);
    CUDA_RESOURCE_DESC resource = {.resType = CU_RESOURCE_TYPE_ARRAY, .res.array.hArray = array.array};
    CUDA_ARRAY3D_DESCRIPTOR shape;
    CUDA_MEMCPY3D copy = describe(array, origin, memory, origin, part);
    OK(cuMemcpy3D(&copy));
    OK(cuArray3DGetDescriptor(&shape, array.array));
    CUtexObject texture;
    CUDA_RESOURCE_DESC got = resource;
    MUST(cuTexObjectCreate(&texture, &resource, &(CUDA_TEXTURE_DESC){.flags = CU_TRSF_READ_AS_INTEGER}, NULL));
    drop(array);
    HOLDS(cuTexObjectGetResourceDesc(&got, texture) != CUDA_SUCCESS || got.res.array.hArray == NULL);
    RETURNS(cuMemcpy3D(&copy), CUDA_ERROR_INVALID_HANDLE);
    RETURNS(cuArray3DGetDescriptor(&shape, array.array), CUDA_ERROR_INVALID_HANDLE);
    RETURNS(cuTexObjectCreate(&(CUtexObject){0}, &resource, &(CUDA_TEXTURE_DESC){0}, NULL), CUDA_ERROR_INVALID_HANDLE);
}

/* ---- The test driver lacks what follows; Outboard makes the first two of other calls. ---- */

SUBJECT(rows_go_through_one_dimensional_arrays)
{
    extent size = {16, 1, 1};
    volume first = new_volume(ARRAY, size), second = new_volume(ARRAY, size);
    uint32_t words[] = {5, 6, 7, 8}, got[2] = {0}, *pinned = pinned_words(1);
    CUdeviceptr memory = device_words(4);
    OK(cuMemcpyHtoA(first.array, 8, words, 16));
    OK(cuMemcpyAtoA(second.array, 4, first.array, 12, 12));
    OK(cuMemcpyAtoD(memory, second.array, 4, 12));
    OK(cuMemcpyDtoA(first.array, 40, memory + 4, 8));
    OK(cuMemcpyAtoH(got, first.array, 40, 8));
    SAME_BYTES(got, words + 2, 8);
    OK(cuMemcpyHtoAAsync(second.array, 60, words, 4, NULL));
    OK(cuMemcpyAtoHAsync(pinned, second.array, 60, 4, NULL));
    OK(cuStreamSynchronize(NULL));
    EQUAL(*pinned, words[0]);
}

SUBJECT(batches_copy_all_that_they_list)
{
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    uint32_t brief = 7, *pinned = pinned_words(2);
    CUdeviceptr memory = device_words(3);
    pinned[0] = 8;
    pinned[1] = 9;
    CUdeviceptr to[] = {memory, memory + 4, memory + 8},
                from[] = {(CUdeviceptr)&brief, (CUdeviceptr)pinned, (CUdeviceptr)(pinned + 1)};
    size_t sizes[] = {4, 4, 4}, firsts[] = {0, 2};
    CUmemcpyAttributes orders[] = {{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL},
                                   {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM}};
    RETURNS(cuMemcpyBatchAsync(to, from, sizes, 3, orders, firsts, 2, NULL), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemcpyBatchAsync(to, from, sizes, 3, orders, firsts, 2, stream));
    brief = pinned[0] = 0;
    for (uint32_t i = 0; i < 3; i++)
        EQUAL(read_word(to[i], stream), 7 + i);

    volume source = new_volume(PINNED, whole), array = new_volume(ARRAY, whole);
    number(source, SOURCE);
    number(array, PADDING);
    CUDA_MEMCPY3D_BATCH_OP operation = {
        .src = {CU_MEMCPY_OPERAND_TYPE_POINTER,
                .op.ptr = {.ptr = (CUdeviceptr)source.host, .rowLength = whole.x, .layerHeight = whole.y}},
        .dst = {CU_MEMCPY_OPERAND_TYPE_ARRAY, .op.array = {array.array, {inside.x, inside.y, inside.z}}},
        .extent = {part.x, part.y, part.z},
        .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
    };
    OK(cuMemcpy3DBatchAsync(1, &operation, 0, stream));
    OK(cuStreamSynchronize(stream));
    expect_box(array, inside, source, origin, part);
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

SUBJECT(references_name_their_arrays)
{
    CUarray array = new_volume(ARRAY, whole).array;
    CUtexref reference;
    CUarray bound = NULL;
    float color[] = {1, 2, 3, 4}, color_got[4] = {0};
    MUST(cuTexRefCreate(&reference));
    OK(cuTexRefSetArray(reference, array, CU_TRSA_OVERRIDE_FORMAT));
    OK(cuTexRefGetArray(&bound, reference));
    HOLDS(bound == array);
    OK(cuTexRefSetBorderColor(reference, color));
    OK(cuTexRefGetBorderColor(color_got, reference));
    SAME_BYTES(color_got, color, sizeof color);
    OK(cuTexRefDestroy(reference));
}

/* What cuda.h leaves open about a host end, which the worker's driver never sees. */
SUBJECT(print_verdicts_on_host_layouts)
{
    volume to = new_volume(DEVICE, whole), from = new_volume(PAGEABLE, whole);
    static const size_t layouts[][6] = {
        /* pitch, layer height, x, y, rows, layers */
        {0, 0, 0, 0, 1, 1},  {0, 0, 0, 0, 3, 1},  {8, 0, 0, 0, 1, 1},  {8, 0, 0, 0, 3, 1},  {24, 0, 8, 0, 1, 1},
        {24, 0, 8, 0, 3, 1}, {64, 0, 0, 0, 3, 2}, {64, 2, 0, 0, 3, 1}, {64, 2, 0, 0, 3, 2}, {64, 3, 0, 1, 3, 2}};
    for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++) {
        const size_t *l = layouts[i];
        CUDA_MEMCPY3D copy = describe(to, origin, from, (extent){l[2] / 4, l[3], 0}, (extent){5, l[4], l[5]});
        copy.srcPitch = l[0];
        copy.srcHeight = l[1];
        printf("pitch %zu, height %zu, at %zu,%zu, size 20x%zux%zu: %d\n", l[0], l[1], l[2], l[3], l[4], l[5],
               cuMemcpy3D(&copy));
    }
    drop(from);
}

SUBJECT(steps_that_copy_boxes)
{
    uint32_t steps = steps_or(0);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    volume ends[] = {new_volume(PAGEABLE, whole), new_volume(DEVICE, whole), new_volume(ARRAY, whole),
                     new_volume(DEVICE, whole), new_volume(PINNED, whole)};
    for (long step = 0; step < steps; step++)
        for (size_t i = 0; i < 4; i++) {
            CUDA_MEMCPY3D copy = describe(ends[i + 1], (extent){step % 8, 1, 0}, ends[i], inside, part);
            OK(cuMemcpy3DAsync(&copy, stream));
            OK(cuArray3DGetDescriptor(&(CUDA_ARRAY3D_DESCRIPTOR){0}, ends[2].array));
        }
    OK(cuStreamSynchronize(stream));
    drop(ends[0]);
}
