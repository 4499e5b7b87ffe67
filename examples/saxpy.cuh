// In a header of its own so that the test driver can compile it for the CPU too.
#pragma once

__global__ void saxpy(int n, float a, const float *x, float *y)
{
    int i = (int)(blockIdx.x * blockDim.x + threadIdx.x);
    if (i < n)
        y[i] += a * x[i];
}
