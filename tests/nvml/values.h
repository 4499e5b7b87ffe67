/* What the test NVML answers. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#define TEST_NAME "Outboard test driver"
#define TEST_NO_PERMISSION "Not allowed by the test NVML"
#define TEST_MIG_UUID "MIG-test"
#define TEST_MEMORY (1ULL << 33)
#define TEST_EVENT (1ULL << 40)

enum { TEST_POWER_LIMIT = 300000, TEST_PID = 4242, TEST_INSTANCES = 3, TEST_LINKS = 12 };

/* A number of bytes that a test can change while a server runs: a file in the folder OUTBOARD_TEST_GPU_FIGURES. */
static inline unsigned long long test_gpu_figure(const char *name, unsigned long long otherwise)
{
    const char *folder = getenv("OUTBOARD_TEST_GPU_FIGURES");
    char text[4096];
    snprintf(text, sizeof text, "%s/%s", folder != NULL ? folder : "", name);
    FILE *file = folder != NULL ? fopen(text, "re") : NULL;
    if (file == NULL)
        return otherwise;
    unsigned long long figure = fgets(text, sizeof text, file) != NULL ? strtoull(text, NULL, 10) : otherwise;
    fclose(file);
    return figure;
}
