/* Asks NVML's unchanging questions in an order and with arguments that a seed picks, and prints all that the caller can
 * see of each answer. Most come many times, over other bytes each time. usage: nvml_random_questions SEED */
#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/table.h"
#include "expect.h"
#include "nvml_functions.h"

enum { LIVES = 2, QUESTIONS_A_LIFE = 4000, MOST_GPUS = 2, MOST_PARAMETERS = 6, ROOM = 1024 };

/* Every parameter is a number or a pointer, so each takes one register. */
typedef nvmlReturn_t any_function(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);

static unsigned seed, gpu_count;
static nvmlDevice_t gpus[MOST_GPUS];
static char names[2 * MOST_GPUS + 1][NVML_DEVICE_UUID_V2_BUFFER_SIZE] = {"no such GPU"};

static unsigned below(size_t bound)
{
    return (unsigned)rand_r(&seed) / 256 % bound;
}

static void start(void)
{
    OK(nvmlInit_v2());
    OK(nvmlDeviceGetCount_v2(&gpu_count));
    gpu_count = ob_min(gpu_count, MOST_GPUS);
    for (unsigned i = 0; i < gpu_count; i++) {
        nvmlPciInfo_t pci;
        OK(nvmlDeviceGetHandleByIndex_v2(i, &gpus[i]));
        OK(nvmlDeviceGetPciInfo_v3(gpus[i], &pci));
        OK(nvmlDeviceGetUUID(gpus[i], names[2 * i + 1], sizeof *names));
        memcpy(names[2 * i + 2], pci.busId, sizeof pci.busId);
    }
}

static bool has_role(const ob_nvml_function *function, size_t slot, ob_nvml_role role)
{
    for (size_t i = 0; i < function->field_count; i++)
        if (function->fields[i].place.slot == slot && function->fields[i].role == role)
            return true;
    return false;
}

static uintptr_t pick_argument(const ob_nvml_function *function, size_t index, uint8_t room[ROOM])
{
    static const unsigned numbers[] = {0, 0, 1, 1, 2, 3, NVML_NVLINK_MAX_LINKS - 1, NVML_NVLINK_MAX_LINKS, 80, 96};
    const ob_nvml_slot *slot = &function->slots[index];
    if (slot->shape == OB_NVML_VALUE)
        return has_role(function, index, OB_NVML_HANDLE_IN) ? (uintptr_t)gpus[below(gpu_count)]
                                                            : numbers[below(OB_COUNT(numbers))];
    if (slot->shape == OB_NVML_TEXT)
        return (uintptr_t)names[below(2 * gpu_count + 1)];
    for (size_t i = 0; i < ROOM; i++)
        room[i] = (uint8_t[]){0, UINT8_MAX, (uint8_t)i}[below(3)]; /* the cache asks over the first two */
    if (slot->shape == OB_NVML_VERSIONED)
        memcpy(room, &(uint32_t){(1 + below(2)) << 24 | slot->size}, sizeof(uint32_t));
    return (uintptr_t)room;
}

/* A handle is an address, so its GPU's number takes its place. What follows a string does not cross, nor need
 * the string of a call that failed. */
static void make_comparable(const ob_nvml_function *function, size_t index, bool succeeded, uint8_t room[ROOM])
{
    for (uintptr_t gpu = 0; gpu < gpu_count && has_role(function, index, OB_NVML_HANDLE_OUT); gpu++)
        if (memcmp(room, &gpus[gpu], sizeof(nvmlDevice_t)) == 0)
            memcpy(room, &gpu, sizeof gpu);
    if (function->slots[index].shape != OB_NVML_STRING)
        return;
    size_t length = succeeded ? strnlen((char *)room, ROOM) : 0;
    memset(room + length, 0, ROOM - length);
}

static void ask(const ob_nvml_function *function)
{
    _Alignas(uint64_t) uint8_t rooms[MOST_PARAMETERS][ROOM] = {0};
    uintptr_t with[MOST_PARAMETERS] = {0};
    EQUAL(function->slot_count <= MOST_PARAMETERS, true);
    printf("%s(", function->name);
    for (size_t i = 0; i < function->slot_count; i++) {
        with[i] = pick_argument(function, i, rooms[i]);
        if (with[i] < ROOM)
            printf(" %" PRIuPTR, with[i]);
    }
    any_function *call = (any_function *)dlsym(RTLD_DEFAULT, function->name);
    nvmlReturn_t result =
        call != NULL ? call(with[0], with[1], with[2], with[3], with[4], with[5]) : NVML_ERROR_FUNCTION_NOT_FOUND;
    for (size_t i = 0; i < function->slot_count; i++)
        make_comparable(function, i, result == NVML_SUCCESS, rooms[i]);
    printf(" ) = %d, %016" PRIx64 "\n", result, ob_hash(0, rooms, sizeof rooms));
}

int main(int count, char **arguments)
{
    EQUAL(count, 2);
    seed = (unsigned)strtoul(arguments[1], NULL, 10);
    for (int life = 0; life < LIVES; life++) {
        start();
        for (int asked = 0; asked < QUESTIONS_A_LIFE;) {
            const ob_nvml_function *function = &ob_nvml_functions[below(OB_NVML_FUNCTION_COUNT)];
            if (function->is_unchanging) {
                ask(function);
                asked++;
            }
        }
        OK(nvmlShutdown());
    }
    return EXIT_SUCCESS;
}
