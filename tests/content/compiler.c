/* Compiles a kernel with NVRTC and the options given. Prints whether the assembler ran, and the cubin in hexadecimal.
 */
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_OPTIONS = 8 };

int main(int argc, char **argv)
{
    const char *source = "extern \"C\" __global__ void divide(float *p) { p[0] = p[1] / p[2]; }";
    const char *options[MAX_OPTIONS] = {"-arch=sm_90", "--ptxas-options=-v"};
    int count = 2;
    for (int i = 1; i < argc && count < MAX_OPTIONS; i++)
        options[count++] = argv[i];
    static char cubin[1 << 16];
    nvrtcProgram program;
    size_t size, log_size;
    if (nvrtcCreateProgram(&program, source, "divide.cu", 0, NULL, NULL) != NVRTC_SUCCESS ||
        nvrtcCompileProgram(program, count, options) != NVRTC_SUCCESS ||
        nvrtcGetProgramLogSize(program, &log_size) != NVRTC_SUCCESS ||
        nvrtcGetCUBINSize(program, &size) != NVRTC_SUCCESS || size > sizeof cubin ||
        nvrtcGetCUBIN(program, cubin) != NVRTC_SUCCESS)
        return EXIT_FAILURE;
    puts(log_size > 1 ? "compiled" : "cached");
    for (size_t i = 0; i < size; i++)
        printf("%02hhx", cubin[i]);
    return nvrtcDestroyProgram(&program) != NVRTC_SUCCESS;
}
