/* A client whose requests do not add up. Its worker must answer each with an error, and go on serving. */
#include <stdlib.h>
#include <string.h>

#include "expect.h"
#include "job/job.h"
#include "nvml_functions.h"

#define PART(object)                                                                                                   \
    {                                                                                                                  \
        (uint8_t *)&(object), sizeof(object)                                                                           \
    }
#define ASK(...) ask((ob_nvml_message){__VA_ARGS__}, NULL)

static ob_job_connection connection;
static uint64_t gpu; /* its token */

static nvmlReturn_t ask(ob_nvml_message request, uint64_t *device)
{
    ob_nvml_message reply;
    EQUAL(ob_nvml_send(connection.link, &request), OB_OK);
    EQUAL(ob_nvml_receive(connection.link, &reply), OB_OK);
    if (device != NULL)
        memcpy(device, reply.parts[1].data, sizeof *device);
    free(reply.storage);
    return reply.result;
}

static void find_gpu(void)
{
    unsigned index = 0;
    OK(ask((ob_nvml_message){"nvmlDeviceGetHandleByIndex_v2", .parts = {PART(index), PART(gpu)}}, &gpu));
}

static void send_chosen_requests(void)
{
    char byte = 'x';
    unsigned many = 1000;
    nvmlFieldValue_t one_field = {0};
    FAILS(ASK("nvmlNoSuchFunction", .result = 0), FUNCTION_NOT_FOUND);
    FAILS(ASK("nvmlDeviceSetPowerManagementLimit", .parts = {PART(gpu), PART(many)}), NO_PERMISSION);
    FAILS(ASK("nvmlDeviceGetIndex", .parts = {PART(gpu), PART(byte)}), INVALID_ARGUMENT);
    FAILS(ASK("nvmlDeviceGetIndex", .parts = {{0}, PART(many)}), INVALID_ARGUMENT);
    FAILS(ASK("nvmlDeviceGetHandleByUUID", .parts = {PART(byte), PART(gpu)}), INVALID_ARGUMENT);
    FAILS(ASK("nvmlDeviceGetFieldValues", .parts = {PART(gpu), PART(many), PART(one_field)}), INVALID_ARGUMENT);

    /* The array's slot is null, so the worker must not follow the pointer. */
    nvmlProcessDetailList_t list = {nvmlProcessDetailList_v1, 0, 1, (nvmlProcessDetail_v1_t *)16};
    FAILS(ASK("nvmlDeviceGetRunningProcessDetailList", .parts = {PART(gpu), PART(list)}), INSUFFICIENT_SIZE);
}

/* Mostly of the right sizes and with a real handle, so that they get past the first check. */
static void send_random_requests(const ob_nvml_function *function, unsigned *seed)
{
    static uint32_t words[OB_NVML_MAX_SLOTS][4096];
    ob_nvml_message request = {0};
    snprintf(request.name, sizeof request.name, "%s", function->name);
    for (size_t i = 0; i < function->slot_count; i++) {
        for (size_t word = 0; word < 64; word++)
            words[i][word] = rand_r(seed) % 4 == 0 ? (uint32_t)rand_r(seed) * 2 : (uint32_t)rand_r(seed) % 4;
        if (i == 0 && rand_r(seed) % 4 != 0)
            memcpy(words[i], &gpu, sizeof gpu);
        request.parts[i] = (ob_nvml_bytes){rand_r(seed) % 8 == 0 ? NULL : (uint8_t *)words[i], sizeof words[i]};
    }
    for (size_t i = 0; i < function->slot_count; i++) {
        size_t size = 0;
        if (request.parts[i].data != NULL && ob_nvml_travels_up(&function->slots[i]))
            (void)ob_nvml_measure(function, i, request.parts, &size);
        request.parts[i].size = size > sizeof words[i] || rand_r(seed) % 8 == 0 ? (size_t)rand_r(seed) % 64 : size;
    }
    ask(request, NULL);
}

int main(void)
{
    EQUAL(ob_job_join(OB_SERVICE_NVML, &connection, NULL), OB_OK);
    OK(ASK("nvmlInit_v2", .result = 0));
    find_gpu();
    send_chosen_requests();
    unsigned seed = 1;
    for (size_t index = 0; index < OB_NVML_FUNCTION_COUNT; index++)
        for (int i = 0; i < 16 && index != OB_nvmlShutdown; i++)
            send_random_requests(&ob_nvml_functions[index], &seed);
    find_gpu();

    /* What is not a message at all ends the session. */
    ob_nvml_message reply;
    EQUAL(ob_link_send(connection.link, &(struct iovec){&seed, sizeof seed}, 1), OB_OK);
    EQUAL(ob_nvml_receive(connection.link, &reply) == OB_OK, 0);
    puts("ok");
    return 0;
}
