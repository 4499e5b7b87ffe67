// Two units compiled by NVRTC link with cuLink into an image the caller can copy, load and run;
// bad PTX is refused with a readable message in the caller's log buffer.
#include "check.h"
#include <nvrtc.h>
#include <string>

static std::string to_ptx(const char *source)
{
    const char *options[] = {"--gpu-architecture=compute_90", "--relocatable-device-code=true"};
    nvrtcProgram program;
    size_t size;
    OK(nvrtcCreateProgram(&program, source, "unit.cu", 0, nullptr, nullptr));
    OK(nvrtcCompileProgram(program, 2, options));
    OK(nvrtcGetPTXSize(program, &size));
    std::string ptx(size, 0);
    OK(nvrtcGetPTX(program, &ptx[0]));
    OK(nvrtcDestroyProgram(&program));
    return ptx;
}

int main()
{
    std::string units[] = {to_ptx("extern __device__ int scale(int);\n"
                                  "extern \"C\" __global__ void entry(char bias, int *out) { out[threadIdx.x] = "
                                  "scale(threadIdx.x) + bias; }"),
                           to_ptx("__device__ int factor = 6;\n__device__ int scale(int x) { return x * factor; }")};
    int *out, got[64];
    OK(cudaMalloc(&out, sizeof got));
    CUlinkState link;
    void *image;
    size_t size;
    OK(cuLinkCreate(0, nullptr, nullptr, &link));
    for (auto &ptx : units)
        OK(cuLinkAddData(link, CU_JIT_INPUT_PTX, &ptx[0], ptx.size(), "unit", 0, nullptr, nullptr));
    OK(cuLinkComplete(link, &image, &size));
    REQUIRE(size > 64 && !memcmp(image, "\177ELF", 4), "linked image is not an ELF file");
    std::string copy((const char *)image, size);
    OK(cuLinkDestroy(link));
    CUmodule module;
    CUfunction entry;
    OK(cuModuleLoadData(&module, copy.data()));
    RETURNS(cuModuleGetFunction(&entry, module, "absent"), CUDA_ERROR_NOT_FOUND);
    OK(cuModuleGetFunction(&entry, module, "entry"));
    char bias = 5;
    void *args[] = {&bias, &out};
    OK(cuLaunchKernel(entry, 1, 1, 1, 64, 1, 1, 0, nullptr, args, nullptr));
    OK(cudaMemcpy(got, out, sizeof got, cudaMemcpyDeviceToHost));
    for (int i = 0; i < 64; i++)
        REQUIRE(got[i] == i * 6 + 5, "element %d is %d", i, got[i]);
    OK(cuModuleUnload(module));

    const char *bad = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry broken()\n{\nbra nowhere;\n}\n";
    char log[4096] = "";
    CUjit_option keys[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)(sizeof log - 1)};
    RETURNS(cuModuleLoadDataEx(&module, bad, 2, keys, values), CUDA_ERROR_INVALID_PTX);
    REQUIRE(strstr(log, "nowhere"), "error log does not name the missing label: '%s'", log);
    return pass();
}
