#include "client/kernel/prediction.h"

#include "client/model/backlog.h"
#include "client/model/device.h"
#include "client/model/remembered.h"
#include "protocol/fat_binary.h"

enum {
    ALWAYS_READ = 1 << 20,
    BYTES_READ_IN_A_NANOSECOND = 2,
    LARGEST_READ = 64 << 20,
    MOST_DATA = 4 << 20,       /* of variables: hundreds of loads fit in what counts as ample memory */
    CHECKED_ARCHITECTURE = 90, /* a wrong prediction ends the session, and the rules have met no other's driver */
};

/* A kernel's traits are its tags, and these, each of which brings another rule into play. */
typedef enum feature {
    IN_LIBRARY = OB_CUBIN_TAGS,
    IN_MODULE,
    HAS_SHARED,
    HAS_CONSTANTS,
    HAS_STACK,
    IS_SHORT_OF_REGISTERS,
    KERNEL_TRAITS
} feature;

static unsigned architecture_of(CUdevice device)
{
    return 10 * (unsigned)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           (unsigned)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

ob_cubin *ob_prediction_read(ob_thread *thread, const ob_images *images)
{
    CUdevice device = thread->context->facts.device;
    unsigned architecture = architecture_of(device);
    if (images->sole == NULL || ob_devices[device].facts.is_jit_forced)
        return NULL;
    size_t worth = ALWAYS_READ + (size_t)thread->session->waits.round_trip * BYTES_READ_IN_A_NANOSECOND;
    ob_pause();
    ob_cubin *cubin = ob_image_read_cubin(images->sole, images->sole_size, architecture, ob_min(worth, LARGEST_READ));
    ob_resume();
    return cubin;
}

static uint64_t key_of(ob_question question, const ob_context *context, const ob_cubin *cubin, uint64_t trait)
{
    return ob_remembered_key(question, context->history, (uint64_t[]){cubin->format, trait}, 2 * sizeof trait);
}

uint64_t ob_prediction_key_of_doubt(const ob_context *context, const ob_cubin *cubin)
{
    return key_of(OB_QUESTION_MISPREDICTED, context, cubin, 0);
}

static bool is_predictable(const ob_thread *thread, const ob_context *context, const ob_cubin *cubin)
{
    return cubin != NULL && cubin->architecture == architecture_of(context->facts.device) &&
           cubin->architecture == CHECKED_ARCHITECTURE && cubin->data_bytes <= MOST_DATA &&
           ob_backlog_is_allowed(ob_model_of(thread)) &&
           !ob_remembered_success(thread, ob_prediction_key_of_doubt(context, cubin));
}

bool ob_predict_load(const ob_thread *thread, const ob_context *context, const ob_cubin *cubin)
{
    bool is_sure = is_predictable(thread, context, cubin);
    for (size_t i = 0; is_sure && i < cubin->trait_count; i++)
        is_sure = ob_remembered_success(thread, key_of(OB_QUESTION_CUBIN_TRAIT, context, cubin, cubin->traits[i]));
    return is_sure;
}

void ob_prediction_note_load(ob_thread *thread, const ob_context *context, const ob_cubin *cubin)
{
    if (!is_predictable(thread, context, cubin))
        return;
    for (size_t i = 0; i < cubin->trait_count; i++)
        ob_remember_success(thread, key_of(OB_QUESTION_CUBIN_TRAIT, context, cubin, cubin->traits[i]));
}

/* As in cuda_occupancy.h: a warp takes its registers in units, from one of four equal parts of the file. */
static size_t threads_with_registers(CUdevice device, uint32_t registers)
{
    enum { UNIT = 256, PARTS = 4 };
    size_t in_a_part = (size_t)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK) / PARTS;
    return in_a_part / ob_align_up((uint64_t)registers * OB_WARP, UNIT) * PARTS * OB_WARP;
}

/* What the worker would learn by trying blocks, in a grid of one, and clusters. */
static void predict_trials(const ob_cubin_kernel *kernel, ob_attributes *attributes)
{
    if (kernel->cluster[0] * kernel->cluster[1] * kernel->cluster[2] > 1)
        return;
    uint32_t most = (uint32_t)attributes->values[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK];
    attributes->takes_any_block = kernel->block[0] == 0 && most >= OB_ODD_BLOCK;
    for (size_t i = 0; i < OB_COUNT(ob_usual_widths); i++)
        if (kernel->block[0] == ob_usual_widths[i] && kernel->block[1] * kernel->block[2] == 1 &&
            kernel->block[0] <= most)
            attributes->block_width = ob_usual_widths[i];
    bool takes_clusters = attributes->values[CU_FUNC_ATTRIBUTE_BINARY_VERSION] >= OB_FIRST_WITH_CLUSTERS &&
                          (attributes->takes_any_block || attributes->block_width != 0) && kernel->cluster[0] == 0 &&
                          (kernel->most_blocks == 0 || kernel->most_blocks >= OB_PORTABLE_CLUSTER);
    attributes->cluster_size = takes_clusters ? OB_PORTABLE_CLUSTER : 0;
}

