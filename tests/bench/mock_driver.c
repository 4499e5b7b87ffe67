/* The counters of Outboard's libcuda.so.1, which a test workload moves by known amounts. */
#include <stdint.h>

static const char *const names[] = {"cuInit", "cuCtxSynchronize"};
static uint64_t round_trips[2];

void mock_round_trips(unsigned function, unsigned count)
{
    round_trips[function] += count;
}

void outboard_read_counters(uint64_t out[7])
{
    out[0] = out[1] = round_trips[0] + round_trips[1];
    out[2] = out[3] = out[4] = 0;
    out[5] = round_trips[1] / 2;
    out[6] = round_trips[1] / 8;
}

int outboard_read_function(unsigned index, const char **name, uint64_t *count)
{
    if (index >= 2)
        return 0;
    *name = names[index];
    *count = round_trips[index];
    return 1;
}
