#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/shm.h>
#include <unistd.h>

#include "outboard/memory_events.h"
#include "support.h"

enum { PAGE = 4096, MARK = 0x5a };

typedef int release_function(void *address, size_t size);

static volatile struct {
    const uint8_t *address;
    size_t size;
    const char *cause;
    int count, first_byte;
} seen;

static void record(const ob_memory_event *event, void *context)
{
    (void)context;
    if (event->kind != OB_MEMORY_UNMAPPING || event->address != (uintptr_t)seen.address)
        return;
    seen.size = event->size;
    seen.cause = event->cause;
    seen.first_byte = *seen.address;
    seen.count++;
}

static uint8_t *follow(uint8_t *memory)
{
    *memory = MARK;
    seen.address = memory;
    seen.count = 0;
    return memory;
}

static void assert_reported(const char *cause, size_t size)
{
    seen.address = NULL;
    assert_int_equal(seen.count, 1);
    assert_string_equal(seen.cause, cause);
    assert_int_equal(seen.size, size);
    assert_int_equal(seen.first_byte, MARK); /* so the event came first */
}

static void each_call_reports_its_range_first(void **state)
{
    (void)state;
    uint8_t *memory = map_zeros(8 * PAGE, MAP_PRIVATE);
    assert_int_equal(munmap(follow(memory + 7 * PAGE), 1), 0);
    assert_reported("munmap", PAGE);

    assert_int_equal(madvise(follow(memory), 2 * PAGE, MADV_WILLNEED), 0);
    assert_int_equal(madvise(memory, 2 * PAGE, MADV_DONTNEED), 0);
    assert_reported("madvise", 2 * PAGE);
    assert_int_equal(*memory, 0);

    assert_ptr_equal(mmap(follow(memory), PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                     memory);
    assert_reported("mmap", PAGE);

    follow(memory + 4 * PAGE);
    assert_ptr_equal(mremap(memory, 7 * PAGE, 4 * PAGE, 0), memory);
    assert_reported("mremap", 3 * PAGE);
    assert_ptr_equal(mremap(follow(memory), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, memory + PAGE), memory + PAGE);
    assert_reported("mremap", PAGE);

    uint8_t *top = follow(sbrk(2 * PAGE));
    assert_int_equal(brk(top), 0);
    assert_reported("brk", 2 * PAGE);
    follow(sbrk(3 * PAGE));
    sbrk(-3 * PAGE);
    assert_reported("sbrk", 3 * PAGE);

    int segment = shmget(IPC_PRIVATE, 5 * PAGE, 0600);
    uint8_t *attached = shmat(segment, follow(map_zeros(5 * PAGE, MAP_PRIVATE)), SHM_REMAP);
    assert_reported("shmat", 5 * PAGE);
    assert_int_equal(shmctl(segment, IPC_RMID, NULL), 0);
    assert_int_equal(shmdt(follow(attached)), 0);
    assert_reported("shmdt", 5 * PAGE);
}

static void failures_are_the_real_calls(void **state)
{
    (void)state;
    assert_int_equal(munmap((void *)1, PAGE), -1);
    assert_int_equal(errno, EINVAL);
    assert_null(dlopen("/no/such/library.so", RTLD_NOW));
    assert_non_null(strstr(dlerror(), "/no/such/library.so"));
    assert_null(dlsym(RTLD_DEFAULT, "cuMemFree_v2"));
    assert_non_null(strstr(dlerror(), "cuMemFree_v2"));
    assert_non_null(dlsym(RTLD_DEFAULT, "munmap"));
    assert_null(dlerror());
}

static void *open_beside_program(const char *name)
{
    char path[PATH_MAX] = "";
    assert_true(readlink("/proc/self/exe", path, sizeof path - 64) > 0);
    snprintf(strrchr(path, '/'), 64, "/%s", name);
    return dlopen(path, RTLD_LAZY);
}

static void assert_hooked(void *library)
{
    assert_non_null(library);
    uint8_t *memory = map_zeros(PAGE, MAP_PRIVATE);
    assert_int_equal(((release_function *)dlsym(library, "discard"))(follow(memory), PAGE), 0);
    assert_reported("madvise", PAGE);
    assert_int_equal(((release_function *)dlsym(library, "unmap_by_pointer"))(follow(memory), PAGE), 0);
    assert_reported("munmap", PAGE);
    assert_int_equal(dlclose(library), 0);
}

static void later_libraries_and_lookups_are_hooked(void **state)
{
    (void)state;
    assert_hooked(open_beside_program("liblate_lazy.so"));
    assert_hooked(open_beside_program("liblate_now.so"));
#ifndef __SANITIZE_ADDRESS__ /* Its own dlopen hides the caller, and so this program's run path. */
    assert_hooked(dlopen("liblate_lazy.so", RTLD_LAZY));
    assert_hooked(dlopen("$ORIGIN/liblate_now.so", RTLD_LAZY));
#endif
    ((release_function *)dlsym(RTLD_DEFAULT, "munmap"))(follow(map_zeros(PAGE, MAP_PRIVATE)), PAGE);
    assert_reported("munmap", PAGE);
}

static void *load_and_unload(void *name)
{
    for (int i = 0; i < 200; i++)
        dlclose(open_beside_program(name));
    return NULL;
}

static void libraries_can_load_on_two_threads(void **state)
{
    (void)state;
    pthread_t other;
    assert_int_equal(pthread_create(&other, NULL, load_and_unload, "liblate_now.so"), 0);
    for (int i = 0; i < 200; i++)
        assert_hooked(open_beside_program("liblate_lazy.so"));
    pthread_join(other, NULL);
}

static void an_unsubscribed_handler_hears_nothing(void **state)
{
    (void)state;
    ob_memory_unsubscribe(record, NULL);
    munmap(follow(map_zeros(PAGE, MAP_PRIVATE)), PAGE);
    assert_int_equal(seen.count, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_call_reports_its_range_first),      cmocka_unit_test(failures_are_the_real_calls),
        cmocka_unit_test(later_libraries_and_lookups_are_hooked), cmocka_unit_test(libraries_can_load_on_two_threads),
        cmocka_unit_test(an_unsubscribed_handler_hears_nothing),
    };
    if (!ob_memory_subscribe(record, NULL) || !ob_memory_install_hooks())
        return 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
