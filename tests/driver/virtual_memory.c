/* Virtual memory. Physical memory is a memory file, with its description after its last byte. Access is granted or
 * denied to all devices at once. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "allocation.h"
#include "packing.h"
#include "stream.h"

enum { GRANULARITY = 2 << 20 };

typedef struct physical {
    td_object object;
    int file;
    size_t size;
    CUmemAllocationProp properties;
    td_device *device;
    unsigned references; /* by handles and mappings */
} physical;

typedef struct reservation {
    td_object object;
    CUdeviceptr start;
    size_t size;
} reservation;

static void release_physical(void *object)
{
    physical *memory = object;
    memory->device->used_memory -= memory->size;
    close(memory->file);
    free(memory);
}

static const td_kind physical_kind = {release_physical}, reservation_kind = {free};
static td_object reservations;

#define TD_ENTER_PHYSICAL(memory, handle)                                                                              \
    TD_ENTER();                                                                                                        \
    physical *memory = (physical *)(handle); /* NOLINT(bugprone-macro-parentheses): a declaration */                   \
    TD_VALID(td_object_is(memory, &physical_kind))

static void *map_nothing(CUdeviceptr start, size_t size, int placement)
{
    return mmap((void *)start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
}

static reservation *reservation_holding(CUdeviceptr start, size_t size)
{
    TD_FOR_CHILDREN (reservation *, each, &reservations, &reservation_kind)
        if (start - each->start < each->size && size <= each->start + each->size - start)
            return each;
    return NULL;
}

CUdeviceptr td_reservation_of(const td_allocation *mapping, size_t *size)
{
    const reservation *found = reservation_holding(mapping->start, GRANULARITY);
    *size = found->size;
    return found->start;
}

CUmemAllocationHandleType td_handle_types_of(const td_allocation *mapping)
{
    return ((const physical *)mapping->source)->properties.requestedHandleTypes;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    TD_ENTER();
    TD_VALID(address != NULL && size > 0 && (size | hint) % TD_PAGE == 0 && (alignment & (alignment - 1)) == 0);
    TD_VALID(flags == 0);
    alignment = ob_max(alignment, GRANULARITY);
    if (td_packs)
        alignment = GRANULARITY;
    char *room = td_packs ? (char *)td_slots_take(size, hint) : map_nothing(hint, size + alignment, 0);
    TD_REQUIRE(room != MAP_FAILED && room != NULL, CUDA_ERROR_OUT_OF_MEMORY);
    reservation *made = td_object_create(&reservation_kind, sizeof *made, &reservations);
    *address = made->start = ob_align_up((uintptr_t)room, alignment);
    made->size = size;
    if (td_packs)
        return CUDA_SUCCESS;
    size_t skipped = made->start - (uintptr_t)room;
    munmap(room, skipped);
    munmap(room + skipped + size, alignment - skipped);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    TD_ENTER();
    reservation *found = reservation_holding(address, size);
    TD_VALID(found != NULL && found->size == size && td_allocation_overlapping(address, size) == NULL);
    if (td_packs)
        td_slots_give_back(address);
    else
        munmap((void *)address, size);
    td_object_destroy(found);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    TD_ENTER();
    TD_VALID(granularity != NULL && properties != NULL && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    *granularity = GRANULARITY;
    return CUDA_SUCCESS;
}

/* Takes `file`. */
static CUresult adopt(CUmemGenericAllocationHandle *handle, int file)
{
    physical found = {.file = file, .references = 1};
    struct stat status;
    found.size = fstat(file, &status) == 0 ? (size_t)status.st_size / GRANULARITY * GRANULARITY : 0;
    if (found.size == 0 || pread(file, &found.properties, sizeof found.properties, (off_t)found.size) <= 0 ||
        td_device_find(found.properties.location.id, &found.device) != CUDA_SUCCESS) {
        close(file);
        return CUDA_ERROR_INVALID_VALUE;
    }
    physical *memory = td_object_create(&physical_kind, sizeof *memory, NULL);
    found.object = memory->object;
    *memory = found;
    memory->device->used_memory += memory->size;
    *handle = (uintptr_t)memory;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags)
{
    TD_VALID(handle != NULL && properties != NULL && flags == 0 && size > 0 && size % GRANULARITY == 0);
    TD_ENTER_DEVICE(device, properties->location.id);
    TD_REQUIRE(properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_PERMITTED);
    TD_REQUIRE(size <= TD_DEVICE_MEMORY - device->used_memory, CUDA_ERROR_OUT_OF_MEMORY);
    int file = memfd_create("test-driver-physical", MFD_CLOEXEC);
    TD_REQUIRE(pwrite(file, properties, sizeof *properties, (off_t)size) > 0, CUDA_ERROR_OUT_OF_MEMORY);
    return adopt(handle, file);
}

static void drop(physical *memory)
{
    if (--memory->references == 0)
        td_object_destroy(memory);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    TD_ENTER_PHYSICAL(memory, handle);
    drop(memory);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle handle)
{
    TD_ENTER_PHYSICAL(memory, handle);
    TD_VALID(properties != NULL);
    *properties = memory->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags)
{
    TD_ENTER_PHYSICAL(memory, handle);
    TD_VALID(file != NULL && flags == 0 && type != 0 && type == memory->properties.requestedHandleTypes);
    *(int *)file = fcntl(memory->file, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file,
                                        CUmemAllocationHandleType type)
{
    TD_ENTER();
    TD_VALID(handle != NULL && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return adopt(handle, fcntl((int)(intptr_t)file, F_DUPFD_CLOEXEC, 0));
}

static void let_go(td_allocation *mapping)
{
    map_nothing(mapping->start, mapping->size, MAP_FIXED);
    drop(mapping->source);
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    TD_ENTER_PHYSICAL(memory, handle);
    TD_VALID(flags == 0 && offset == 0 && size == memory->size && address % GRANULARITY == 0);
    TD_VALID(td_allocation_overlapping(address, size) == NULL);
    for (size_t done = 0; done < size; done += GRANULARITY)
        TD_VALID(reservation_holding(address + done, GRANULARITY) != NULL);
    void *start = mmap((void *)address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory->file, 0);
    TD_REQUIRE(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    td_allocation *mapping = td_allocation_add(NULL, TD_MAPPED, address, size);
    mapping->device = memory->device;
    mapping->source = memory;
    mapping->let_go = let_go;
    mapping->denied = true;
    memory->references++;
    return CUDA_SUCCESS;
}

static CUresult check_whole_mappings(CUdeviceptr address, size_t size)
{
    TD_VALID(size > 0);
    for (size_t done = 0; done < size;) {
        const td_allocation *mapping = td_allocation_at(address + done);
        TD_VALID(mapping != NULL && mapping->origin == TD_MAPPED && mapping->start == address + done);
        TD_VALID((done += mapping->size) <= size);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    TD_ENTER();
    TD_TRY(check_whole_mappings(address, size));
    for (td_allocation *mapping; (mapping = td_allocation_overlapping(address, size)) != NULL;)
        td_object_destroy(mapping);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count)
{
    TD_ENTER();
    TD_VALID(access != NULL && count > 0);
    TD_TRY(check_whole_mappings(address, size));
    for (CUdeviceptr at = address; at < address + size; at += td_allocation_at(at)->size)
        td_allocation_at(at)->denied = access[count - 1].flags == CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address)
{
    TD_ENTER();
    const td_allocation *mapping = td_allocation_at(address);
    TD_VALID(flags != NULL && location != NULL && mapping != NULL && mapping->origin == TD_MAPPED);
    *flags = mapping->denied ? CU_MEM_ACCESS_FLAGS_PROT_NONE : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    TD_ENTER();
    const td_allocation *mapping = td_allocation_at((CUdeviceptr)address);
    TD_VALID(handle != NULL && mapping != NULL && mapping->origin == TD_MAPPED);
    ((physical *)mapping->source)->references++;
    *handle = (uintptr_t)mapping->source;
    return CUDA_SUCCESS;
}
