// Its result tells which of a fat binary's entries the driver chose.
extern "C" __global__ void fold(unsigned *state, unsigned value)
{
#ifdef __CUDA_ARCH__
    *state = value + __CUDA_ARCH__;
#endif
}
