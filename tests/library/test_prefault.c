/* Fresh memory gets its pages ahead of the lanes. */
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include "library/prefault.h"
#include "peers.h"

enum { SIZE = 12 << 20, MARGIN = 4 << 20, ADVICE_POPULATE_WRITE = 23 };

static size_t resident_bytes(uint8_t *bytes, size_t size)
{
    size_t page = (size_t)getpagesize(), total = 0;
    unsigned char pages[SIZE / 4096];
    assert_int_equal(mincore(bytes, size, pages), 0);
    for (size_t i = 0; i < size / page; i++)
        total += (pages[i] & 1) * page;
    return total;
}

static void fresh_memory_gets_pages_and_keeps_its_contents(void **state)
{
    (void)state;
    uint8_t *bytes = mmap(NULL, SIZE + MARGIN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(bytes, MAP_FAILED);
    madvise(bytes, SIZE + MARGIN, MADV_NOHUGEPAGE);
    cpu_set_t cores;
    assert_int_equal(sched_getaffinity(0, sizeof cores, &cores), 0);
    if (CPU_COUNT(&cores) < 2 || madvise(bytes, 1, ADVICE_POPULATE_WRITE) != 0)
        skip();
    bytes[100000] = 7;
    ob_prefault prefault = {0};
    ob_prefault_add(&prefault, bytes + 3, SIZE);
    ob_prefault_start(&prefault);
    for (int waited = 0; resident_bytes(bytes, SIZE) < SIZE; waited++, usleep(1000))
        assert_true(waited < PATIENCE_MS);
    ob_prefault_stop(&prefault);
    assert_int_equal(bytes[100000], 7);
    assert_int_equal(resident_bytes(bytes + SIZE, MARGIN), 0);

    ob_prefault_add(&prefault, bytes, SIZE);
    ob_prefault_start(&prefault);
    assert_int_equal(prefault.thread_count, 0); /* it has them already */
    ob_prefault_stop(&prefault);
    munmap(bytes, SIZE + MARGIN);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(fresh_memory_gets_pages_and_keeps_its_contents)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
