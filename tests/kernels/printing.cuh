// A kernel that prints.
#pragma once

#include <stdio.h>

#include "kernel.cuh"

KERNEL say(int number)
{
    printf("kernel says %d\n", number);
}
TEST_KERNEL(say)
