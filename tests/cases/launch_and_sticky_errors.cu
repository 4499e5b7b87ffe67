// A bad launch configuration fails at the launch and leaves the context usable;
// an illegal address fails at the next wait and then fails every later call.
#include "check.h"

int main()
{
    uint32_t *dev, *more, got = 0;
    cudaFunction_t f;
    void *args[] = {&dev};
    OK(cudaMalloc(&dev, 4));
    OK(cudaMemset(dev, 0, 4));
    OK(cudaGetFuncBySymbol(&f, (const void *)count));
    OK(cuLaunchKernel(f, 1, 1, 1, 32, 1, 1, 0, nullptr, args, nullptr));
    RETURNS(cuLaunchKernel(f, 0, 1, 1, 32, 1, 1, 0, nullptr, args, nullptr), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuLaunchKernel(f, 1, 65536, 1, 32, 1, 1, 0, nullptr, args, nullptr), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuLaunchKernel(f, 1, 1, 1, 2048, 1, 1, 0, nullptr, args, nullptr), CUDA_ERROR_INVALID_VALUE);
    // Within the device's limits but beyond this kernel's: its launch bound, and shared memory without opting in.
    REQUIRE(cuLaunchKernel(f, 1, 1, 1, 256, 1, 1, 0, nullptr, args, nullptr), "launch bound not enforced");
    RETURNS(cuLaunchKernel(f, 1, 1, 1, 32, 1, 1, 100 << 10, nullptr, args, nullptr), CUDA_ERROR_INVALID_VALUE);
    OK(cuFuncSetAttribute(f, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 100 << 10));
    OK(cuLaunchKernel(f, 1, 1, 1, 32, 1, 1, 100 << 10, nullptr, args, nullptr));
    count<<<1, 2048>>>(dev);
    cudaError_t e = cudaGetLastError();
    REQUIRE(e == cudaErrorInvalidConfiguration || e == cudaErrorInvalidValue, "oversized block gave %d", (int)e);
    OK(cudaGetLastError());
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&got, dev, 4, cudaMemcpyDeviceToHost));
    REQUIRE(got == 64, "%u threads ran, expected 64", got);

    stall<<<1, 1>>>(200);
    count<<<1, 1>>>((uint32_t *)16);
    OK(cudaGetLastError());
    RETURNS(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
    (void)cudaGetLastError();
    RETURNS(cudaMalloc(&more, 4), cudaErrorIllegalAddress);
    RETURNS(cudaMemcpy(&got, dev, 4, cudaMemcpyDeviceToHost), cudaErrorIllegalAddress);
    RETURNS(cuLaunchKernel(f, 1, 1, 1, 32, 1, 1, 0, nullptr, args, nullptr), CUDA_ERROR_ILLEGAL_ADDRESS);
    RETURNS(cudaStreamSynchronize(0), cudaErrorIllegalAddress);
    return pass();
}
