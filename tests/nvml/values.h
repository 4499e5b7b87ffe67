/* What the test NVML answers. */
#pragma once

#define TEST_NAME "Outboard test driver"
#define TEST_NO_PERMISSION "Not allowed by the test NVML"
#define TEST_MEMORY (1ULL << 33)
#define TEST_EVENT (1ULL << 40)

enum { TEST_POWER_LIMIT = 300000, TEST_PID = 4242, TEST_INSTANCES = 3 };
