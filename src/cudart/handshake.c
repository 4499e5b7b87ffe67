#include "cudart/handshake.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/compiler.h"
#include "cudart/md2.h"

static const uint8_t key[OB_MD2_SIZE] = {0x14, 0x6a, 0xdd, 0xae, 0x53, 0xa9, 0xa7, 0x52,
                                         0xaa, 0x08, 0x41, 0x36, 0x0b, 0xf5, 0x5a, 0x9f};

/* The last digit of the version picks one of three questions. The first two have fixed answers. */
static const uint64_t fixed_answers[2][2] = {{0x3341181c03cb675c, 0x8ed383aa1f4cd1e8},
                                             {0x1841181c03cb675c, 0x8ed383aa1f4cd1e8}};

typedef struct device_facts {
    CUuuid uuid;
    int32_t pci_domain, pci_bus, pci_device;
} device_facts;

/* The input of HMAC's inner hash. */
typedef struct message {
    uint8_t padded_key[OB_MD2_SIZE];
    uint32_t driver_version, version, process, thread;
    const void *addresses[3];
    uint64_t unix_seconds;
    device_facts devices[OB_MAX_DEVICES];
} message;

static void pad_key(uint8_t *to, uint8_t pad)
{
    for (size_t i = 0; i < sizeof key; i++)
        to[i] = key[i] ^ pad;
}

/* Asks the library's own exports, as the runtime does. */
static void describe(CUdevice device, device_facts *facts)
{
    cuDeviceGetUuid_v2(&facts->uuid, device);
    cuDeviceGetAttribute(&facts->pci_domain, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, device);
    cuDeviceGetAttribute(&facts->pci_bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device);
    cuDeviceGetAttribute(&facts->pci_device, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, device);
}

CUresult ob_runtime_handshake(uint32_t version, uint64_t unix_seconds, const void *const addresses[3],
                              uint64_t answer[2])
{
    if (version % 10 < OB_COUNT(fixed_answers)) {
        memcpy(answer, fixed_answers[version % 10], sizeof fixed_answers[0]);
        return CUDA_SUCCESS;
    }
    int driver_version = 0, count = 0;
    cuDriverGetVersion(&driver_version);
    cuDeviceGetCount(&count);
    message inner = {.driver_version = (uint32_t)driver_version,
                     .version = version,
                     .process = (uint32_t)getpid(),
                     .thread = (uint32_t)pthread_self(),
                     .addresses = {addresses[0], addresses[1], addresses[2]},
                     .unix_seconds = unix_seconds};
    for (CUdevice device = 0; device < count; device++)
        describe(device, &inner.devices[device]);
    uint8_t outer[2 * OB_MD2_SIZE];
    pad_key(inner.padded_key, 0x36);
    pad_key(outer, 0x5c);
    ob_md2(&inner, offsetof(message, devices) + (size_t)count * sizeof(device_facts), outer + OB_MD2_SIZE);
    ob_md2(outer, sizeof outer, (uint8_t *)answer);
    return CUDA_SUCCESS;
}
