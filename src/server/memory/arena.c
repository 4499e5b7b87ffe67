/* The memory behind arenas. The client keeps all the records. */
#include "protocol/cuda/arena.h"

#include "base/compiler.h"
#include "protocol/cuda/sharing.h"
#include "server/core/accounting.h"
#include "server/core/driver.h"
#include "server/progress/mirror_pages.h"
#include "server/quota/headroom.h"

/* Of what is free, spare chunks take at most the first share, so that they leave nobody short. Chunks that the program
 * is about to use again may take the second. */
enum { SPARE_SHARE = 16, EXPECTED_SHARE = 2 };

static CUdeviceptr address_of(CUdeviceptr base, uint32_t chunk)
{
    return base + (uint64_t)chunk * OB_CHUNK_SIZE;
}

static CUresult create(CUmemGenericAllocationHandle *handle, CUdevice device, size_t size)
{
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    return ob_driver.cuMemCreate(handle, size, &properties, 0);
}

/* The mapping is all that holds the memory. */
static CUresult map(CUdeviceptr address, CUdevice device)
{
    CUmemGenericAllocationHandle handle;
    CUresult result = create(&handle, device, OB_CHUNK_SIZE);
    if (result != CUDA_SUCCESS)
        return result;
    result = ob_driver.cuMemMap(address, OB_CHUNK_SIZE, 0, handle, 0);
    ob_driver.cuMemRelease(handle);
    return result;
}

/* With no current context, the driver has no work to wait for. */
static void unmap(CUdeviceptr base, const uint32_t *chunks, unsigned count)
{
    CUcontext context = NULL;
    ob_driver.cuCtxGetCurrent(&context);
    if (context != NULL)
        ob_driver.cuCtxSetCurrent(NULL);
    for (unsigned i = 0; i < count; i++)
        if (!ob_mirror_pages_overlap(address_of(base, chunks[i]), OB_CHUNK_SIZE))
            ob_driver.cuMemUnmap(address_of(base, chunks[i]), OB_CHUNK_SIZE);
    if (context != NULL)
        ob_driver.cuCtxSetCurrent(context);
}

static CUresult set_access(CUdeviceptr base, const uint32_t *chunks, unsigned count, const CUmemAccessDesc *access,
                           size_t access_count)
{
    if (ob_host_access_among(access, access_count) != NULL)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = CUDA_SUCCESS;
    for (unsigned first = 0, end; result == CUDA_SUCCESS && access_count > 0 && first < count; first = end) {
        for (end = first + 1; end < count && chunks[end] == chunks[end - 1] + 1;)
            end++;
        result = ob_driver.cuMemSetAccess(address_of(base, chunks[first]), (size_t)(end - first) * OB_CHUNK_SIZE,
                                          access, access_count);
    }
    return result;
}

static size_t free_memory(CUdevice device)
{
    CUdevice current;
    size_t available, total;
    bool is_known = ob_driver.cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device &&
                    ob_driver.cuMemGetInfo_v2(&available, &total) == CUDA_SUCCESS;
    return is_known ? available : SIZE_MAX;
}

/* Chunk by chunk, a request that is too large would take all of the device before it failed. Asked for in one piece, it
 * fails at once, or has other sessions make room for the whole. */
static CUresult check_room(CUdevice device, size_t size, size_t available)
{
    CUmemGenericAllocationHandle handle;
    if (size <= available && available != SIZE_MAX)
        return CUDA_SUCCESS;
    CUresult result = create(&handle, device, size);
    if (result == CUDA_SUCCESS)
        ob_driver.cuMemRelease(handle);
    return result;
}

static CUresult grow(CUdeviceptr base, CUdevice device, ob_arena_wish wish, const uint32_t *chunks, unsigned count,
                     ob_arena_growth *growth)
{
    size_t needed = (size_t)wish.needed * OB_CHUNK_SIZE, available = growth->available = free_memory(device);
    size_t left = available != SIZE_MAX ? (available - ob_min(available, needed)) / OB_CHUNK_SIZE : 0;
    if (ob_headroom_is_welcome())
        growth->allowance = (uint32_t)ob_min((left + wish.spare) / SPARE_SHARE, OB_MAX_SPARE_CHUNKS);
    size_t ahead =
        ob_max(growth->allowance - ob_min(growth->allowance, wish.spare), ob_min(wish.expected, left / EXPECTED_SHARE));
    CUresult result = check_room(device, needed, available);
    while (result == CUDA_SUCCESS && growth->made < ob_min(count, wish.needed + ahead) &&
           (result = map(address_of(base, chunks[growth->made]), device)) == CUDA_SUCCESS)
        growth->made++;
    return growth->made >= wish.needed ? CUDA_SUCCESS : result;
}

CUresult ob_serve_obArenaGrow(CUdeviceptr *base, CUdevice device, ob_arena_wish wish, const uint32_t *chunks,
                              unsigned count, const CUmemAccessDesc *peers, size_t peer_count, ob_arena_growth *growth)
{
    if (wish.needed == 0 || wish.needed > count)
        return CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    CUdeviceptr start = *base;
    CUmemAccessDesc own = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    *growth = (ob_arena_growth){0};
    CUresult result = start == 0 ? ob_driver.cuMemAddressReserve(&start, wish.span, OB_CHUNK_SIZE, 0, 0) : CUDA_SUCCESS;
    bool has_reserved = *base == 0 && result == CUDA_SUCCESS;
    if (result == CUDA_SUCCESS)
        result = grow(start, device, wish, chunks, count, growth);
    if (result == CUDA_SUCCESS)
        result = set_access(start, chunks, growth->made, &own, 1);
    if (result == CUDA_SUCCESS)
        result = set_access(start, chunks, growth->made, peers, peer_count);
    if (result == CUDA_SUCCESS)
        *base = start;
    else
        unmap(start, chunks, growth->made);
    if (result != CUDA_SUCCESS && has_reserved)
        ob_driver.cuMemAddressFree(start, wish.span);
    ob_driver_restore_mode(mode);
    return result;
}

/* The program never asked for this, so a failure is not its to hear of. */
CUresult ob_serve_obArenaShrink(CUdeviceptr base, const uint32_t *chunks, unsigned count, size_t span)
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    unmap(base, chunks, chunks != NULL ? count : 0);
    if (span != 0)
        ob_driver.cuMemAddressFree(base, span);
    ob_driver_restore_mode(mode);
    return CUDA_SUCCESS;
}

CUresult ob_serve_obArenaNoteSpare(uint32_t count)
{
    ob_own_account->spare_chunks = (uint64_t)count * OB_CHUNK_SIZE;
    return CUDA_SUCCESS;
}

CUresult ob_serve_obArenaSetAccess(CUdeviceptr base, const uint32_t *chunks, unsigned count,
                                   const CUmemAccessDesc *peers, size_t peer_count)
{
    CUstreamCaptureMode mode = ob_driver_relax_mode();
    CUresult result = set_access(base, chunks, count, peers, peer_count);
    ob_driver_restore_mode(mode);
    return result;
}
