/* Pointer attributes. Those that frameworks ask for with each copy are answered from the record. */
#include "client/memory/pool_carving.h"
#include "client/memory/reservation.h"
#include "client/memory/virtual_memory.h"
#include "client/model/device.h"
#include "client/model/memo.h"
#include "client/model/ranges.h"
#include "client/session/window.h"
#include "generated/client_calls.h"

/* The driver counts its buffers up from one; ours must not meet them. */
#define HOST_BUFFER_IDS (UINT64_C(1) << 62)

static bool answer_for_any_range(const ob_range *range, uint64_t pointer, CUpointer_attribute attribute,
                                 uint64_t *value)
{
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *value = range->context != NULL && range->pool == 0 ? range->context->node.id : 0;
        return true;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *value = ob_range_is_host(range) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        return true;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        *value = pointer;
        return true;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *value = range->kind == OB_RANGE_MANAGED;
        return true;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *value = (uint64_t)range->device;
        return true;
    default:
        return false;
    }
}

/* The worker may have no mirror of host memory to ask about. */
static uint64_t answer_for_host(const ob_range *range, uint64_t pointer, CUpointer_attribute attribute)
{
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return pointer;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        return range->sync_memops;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
        return HOST_BUFFER_IDS + range->serial;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
        return range->base;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        return range->size;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return range->pool;
    case CU_POINTER_ATTRIBUTE_MAPPED:
        return 1;
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
        return ob_range_is_read_only(range) ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ
                                            : CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE;
    default:
        return 0;
    }
}

/* Of a mapping, the driver calls its reservation the range. It knows only the span in which that lies. */
static bool answer_for_reservation(uint64_t pointer, CUpointer_attribute attribute, uint64_t *value)
{
    const ob_reservation *reserved = ob_reservation_at(pointer);
    if (reserved == NULL ||
        (attribute != CU_POINTER_ATTRIBUTE_RANGE_START_ADDR && attribute != CU_POINTER_ATTRIBUTE_RANGE_SIZE))
        return false;
    *value = attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? reserved->size : reserved->base;
    return true;
}

static bool answer_for_device(const ob_range *range, uint64_t pointer, CUpointer_attribute attribute, uint64_t *value)
{
    bool is_block = range->kind == OB_RANGE_DEVICE && range->context != NULL;
    bool is_mapping = range->kind == OB_RANGE_PART && ob_mappings_overlap(pointer, 1);
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *value = attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? range->size : range->base;
        return is_block || (is_mapping && answer_for_reservation(pointer, attribute, value));
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
        *value = attribute == CU_POINTER_ATTRIBUTE_MAPPING_SIZE ? range->size : range->base;
        return is_mapping;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: /* XLA asks before each copy within the device */
        *value = 0;
        return is_block ? range->opens == 0 : is_mapping && ob_mapping_handle_types(pointer, value);
    case CU_POINTER_ATTRIBUTE_MAPPED:
        *value = 1;
        return is_block || is_mapping;
    default:
        return false;
    }
}

/* To the driver, a spare may be larger than what the program asked for. */
static void correct_range(uint64_t pointer, CUpointer_attribute attribute, uint64_t *value)
{
    const ob_range *range = ob_range_at(pointer);
    uint64_t known;
    if (answer_for_reservation(pointer, attribute, &known) ||
        (range != NULL && answer_for_device(range, pointer, attribute, &known)))
        *value = known;
}

/* Whether the current context can reach another device's memory depends on what access it was given. */
static bool is_on_another_device(const ob_thread *thread, const ob_range *range)
{
    bool on_device = range->kind == OB_RANGE_DEVICE || range->kind == OB_RANGE_PART;
    return on_device && thread->context != NULL && thread->context == thread->current &&
           thread->context->facts.device != range->device;
}

/* The call was routed to the server that has the memory, and no GPU reaches that of another. */
static bool is_out_of_reach(const ob_thread *thread, CUpointer_attribute attribute)
{
    return attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && thread->context != thread->current;
}

static void take_from_wire(const ob_session *session, CUpointer_attribute attribute, uint64_t *value)
{
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *value = (uint32_t)ob_device_from_wire(session, (CUdevice)*value);
    if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID || attribute == CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID)
        *value = ob_id_from_wire(session, *value);
}

