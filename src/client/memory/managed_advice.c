/* Hints about managed memory. They are checked, remembered and reported back here, and passed on where the memory is
 * the driver's own. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/memory/paging.h"
#include "client/model/device.h"
#include "client/model/ranges.h"
#include "generated/client_calls.h"
#include "memwatch/mappings.h"

/* Of one page. All zeros: none was given. */
typedef struct ob_advice {
    CUmemLocation preferred, prefetched;
    uint64_t accessed_by_devices;
    bool accessed_by_host, read_mostly;
} ob_advice;

typedef struct pages {
    ob_advice *first, *end;
} pages;

static ob_range *managed_range(uint64_t address, size_t size)
{
    ob_range *range = ob_range_at(address);
    return range != NULL && range->kind == OB_RANGE_MANAGED && ob_range_holds(range, address, size) ? range : NULL;
}

static CUresult find_pages(uint64_t address, size_t size, pages *found)
{
    ob_range *range = managed_range(address, size);
    if (range == NULL || size == 0)
        return CUDA_ERROR_INVALID_VALUE;
    size_t page = ob_page_size(), first = range->base / page;
    if (range->advice == NULL)
        range->advice = calloc((range->base + range->size - 1) / page - first + 1, sizeof(ob_advice));
    if (range->advice == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *found =
        (pages){range->advice + (address / page - first), range->advice + ((address + size - 1) / page - first + 1)};
    return CUDA_SUCCESS;
}

static CUmemLocation location_of(CUdevice device)
{
    return (CUmemLocation){device == CU_DEVICE_CPU ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE, device};
}

static CUdevice device_of(CUmemLocation location)
{
    if (location.type == CU_MEM_LOCATION_TYPE_INVALID)
        return CU_DEVICE_INVALID;
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : CU_DEVICE_CPU;
}

static CUdevice on_wire(CUmemLocation location)
{
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? ob_devices[location.id].on_wire : CU_DEVICE_CPU;
}

/* Checks a location, and makes equal places compare equal. */
static CUresult settle_location(CUmemLocation *location)
{
    unsigned node = 0;
    switch (location->type) {
    case CU_MEM_LOCATION_TYPE_DEVICE:
        return ob_device_exists(location->id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
    case CU_MEM_LOCATION_TYPE_HOST:
        location->id = CU_DEVICE_CPU;
        return CUDA_SUCCESS;
    case CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT:
        syscall(SYS_getcpu, NULL, &node, NULL); /* glibc 2.28 has no wrapper */
        *location = (CUmemLocation){CU_MEM_LOCATION_TYPE_HOST_NUMA, (int)node};
        return CUDA_SUCCESS;
    case CU_MEM_LOCATION_TYPE_HOST_NUMA:
        return location->id >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

/* ---- Advice ---- */

static void advise_page(ob_advice *page, CUmem_advise advice, CUmemLocation location)
{
    bool accessed = advice == CU_MEM_ADVISE_SET_ACCESSED_BY;
    if (advice == CU_MEM_ADVISE_SET_READ_MOSTLY || advice == CU_MEM_ADVISE_UNSET_READ_MOSTLY)
        page->read_mostly = advice == CU_MEM_ADVISE_SET_READ_MOSTLY;
    else if (advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION)
        page->preferred = location;
    else if (advice == CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION)
        page->preferred = (CUmemLocation){0};
    else if (location.type == CU_MEM_LOCATION_TYPE_HOST)
        page->accessed_by_host = accessed;
    else if (accessed)
        page->accessed_by_devices |= UINT64_C(1) << location.id;
    else
        page->accessed_by_devices &= ~(UINT64_C(1) << location.id);
}

CUresult ob_cuMemAdvise_v2(ob_thread *thread, CUdeviceptr devPtr, size_t count, CUmem_advise advice,
                           CUmemLocation location)
{
    bool about_access = advice == CU_MEM_ADVISE_SET_ACCESSED_BY || advice == CU_MEM_ADVISE_UNSET_ACCESSED_BY;
    if (advice < CU_MEM_ADVISE_SET_READ_MOSTLY || advice > CU_MEM_ADVISE_UNSET_ACCESSED_BY ||
        (about_access && location.type > CU_MEM_LOCATION_TYPE_HOST))
        return CUDA_ERROR_INVALID_VALUE;
    pages advised;
    CUresult result = find_pages(devPtr, count, &advised);
    if (result == CUDA_SUCCESS && (about_access || advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION))
        result = settle_location(&location);
    if (result != CUDA_SUCCESS)
        return result;
    for (ob_advice *page = advised.first; page < advised.end; page++)
        advise_page(page, advice, location);
    bool has_place = about_access || advice == CU_MEM_ADVISE_SET_PREFERRED_LOCATION;
    return ob_range_at(devPtr)->is_drivers
               ? ob_submit_obManagedAdvise(thread, OB_POST, devPtr, count, advice, has_place ? on_wire(location) : 0)
               : CUDA_SUCCESS;
}

CUresult ob_cuMemAdvise(ob_thread *thread, CUdeviceptr devPtr, size_t count, CUmem_advise advice, CUdevice device)
{
    return ob_cuMemAdvise_v2(thread, devPtr, count, advice, location_of(device));
}

static void keep_if_same(CUmemLocation *common, CUmemLocation location)
{
    if (common->type != location.type || common->id != location.id)
        *common = (CUmemLocation){0};
}

static ob_advice common_advice(pages asked)
{
    ob_advice common = *asked.first;
    for (const ob_advice *page = asked.first; page < asked.end; page++) {
        keep_if_same(&common.preferred, page->preferred);
        keep_if_same(&common.prefetched, page->prefetched);
        common.accessed_by_devices &= page->accessed_by_devices;
        common.accessed_by_host &= page->accessed_by_host;
        common.read_mostly &= page->read_mostly;
    }
    return common;
}

static void list_accessors(const ob_advice *advice, int *devices, size_t capacity)
{
    size_t count = 0;
    if (advice->accessed_by_host)
        devices[count++] = CU_DEVICE_CPU;
    for (CUdevice device = 0; device < OB_MAX_DEVICES && count < capacity; device++)
        if (advice->accessed_by_devices >> device & 1)
            devices[count++] = device;
    while (count < capacity)
        devices[count++] = CU_DEVICE_INVALID;
}

static int id_of(CUmemLocation location)
{
    return location.type == CU_MEM_LOCATION_TYPE_INVALID ? CU_DEVICE_INVALID : location.id;
}

static CUresult report(const ob_advice *advice, CUmem_range_attribute attribute, int *data, size_t size)
{
    const int answers[] = {
        [CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY] = advice->read_mostly,
        [CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION] = device_of(advice->preferred),
        [CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE] = (int)advice->preferred.type,
        [CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_ID] = id_of(advice->preferred),
        [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION] = device_of(advice->prefetched),
        [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_TYPE] = (int)advice->prefetched.type,
        [CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION_ID] = id_of(advice->prefetched),
    };
    if (data == NULL || size == 0 || size % sizeof *data != 0 || attribute == 0 || attribute >= OB_COUNT(answers))
        return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY)
        list_accessors(advice, data, size / sizeof *data);
    else if (size == sizeof *data)
        *data = answers[attribute];
    else
        return CUDA_ERROR_INVALID_VALUE;
    return CUDA_SUCCESS;
}

CUresult ob_cuMemRangeGetAttributes(ob_thread *thread, void **data, size_t *dataSizes,
                                    CUmem_range_attribute *attributes, size_t numAttributes, CUdeviceptr devPtr,
                                    size_t count)
{
    (void)thread;
    if (data == NULL || dataSizes == NULL || attributes == NULL || numAttributes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    pages asked;
    CUresult result = find_pages(devPtr, count, &asked);
    if (result != CUDA_SUCCESS)
        return result;
    ob_advice common = common_advice(asked);
    for (size_t i = 0; result == CUDA_SUCCESS && i < numAttributes; i++)
        result = report(&common, attributes[i], data[i], dataSizes[i]);
    return result;
}

/* ---- Prefetching, discarding and attaching ---- */

static CUresult prefetch(ob_thread *thread, ob_stream *stream, uint64_t address, size_t size, CUmemLocation location)
{
    pages fetched;
    CUresult result = find_pages(address, size, &fetched);
    if (result != CUDA_SUCCESS || (result = settle_location(&location)) != CUDA_SUCCESS)
        return result;
    for (ob_advice *page = fetched.first; page < fetched.end; page++)
        page->prefetched = location;
    if (!ob_range_at(address)->is_drivers || ob_stream_may_meet_capture(stream))
        return CUDA_SUCCESS;
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        ob_paging_expect(thread, address, size);
    result = ob_submit_obManagedPrefetch(thread, OB_POST, address, size, on_wire(location), stream->handle);
    return ob_stream_note_work(stream, 0, result);
}

CUresult ob_cuMemPrefetchAsync_v2(ob_thread *thread, CUdeviceptr devPtr, size_t count, CUmemLocation location,
                                  unsigned int flags, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    return flags == 0 ? prefetch(thread, stream, devPtr, count, location) : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuMemPrefetchAsync(ob_thread *thread, CUdeviceptr devPtr, size_t count, CUdevice dstDevice,
                               CUstream hStream)
{
    return ob_cuMemPrefetchAsync_v2(thread, devPtr, count, location_of(dstDevice), 0, hStream);
}

/* What discarded memory holds is undefined, so it may as well keep what it had. */
CUresult ob_cuMemDiscardBatchAsync(ob_thread *thread, CUdeviceptr *dptrs, size_t *sizes, size_t count,
                                   unsigned long long flags, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    bool valid = dptrs != NULL && sizes != NULL && count > 0 && flags == 0 && stream->handle != CU_STREAM_LEGACY;
    for (size_t i = 0; valid && i < count; i++)
        valid = sizes[i] > 0 && managed_range(dptrs[i], sizes[i]) != NULL;
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult ob_cuMemDiscardAndPrefetchBatchAsync(ob_thread *thread, CUdeviceptr *dptrs, size_t *sizes, size_t count,
                                              CUmemLocation *prefetchLocs, size_t *prefetchLocIdxs,
                                              size_t numPrefetchLocs, unsigned long long flags, CUstream hStream)
{
    ob_stream *stream;
    CUresult result = ob_cuMemDiscardBatchAsync(thread, dptrs, sizes, count, flags, hStream);
    if (result != CUDA_SUCCESS || (result = ob_stream_resolve(thread, hStream, &stream)) != CUDA_SUCCESS)
        return result;
    bool valid = prefetchLocs != NULL && prefetchLocIdxs != NULL && numPrefetchLocs > 0 && prefetchLocIdxs[0] == 0;
    for (size_t i = 1; valid && i < numPrefetchLocs; i++)
        valid = prefetchLocIdxs[i - 1] < prefetchLocIdxs[i] && prefetchLocIdxs[i] < count;
    if (!valid)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0, location = 0; result == CUDA_SUCCESS && i < count; i++) {
        location += location + 1 < numPrefetchLocs && prefetchLocIdxs[location + 1] == i;
        result = prefetch(thread, stream, dptrs[i], sizes[i], prefetchLocs[location]);
    }
    return result;
}

/* The host and every stream can always reach the memory, which is all that any attachment promises. */
CUresult ob_cuStreamAttachMemAsync(ob_thread *thread, CUstream hStream, CUdeviceptr dptr, size_t length,
                                   unsigned int flags)
{
    ob_stream *stream;
    CUresult result = ob_stream_resolve(thread, hStream, &stream);
    if (result != CUDA_SUCCESS)
        return result;
    const ob_range *range = managed_range(dptr, length);
    bool allowed = flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST ||
                   (flags == CU_MEM_ATTACH_SINGLE && stream->handle != CU_STREAM_LEGACY);
    return allowed && range != NULL && (length == 0 || length == range->size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
