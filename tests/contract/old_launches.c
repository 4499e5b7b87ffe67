/* Deprecated launches. */
#include "contract.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

CONTRACT(a_launch_is_set_up_piece_by_piece)
{
    CUfunction fold = function_named("fold"), report = function_named("report_shape");
    CUdeviceptr state = device_words(1), shape = device_words(7);
    OK(cuFuncSetBlockShape(fold, 1, 1, 1));
    OK(cuFuncSetSharedSize(fold, 0));
    OK(cuParamSetv(fold, 0, &state, sizeof state));
    OK(cuParamSeti(fold, sizeof state, 3));
    OK(cuParamSetSize(fold, sizeof state + sizeof(uint32_t)));
    OK(cuLaunch(fold));
    OK(cuParamSetf(fold, sizeof state, 1.0F));
    OK(cuLaunchGrid(fold, 1, 1));
    EQUAL(read_word(state, NULL), 3 * 31 + 0x3f800000);

    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    OK(cuFuncSetBlockShape(report, 4, 3, 2));
    OK(cuParamSetv(report, 0, &shape, sizeof shape));
    OK(cuParamSetSize(report, sizeof shape));
    OK(cuLaunchGridAsync(report, 5, 6, stream));
    const uint32_t wanted[] = {5, 6, 1, 4, 3, 2, 5 * 6 * 4 * 3 * 2};
    for (size_t i = 0; i < OB_COUNT(wanted); i++)
        EQUAL(read_word(shape + i * sizeof *wanted, stream), wanted[i]);
    RETURNS(cuParamSeti(fold, 1 << 20, 0), CUDA_ERROR_INVALID_VALUE);
}

SUBJECT(describe_a_launch_on_several_devices)
{
    CUdeviceptr state = device_words(1);
    uint32_t value = 9;
    CUDA_LAUNCH_PARAMS one = {function_named("fold"),    1, 1, 1, 1, 1, 1, 0, new_stream(CU_STREAM_DEFAULT),
                              (void *[]){&state, &value}};
    printf("launch: %d\n", cuLaunchCooperativeKernelMultiDevice(&one, 1, 0));
    printf("result: %u\n", read_word(state, one.hStream));
    one.hStream = NULL;
    printf("in the null stream: %d\n", cuLaunchCooperativeKernelMultiDevice(&one, 1, 0));
}