/* False if only the worker knows. */
static bool answer_locally(const ob_thread *thread, uint64_t pointer, CUpointer_attribute attribute, bool lenient,
                           ob_pointer_answer *answer)
{
    const ob_range *range = ob_range_at(pointer);
    *answer = (ob_pointer_answer){.size = ob_pointer_attribute_size(attribute)};
    if (attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS)
        return false;
    if (range == NULL) {
        if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER)
            answer->value[0] = pointer;
        if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            answer->value[0] = (uint64_t)CU_DEVICE_INVALID;
        if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR || attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            answer->size = 0; /* the driver leaves these alone */
        return lenient && (!ob_window_is_servers(pointer) || ob_arenas_hold(pointer));
    }
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && is_on_another_device(thread, range))
        return false;
    if (answer_for_any_range(range, pointer, attribute, answer->value) ||
        ob_carved_attribute(range, attribute, answer->value))
        return true;
    if (ob_range_is_on_client(range)) {
        answer->value[0] = answer_for_host(range, pointer, attribute);
        return true;
    }
    return answer_for_device(range, pointer, attribute, answer->value) ||
           (lenient && attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER);
}

static CUresult get_attributes(ob_thread *thread, unsigned count, const CUpointer_attribute *attributes, void **data,
                               CUdeviceptr pointer, bool lenient)
{
    ob_buffer_reset(&thread->scratch);
    ob_pointer_answer *answers = (ob_pointer_answer *)ob_buffer_extend(&thread->scratch, count * sizeof *answers);
    if (answers == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    bool all_local = true;
    for (unsigned i = 0; i < count; i++) {
        if (data[i] == NULL || ob_pointer_attribute_size(attributes[i]) == 0)
            return CUDA_ERROR_INVALID_VALUE;
        all_local &= answer_locally(thread, pointer, attributes[i], lenient, &answers[i]);
    }
    CUresult result = all_local ? CUDA_SUCCESS
                                : ob_call_obPointerAttributes(thread, ob_carved_address_for_driver(thread, pointer),
                                                              attributes, count, lenient, answers);
    for (unsigned i = 0; result == CUDA_SUCCESS && i < count; i++) {
        if (!all_local && answers[i].value[0] != 0)
            correct_range(pointer, attributes[i], answers[i].value);
        if (!all_local)
            take_from_wire(thread->session, attributes[i], answers[i].value);
        ob_carved_attribute(ob_range_at(pointer), attributes[i], answers[i].value);
        /* No device of this machine can reach it with RDMA. */
        if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE || is_out_of_reach(thread, attributes[i]))
            answers[i].value[0] = 0;
        memcpy(data[i], answers[i].value, ob_min(answers[i].size, ob_pointer_attribute_size(attributes[i])));
    }
    return result;
}

CUresult ob_cuPointerGetAttribute(ob_thread *thread, void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    const ob_range *range = ob_range_at(ptr);
    if ((range == NULL && !ob_window_is_servers(ptr)) || is_out_of_reach(thread, attribute))
        return CUDA_ERROR_INVALID_VALUE;
    uint64_t value;
    if (range != NULL && data != NULL && ob_pointer_attribute_size(attribute) == sizeof(uint32_t) &&
        answer_for_any_range(range, ptr, attribute, &value)) {
        memcpy(data, &value, sizeof(uint32_t));
        return CUDA_SUCCESS;
    }
    return get_attributes(thread, 1, &attribute, &data, ptr, false);
}

CUresult ob_cuPointerGetAttributes(ob_thread *thread, unsigned int numAttributes, CUpointer_attribute *attributes,
                                   void **data, CUdeviceptr ptr)
{
    if (numAttributes == 0 || attributes == NULL || data == NULL)
        return CUDA_ERROR_INVALID_VALUE;
    return get_attributes(thread, numAttributes, attributes, data, ptr, true);
}

CUresult ob_cuPointerSetAttribute(ob_thread *thread, const void *value, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    if (value == NULL || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return CUDA_ERROR_INVALID_VALUE;
    ob_range *range = ob_range_at(ptr);
    bool is_ours = range != NULL && (ob_range_is_on_client(range) || range->arena != NULL);
    ptr = ob_carved_address_for_driver(thread, ptr);
    bool is_block = range != NULL && range->context != NULL && range->context == thread->context &&
                    range->kind == OB_RANGE_DEVICE && range->opens == 0 && *(const unsigned *)value <= 1;
    uint64_t name = is_block ? ob_memo_name(thread, OB_OP_cuPointerSetAttribute) : 0;
    ob_how how = ob_memo_how(thread, name);
    CUresult result = is_ours ? CUDA_SUCCESS : ob_submit_cuPointerSetAttribute(thread, how, value, attribute, ptr);
    ob_memo_note(thread, name, result);
    if (result == CUDA_SUCCESS && (range = ob_range_at(ptr)) != NULL)
        range->sync_memops = *(const unsigned *)value != 0;
    return result;
}
