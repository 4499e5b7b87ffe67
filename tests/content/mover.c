/* Moves bytes to the device and back, and checks them. Each argument is a step:
 *
 * - KIND:SEED:BYTES[:HOW]. KIND is noise, zeros, bf16, fp32, pixels (normalized 8-bit images) or tiled (one noisy MiB,
 *   over and over). HOW is pinned, held (pinned, with a pause on each side of the call), rows to read back into pitched
 *   memory, or unread to read nothing back. The source is overwritten as soon as CUDA allows.
 * - module:SEED:BYTES loads a module of that size, and launches nothing.
 * - link:SEED:BYTES links such a module, and loads nothing.
 * - pause says so, and waits for a line. */
#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, ROW = 1000, PITCH = 1024 };

static void check(CUresult result, const char *what)
{
    if (result != CUDA_SUCCESS) {
        printf("%s: error %d\n", what, result);
        exit(EXIT_FAILURE);
    }
}
#define CHECK(call) check(call, #call)

static uint8_t *allocate(size_t size)
{
    uint8_t *bytes = calloc(size + sizeof(uint64_t), 1);
    check(bytes != NULL ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY, "calloc");
    return bytes;
}

static uint64_t next_random(uint64_t *state)
{
    *state = *state * UINT64_C(6364136223846793005) + 1;
    uint64_t mixed = (*state ^ *state >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return mixed ^ mixed >> 32;
}

/* Near enough to a normal distribution, as weights are. */
static uint32_t next_weight(uint64_t *state)
{
    uint64_t bits = next_random(state);
    int64_t sum = (int64_t)(bits % MIB + bits / MIB % MIB + bits / MIB / MIB % MIB) - 3 * MIB / 2;
    float weight = (float)sum * 3.7e-8F;
    uint32_t word;
    memcpy(&word, &weight, sizeof word);
    return word;
}

/* Planes of three colors, each with 256 values of its own. A pixel is one of 32 levels around its row's. */
static void fill_with_pixels(uint64_t seed, uint8_t *bytes, size_t size)
{
    enum { SIDE = 224 };
    static const float means[] = {0.485F, 0.456F, 0.406F}, deviations[] = {0.229F, 0.224F, 0.225F};
    for (size_t i = 0; i * sizeof(float) < size; i++) {
        size_t color = i / SIDE / SIDE % 3, level = i / SIDE % SIDE + next_random(&seed) % 32;
        float pixel = ((float)level / 255 - means[color]) / deviations[color];
        memcpy(bytes + i * sizeof pixel, &pixel, sizeof pixel);
    }
}

static void fill(const char *kind, uint64_t seed, uint8_t *bytes, size_t size)
{
    bool is_bf16 = strcmp(kind, "bf16") == 0, is_fp32 = strcmp(kind, "fp32") == 0,
         is_tiled = strcmp(kind, "tiled") == 0;
    if (strcmp(kind, "pixels") == 0)
        fill_with_pixels(seed, bytes, size);
    if (strcmp(kind, "zeros") == 0 || strcmp(kind, "pixels") == 0)
        return;
    for (size_t at = 0; at < (is_tiled && size > MIB ? MIB : size); at += sizeof(uint32_t)) {
        uint32_t word = is_bf16 || is_fp32 ? next_weight(&seed) : (uint32_t)next_random(&seed);
        if (is_bf16)
            word = word >> 16 | (next_weight(&seed) & 0xffff0000);
        memcpy(bytes + at, &word, sizeof word);
    }
    for (size_t at = MIB; is_tiled && at < size; at += MIB)
        memcpy(bytes + at, bytes, size - at < MIB ? size - at : MIB);
}

static void read_back_in_rows(uint8_t *to, CUdeviceptr from, size_t size)
{
    uint8_t *rows = allocate(size / ROW * PITCH);
    CHECK(cuMemcpy2DUnaligned(&(CUDA_MEMCPY2D){.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                               .srcDevice = from,
                                               .srcPitch = ROW,
                                               .dstMemoryType = CU_MEMORYTYPE_HOST,
                                               .dstHost = rows,
                                               .dstPitch = PITCH,
                                               .WidthInBytes = ROW,
                                               .Height = size / ROW}));
    for (size_t row = 0; row < size / ROW; row++)
        memcpy(to + row * ROW, rows + row * PITCH, ROW);
    free(rows);
}

static void pause_for_a_line(void)
{
    puts("paused");
    fflush(stdout);
    getchar();
}

static void move(const char *kind, uint64_t seed, size_t size, const char *how)
{
    bool is_held = strcmp(how, "held") == 0, is_pinned = is_held || strcmp(how, "pinned") == 0;
    bool is_unread = strcmp(how, "unread") == 0;
    uint8_t *expected = allocate(size), *host = is_pinned ? NULL : allocate(size);
    CUdeviceptr device;
    if (is_pinned)
        CHECK(cuMemAllocHost((void **)&host, size));
    CHECK(cuMemAlloc(&device, size));
    fill(kind, seed, expected, size);
    memcpy(host, expected, size);
    if (is_held)
        pause_for_a_line();
    CHECK(cuMemcpyHtoDAsync(device, host, size, NULL));
    if (is_held)
        pause_for_a_line();
    if (is_pinned)
        CHECK(cuStreamSynchronize(NULL));
    memset(host, 0xee, size);
    if (strcmp(how, "rows") == 0)
        read_back_in_rows(host, device, size);
    else
        CHECK(is_unread ? cuCtxSynchronize() : cuMemcpyDtoH(host, device, size));
    check(is_unread || memcmp(host, expected, size) == 0 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN,
          "the bytes that came back");
    CHECK(cuMemFree(device));
    if (is_pinned)
        CHECK(cuMemFreeHost(host));
    else
        free(host);
    free(expected);
}

static char *write_module(uint64_t seed, size_t size)
{
    static const char code[] = "\n.version 8.0\n.target sm_75\n.address_size 64\n.visible .entry nothing() { ret; }\n";
    char *text = (char *)allocate(size);
    size_t comments = size - sizeof code;
    for (size_t at = 0; at < comments; at++)
        text[at] = (char)(at % 80 < 2 ? '/' : at % 80 == 79 ? '\n' : 'a' + next_random(&seed) % 26);
    memset(text + comments / 80 * 80, ' ', comments % 80);
    memcpy(text + comments, code, sizeof code);
    return text;
}

static void link_module(uint64_t seed, size_t size)
{
    char *text = write_module(seed, size);
    CUlinkState link;
    CHECK(cuLinkCreate(0, NULL, NULL, &link));
    CHECK(cuLinkAddData(link, CU_JIT_INPUT_PTX, text, size, "input", 0, NULL, NULL));
    CHECK(cuLinkComplete(link, &(void *){NULL}, NULL));
    CHECK(cuLinkDestroy(link));
    free(text);
}

static void load_module(uint64_t seed, size_t size)
{
    char *text = write_module(seed, size);
    CUmodule module;
    CHECK(cuModuleLoadData(&module, text));
    CHECK(cuModuleUnload(module));
    free(text);
}

int main(int count, char **steps)
{
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    for (int i = 1; i < count; i++) {
        const char *kind = strsep(&steps[i], ":"), *seed = strsep(&steps[i], ":"), *size = strsep(&steps[i], ":");
        if (size == NULL) {
            pause_for_a_line();
        } else if (strcmp(kind, "module") == 0) {
            load_module(strtoull(seed, NULL, 10), strtoull(size, NULL, 10));
        } else if (strcmp(kind, "link") == 0) {
            link_module(strtoull(seed, NULL, 10), strtoull(size, NULL, 10));
        } else {
            move(kind, strtoull(seed, NULL, 10), strtoull(size, NULL, 10), steps[i] != NULL ? steps[i] : "");
        }
    }
    puts("ok");
    return EXIT_SUCCESS;
}
