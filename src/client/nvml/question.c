#include "client/nvml/question.h"

#include <stdio.h>
#include <string.h>

#include "nvml_functions.h"

typedef struct usual {
    uint16_t index;
    uint32_t room; /* for its string, as most callers give it */
} usual;

static const usual about_system[] = {
    {OB_nvmlDeviceGetCount_v2, 0},
    {OB_nvmlSystemGetCudaDriverVersion, 0},
    {OB_nvmlSystemGetCudaDriverVersion_v2, 0},
    {OB_nvmlSystemGetDriverVersion, NVML_SYSTEM_DRIVER_VERSION_BUFFER_SIZE},
};

static const usual about_gpu[] = {
    {OB_nvmlDeviceGetArchitecture, 0},
    {OB_nvmlDeviceGetCudaComputeCapability, 0},
    {OB_nvmlDeviceGetIndex, 0},
    {OB_nvmlDeviceGetMinorNumber, 0},
    {OB_nvmlDeviceGetName, NVML_DEVICE_NAME_V2_BUFFER_SIZE},
    {OB_nvmlDeviceGetPciInfo_v3, 0},
    {OB_nvmlDeviceGetUUID, NVML_DEVICE_UUID_V2_BUFFER_SIZE},
};

static size_t size_of(const ob_nvml_question *question, size_t slot)
{
    return question->sizes[slot] != UINT16_MAX ? question->sizes[slot] : 0;
}

static size_t offset_of(const ob_nvml_question *question, size_t slot)
{
    size_t offset = 0;
    for (size_t i = 0; i < slot; i++)
        offset += size_of(question, i);
    return offset;
}

static size_t input_size(const ob_nvml_slot *slot, size_t size)
{
    return slot->input_only ? size : slot->shape == OB_NVML_VERSIONED ? ob_min(size, sizeof(uint32_t)) : 0;
}

bool ob_nvml_names_only_gpus(size_t index, const ob_nvml_bytes *parts, ob_nvml_role role)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    for (const ob_nvml_field *field = function->fields; field < function->fields + function->field_count; field++) {
        const uint8_t *at = field->role == role ? ob_nvml_field_at(parts, field, 0) : NULL;
        uint64_t token = OB_NVML_FIRST_GPU_TOKEN;
        if (at != NULL)
            memcpy(&token, at, sizeof token);
        if (token - OB_NVML_FIRST_GPU_TOKEN >= OB_NVML_MAX_GPUS)
            return false;
    }
    return true;
}

bool ob_nvml_question_from(size_t index, const ob_nvml_bytes *request, ob_nvml_question *question)
{
    const ob_nvml_function *function = &ob_nvml_functions[index];
    if (!function->is_unchanging || !ob_nvml_names_only_gpus(index, request, OB_NVML_HANDLE_IN))
        return false;
    *question = (ob_nvml_question){.index = (uint16_t)index};
    for (size_t i = 0, offset = 0; i < function->slot_count; offset += size_of(question, i++)) {
        if (request[i].size > sizeof question->bytes - offset)
            return false;
        question->sizes[i] = request[i].data != NULL ? (uint16_t)request[i].size : UINT16_MAX;
        if (request[i].data != NULL)
            memcpy(question->bytes + offset, request[i].data, input_size(&function->slots[i], request[i].size));
    }
    return true;
}

ob_nvml_message ob_nvml_question_pose(ob_nvml_question *question, uint8_t filler)
{
    const ob_nvml_function *function = &ob_nvml_functions[question->index];
    ob_nvml_message request = {0};
    snprintf(request.name, sizeof request.name, "%s", function->name);
    for (size_t i = 0; i < function->slot_count; i++) {
        if (question->sizes[i] == UINT16_MAX)
            continue;
        ob_nvml_bytes part = request.parts[i] =
            (ob_nvml_bytes){question->bytes + offset_of(question, i), question->sizes[i]};
        size_t kept = input_size(&function->slots[i], part.size);
        memset(part.data + kept, filler, part.size - kept);
    }
    return request;
}

/* Of a parameter that is passed by value. */
static uint64_t value_of(const ob_nvml_question *question, size_t slot)
{
    uint64_t value = 0;
    memcpy(&value, question->bytes + offset_of(question, slot), ob_min(size_of(question, slot), sizeof value));
    return value;
}

static ob_nvml_question with_value(ob_nvml_question question, size_t slot, uint64_t value)
{
    memcpy(question.bytes + offset_of(&question, slot), &value, ob_min(size_of(&question, slot), sizeof value));
    return question;
}

static void append(ob_nvml_questions *questions, ob_nvml_question question)
{
    if (questions->count < OB_COUNT(questions->each))
        questions->each[questions->count++] = question;
}

/* `gpu` is a token, or 0 for functions that take none. */
static void append_usual(ob_nvml_questions *questions, const usual *list, size_t count, uint64_t gpu)
{
    for (const usual *each = list; each < list + count; each++) {
        const ob_nvml_function *function = &ob_nvml_functions[each->index];
        ob_nvml_question question = {.index = each->index};
        for (size_t i = 0; i < function->slot_count; i++) {
            const ob_nvml_slot *slot = &function->slots[i];
            question.sizes[i] = ob_nvml_travels_up(slot) ? (uint16_t)slot->size : 0;
            if (slot->shape == OB_NVML_VALUE)
                question = with_value(question, i, i == 0 && gpu != 0 ? gpu : each->room);
        }
        append(questions, question);
    }
}

void ob_nvml_foresee_after_init(ob_nvml_questions *questions)
{
    append_usual(questions, about_system, OB_COUNT(about_system), 0);
}

void ob_nvml_foresee_after(const ob_nvml_question *asked, uint64_t gpus, ob_nvml_questions *questions)
{
    switch (asked->index) {
    case OB_nvmlDeviceGetHandleByIndex: /* not sooner, since NVML starts a GPU only when its handle is asked for */
    case OB_nvmlDeviceGetHandleByIndex_v2:
        if (value_of(asked, 0) < OB_NVML_MAX_GPUS)
            append_usual(questions, about_gpu, OB_COUNT(about_gpu), OB_NVML_FIRST_GPU_TOKEN + value_of(asked, 0));
        return;
    case OB_nvmlDeviceGetNvLinkCapability:
    case OB_nvmlDeviceGetNvLinkRemoteDeviceType:
    case OB_nvmlDeviceGetNvLinkRemotePciInfo:
    case OB_nvmlDeviceGetNvLinkRemotePciInfo_v2:
    case OB_nvmlDeviceGetNvLinkVersion:
        for (unsigned link = value_of(asked, 1) + 1; link < NVML_NVLINK_MAX_LINKS; link++)
            append(questions, with_value(*asked, 1, link));
        return;
    case OB_nvmlDeviceGetP2PStatus:
        for (; gpus != 0; gpus &= gpus - 1) {
            ob_nvml_question other = with_value(*asked, 1, OB_NVML_FIRST_GPU_TOKEN + __builtin_ctzll(gpus));
            append(questions, other);
            if (value_of(asked, 2) == NVML_P2P_CAPS_INDEX_READ)
                append(questions, with_value(other, 2, NVML_P2P_CAPS_INDEX_WRITE));
        }
        return;
    default:
        for (size_t i = 0; i < OB_COUNT(about_gpu); i++) {
            if (about_gpu[i].index == asked->index)
                append_usual(questions, about_gpu, OB_COUNT(about_gpu), value_of(asked, 0));
        }
    }
}