/* False for a kernel that these rules do not cover. */
static bool predict_attributes(CUdevice device, const ob_cubin *cubin, const ob_cubin_kernel *kernel,
                               ob_attributes *attributes)
{
    enum { MOST_REGISTERS = 255, LARGEST_STACK = 512 << 10 };
    int reserved = ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK);
    int room = ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
    int shared = kernel->shared_bytes > 0 ? (int)kernel->shared_bytes - reserved : 0; /* the cubin counts that in */
    if (kernel->registers - 1 >= MOST_REGISTERS || kernel->stack_bytes > LARGEST_STACK || shared < 0 || shared > room)
        return false;
    size_t threads = ob_min((size_t)ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
                            threads_with_registers(device, kernel->registers));
    *attributes = (ob_attributes){.known = (1U << CU_FUNC_ATTRIBUTE_MAX) - 1};
    int *values = attributes->values;
    values[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] =
        (int)(kernel->most_threads != 0 ? ob_min(threads, kernel->most_threads) : threads);
    values[CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES] = shared;
    values[CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES] = (int)cubin->constant_bytes;
    values[CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES] = (int)kernel->stack_bytes;
    values[CU_FUNC_ATTRIBUTE_NUM_REGS] = (int)kernel->registers;
    values[CU_FUNC_ATTRIBUTE_PTX_VERSION] = (int)cubin->ptx_architecture;
    values[CU_FUNC_ATTRIBUTE_BINARY_VERSION] = (int)cubin->architecture;
    values[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = room - shared;
    values[CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = -1;
    values[CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET] = kernel->needs_cluster;
    for (int axis = 0; axis < 3; axis++)
        values[CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH + axis] = (int)kernel->cluster[axis];
    return true;
}

typedef struct prediction {
    ob_description *description;
    size_t trait_count;
    uint64_t keys[KERNEL_TRAITS];
} prediction;

static void list_traits(const ob_context *context, const ob_code *code, const ob_cubin_kernel *kernel, prediction *made)
{
    const int *values = made->description->found.of_function.values;
    CUdevice device = context->facts.device;
    const bool features[KERNEL_TRAITS] = {
        [IN_LIBRARY] = code->node.kind == OB_HANDLE_CUlibrary,
        [IN_MODULE] = code->node.kind == OB_HANDLE_CUmodule,
        [HAS_SHARED] = kernel->shared_bytes > 0,
        [HAS_CONSTANTS] = values[CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES] > 0,
        [HAS_STACK] = kernel->stack_bytes > 0,
        [IS_SHORT_OF_REGISTERS] = values[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] != (int)kernel->most_threads &&
                                  values[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] <
                                      ob_device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
    };
    for (unsigned trait = 0; trait < KERNEL_TRAITS; trait++)
        if (trait < OB_CUBIN_TAGS ? ob_cubin_kernel_has_tag(kernel, trait) : features[trait])
            made->keys[made->trait_count++] = key_of(OB_QUESTION_KERNEL_TRAIT, context, code->cubin, trait);
}

static bool predict(const ob_thread *thread, const ob_context *context, const ob_code *code, uint64_t name_hash,
                    prediction *made)
{
    const ob_cubin *cubin = code->cubin;
    const ob_cubin_kernel *kernel = is_predictable(thread, context, cubin) ? ob_cubin_find(cubin, name_hash) : NULL;
    ob_found *found = &made->description->found;
    if (kernel == NULL || kernel->parameter_count > OB_MAX_FOUND_PARAMETERS)
        return false;
    *found = (ob_found){.count = kernel->parameter_count, .has_that_name = true};
    if (!predict_attributes(context->facts.device, cubin, kernel, &found->of_function))
        return false;
    if (code->node.kind == OB_HANDLE_CUlibrary)
        found->of_kernel = found->of_function;
    predict_trials(kernel, &found->of_function);
    const ob_cubin_parameter *parameters = ob_cubin_parameters(cubin, kernel);
    for (unsigned i = 0; i < found->count; i++)
        made->description->parameters[i] = (ob_parameter){parameters[i].offset, parameters[i].size};
    list_traits(context, code, kernel, made);
    return true;
}

bool ob_predict_look_up(const ob_thread *thread, const ob_context *context, const ob_code *code, uint64_t name_hash,
                        ob_description *predicted)
{
    prediction made = {.description = predicted};
    bool is_sure = predict(thread, context, code, name_hash, &made) && ob_predict_load(thread, context, code->cubin);
    for (size_t i = 0; is_sure && i < made.trait_count; i++)
        is_sure = ob_remembered_success(thread, made.keys[i]);
    return is_sure;
}

void ob_prediction_note_look_up(ob_thread *thread, const ob_context *context, const ob_code *code, uint64_t name_hash,
                                const ob_description *actual)
{
    ob_description predicted;
    prediction made = {.description = &predicted};
    if (!predict(thread, context, code, name_hash, &made))
        return;
    if (memcmp(&predicted.found, &actual->found, sizeof actual->found) != 0 ||
        memcmp(predicted.parameters, actual->parameters, actual->found.count * sizeof *actual->parameters) != 0) {
        ob_remember_success(thread, ob_prediction_key_of_doubt(context, code->cubin));
        return;
    }
    ob_prediction_note_load(thread, context, code->cubin);
    for (size_t i = 0; i < made.trait_count; i++)
        ob_remember_success(thread, made.keys[i]);
}
