#include <unistd.h>

#include "memwatch/watch.h"
#include "support.h"

enum { PAGES = 2048 }; /* every other page of these is more than one call to the kernel returns */

typedef struct fixture {
    ob_watch *watch;
    uint8_t *memory;
    uintptr_t start, end;
    bool reported[PAGES];
} fixture;

static void note_pages(void *context, uintptr_t start, uintptr_t end)
{
    fixture *f = context;
    for (; start < end; start += ob_page_size())
        f->reported[(start - f->start) / ob_page_size()] = true;
}

static size_t scan(fixture *f)
{
    memset(f->reported, 0, sizeof f->reported);
    assert_true(ob_watch_scan(f->watch, f->start, f->end, note_pages, f));
    size_t count = 0;
    for (size_t page = 0; page < PAGES; page++)
        count += f->reported[page];
    return count;
}

static void prepare(fixture *f, int sharing)
{
    f->watch = ob_watch_open();
    if (f->watch == NULL)
        skip();
    f->memory = map_zeros(PAGES * ob_page_size(), sharing);
    f->start = (uintptr_t)f->memory;
    f->end = f->start + PAGES * ob_page_size();
}

static void prepare_clean(fixture *f)
{
    prepare(f, MAP_PRIVATE);
    assert_true(ob_watch_add(f->watch, f->start, f->end));
    assert_int_equal(scan(f), PAGES);
    assert_int_equal(scan(f), 0);
}

static void finish(fixture *f)
{
    munmap(f->memory, f->end - f->start);
    ob_watch_close(f->watch);
}

static void reports_exactly_the_written_pages(void **state __attribute__((unused)))
{
    fixture f;
    prepare_clean(&f);
    for (unsigned seed = 1, round = 0; round < 4; round++) {
        bool written[PAGES];
        for (size_t page = 0; page < PAGES; page++) {
            volatile uint8_t *byte = f.memory + page * ob_page_size() + random_below(&seed, ob_page_size());
            written[page] = random_below(&seed, 2);
            if (written[page])
                *byte = 1;
            else
                (void)*byte;
        }
        scan(&f);
        assert_memory_equal(f.reported, written, sizeof written);
    }
    finish(&f);
}

static void a_system_call_can_write_and_is_reported(void **state __attribute__((unused)))
{
    fixture f;
    prepare_clean(&f);
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(write(ends[1], "abc", 3), 3);
    assert_int_equal(read(ends[0], f.memory + 7 * ob_page_size(), 3), 3);
    assert_int_equal(scan(&f), 1);
    assert_true(f.reported[7]);
    close(ends[0]);
    close(ends[1]);
    finish(&f);
}

static void a_discarded_page_is_reported(void **state __attribute__((unused)))
{
    fixture f;
    prepare_clean(&f);
    f.memory[0] = 1;
    assert_int_equal(scan(&f), 1);
    assert_int_equal(madvise(f.memory, ob_page_size(), MADV_DONTNEED), 0);
    assert_int_equal(scan(&f), 1);
    finish(&f);
}

static void a_removed_range_cannot_be_scanned(void **state __attribute__((unused)))
{
    fixture f;
    prepare_clean(&f);
    ob_watch_remove(f.watch, f.start, f.end);
    assert_false(ob_watch_scan(f.watch, f.start, f.end, note_pages, &f));
    finish(&f);
}

static void refuses_memory_that_others_can_write(void **state __attribute__((unused)))
{
    fixture f;
    prepare(&f, MAP_SHARED);
    assert_false(ob_watch_add(f.watch, f.start, f.end));
    finish(&f);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reports_exactly_the_written_pages),
        cmocka_unit_test(a_system_call_can_write_and_is_reported),
        cmocka_unit_test(a_discarded_page_is_reported),
        cmocka_unit_test(a_removed_range_cannot_be_scanned),
        cmocka_unit_test(refuses_memory_that_others_can_write),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
