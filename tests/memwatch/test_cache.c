/* A registration here remembers the first word of its pages, so a stale one shows as an old word. */
#include <fcntl.h>
#include <linux/capability.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "counts.h"
#include "memwatch/faults.h"
#include "outboard/memory_events.h"
#include "support.h"

enum { PAGE = 4096, SIZE = 4 * PAGE, MAX_REGIONS = 4, ROUNDS = 3000 };
enum { GUARD_INSTALL = 102, GUARD_REMOVE = 103 };

static atomic_int registered, allowed;
static atomic_ulong stamps;
static ob_memory_cache *cache;

static void *register_pages(void *context, void *address, size_t size)
{
    (void)context, (void)size;
    if (registered >= allowed)
        return NULL;
    registered++;
    return memcpy(malloc(sizeof(long)), address, sizeof(long));
}

static void deregister(void *context, void *handle)
{
    (void)context;
    registered--;
    free(handle);
}

static int open_cache_with(uint64_t flags)
{
    allowed = 100;
    cache = ob_memory_cache_create(&(ob_memory_cache_options){sizeof(ob_memory_cache_options), register_pages,
                                                              deregister, NULL, MAX_REGIONS, 1 << 30, flags});
    return cache == NULL;
}

/* So that it keeps registrations whoever runs the tests. */
static int open_cache(void **state)
{
    (void)state;
    return open_cache_with(OB_MEMORY_CACHE_NO_GUARDS);
}

static int close_cache(void **state)
{
    (void)state;
    ob_memory_cache_destroy(cache);
    return registered;
}

static void need_kernel_events(void)
{
    int faults = ob_faults_open(OB_FAULTS_OF_USER_MODE, UFFD_FEATURE_EVENT_UNMAP);
    if (faults < 0)
        skip();
    close(faults);
}

static bool is_current(const void *page)
{
    ob_memory_region *region = ob_memory_cache_acquire(cache, page, PAGE);
    bool current = region != NULL && memcmp(ob_memory_region_handle(region), page, sizeof(long)) == 0;
    ob_memory_cache_release(cache, region);
    return current;
}

static void *stamp(void *page)
{
    *(unsigned long *)page = ++stamps;
    return page;
}

static void *map_at(void *address, int flags)
{
    assert_ptr_equal(mmap(address, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0), address);
    return address;
}

static void a_buffer_is_registered_once(void **state)
{
    (void)state;
    need_kernel_events();
    uint8_t *memory = map_zeros(SIZE, MAP_PRIVATE);
    ob_memory_region *whole = ob_memory_cache_acquire(cache, memory + 1, SIZE - 2);
    ob_memory_region *part = ob_memory_cache_acquire(cache, memory + PAGE, 10);
    assert_ptr_equal(whole, part);
    ob_memory_cache_release(cache, whole);
    ob_memory_cache_release(cache, part);
    assert_true(is_current(memory));
    assert_int_equal(counts_of(cache).hits, 2);
    assert_null(ob_memory_cache_acquire(cache, memory, 0));
    assert_null(ob_memory_cache_acquire(cache, memory, SIZE_MAX));
}

static void every_release_invalidates(void **state)
{
    (void)state;
    need_kernel_events();
    uint8_t *memory = map_zeros(2 * SIZE, MAP_PRIVATE);
    assert_true(is_current(stamp(memory)));
    int moving = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
    assert_ptr_equal(mremap(memory, SIZE, SIZE, moving, memory + SIZE), memory + SIZE);
    assert_true(is_current(stamp(memory)));
    syscall(SYS_munmap, memory, SIZE);
    assert_true(is_current(stamp(map_at(memory, MAP_FIXED_NOREPLACE))));
    assert_true(is_current(stamp(map_at(memory, MAP_FIXED))));
    madvise(memory, PAGE, MADV_DONTNEED);
    assert_true(is_current(stamp(memory)));
    assert_int_equal(counts_of(cache).invalidated, 4);
    assert_int_equal(counts_of(cache).unwatched, 0);

#ifndef __SANITIZE_ADDRESS__ /* Its free keeps the pages. */
    void *block = aligned_alloc(PAGE, 64 << 20);
    assert_true(is_current(stamp(block)));
    free(block);
    assert_true(ob_memory_settle());
    assert_int_equal(counts_of(cache).invalidated, 5);
#endif
}

static void a_region_in_use_outlives_its_memory(void **state)
{
    (void)state;
    uint8_t *memory = stamp(map_zeros(SIZE, MAP_PRIVATE));
    ob_memory_region *region = ob_memory_cache_acquire(cache, memory, SIZE);
    assert_true(is_current(stamp(map_at(memory, MAP_FIXED))));
    int before = registered;
    ob_memory_cache_release(cache, region);
    assert_int_equal(registered, before - 1);
}

static void what_cannot_be_watched_is_not_kept(void **state)
{
    (void)state;
    int file = memfd_create("pages", 0), other_watcher = ob_faults_open(OB_FAULTS_OF_USER_MODE, 0);
    assert_int_equal(ftruncate(file, SIZE), 0);
    uint8_t *kinds[] = {map_zeros(SIZE, MAP_SHARED), mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0),
                        map_zeros(SIZE, MAP_PRIVATE)};
    ob_faults_claim(other_watcher, (uintptr_t)kinds[2], (uintptr_t)kinds[2] + SIZE);
    for (size_t i = 0; i < 2 * OB_COUNT(kinds); i++) {
        assert_true(is_current(stamp(kinds[i / 2])));
        assert_int_equal(registered, 0);
    }
    assert_int_equal(counts_of(cache).unwatched, 2 * OB_COUNT(kinds));
    close(other_watcher);
    close(file);
}

static void idle_regions_make_room(void **state)
{
    (void)state;
    need_kernel_events();
    uint8_t *memory = map_zeros(12 * PAGE, MAP_PRIVATE);
    for (int i = 0; i < 10; i++)
        assert_true(is_current(stamp(memory + i * PAGE)));
    assert_int_equal(registered, MAX_REGIONS);
    allowed = 1;
    assert_true(is_current(stamp(memory + 10 * PAGE)));
    allowed = 0;
    assert_null(ob_memory_cache_acquire(cache, memory + 11 * PAGE, 1));
    /* Watching a part has not split the mapping, which would make this fail. */
    assert_ptr_not_equal(mremap(memory, 12 * PAGE, 1 << 24, MREMAP_MAYMOVE), MAP_FAILED);
}

static void a_forked_child_gets_none_of_the_parents(void **state)
{
    (void)state;
    uint8_t *memory = map_zeros(SIZE, MAP_PRIVATE);
    assert_true(is_current(stamp(memory)));
    pid_t child = fork();
    if (child == 0)
        _exit(!is_current(stamp(memory)) || !is_current(stamp(map_at(memory, MAP_FIXED))));
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
}

/* No hook is installed here, and the kernel sends no event. */
static void pages_that_shmat_replaced_are_not_taken_for_the_old(void **state)
{
    (void)state;
    need_kernel_events();
    enum { STAYS, LEAVES, IS_WATCHED_AGAIN };
    for (int successor = STAYS; successor <= IS_WATCHED_AGAIN; successor++) {
        char *memory = map_at((void *)0x310000000000, MAP_FIXED_NOREPLACE);
        assert_true(is_current(stamp(memory)));
        int segment = shmget(IPC_PRIVATE, SIZE, 0600);
        assert_ptr_equal(shmat(segment, memory, SHM_REMAP), memory);
        shmctl(segment, IPC_RMID, NULL);
        if (successor != STAYS) {
            assert_int_equal(shmdt(memory), 0);
            map_at(memory, MAP_FIXED_NOREPLACE);
        }
        if (successor == IS_WATCHED_AGAIN)
            assert_true(ob_memory_watch(memory + PAGE, PAGE));
        assert_true(is_current(stamp(memory)));
        assert_int_equal(munmap(memory, SIZE), 0);
    }
}

/* Sets whether this thread uses CAP_SYS_ADMIN. False if it does not have it. */
static bool use_privilege(bool uses)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    uint32_t admin = 1U << CAP_SYS_ADMIN;
    assert_int_equal(syscall(SYS_capget, &header, sets), 0);
    sets[0].effective = uses ? sets[0].effective | admin : sets[0].effective & ~admin;
    return syscall(SYS_capset, &header, sets) == 0;
}

/* No hooks are installed yet. Gives the counts of three uses of a buffer, with a guard before the last. */
static ob_memory_cache_counts use_around_an_unseen_guard(void)
{
    need_kernel_events();
    if (madvise(NULL, 0, GUARD_REMOVE) != 0)
        skip();
    ob_memory_cache_destroy(cache);
    assert_int_equal(open_cache_with(0), 0);
    uint8_t *memory = map_zeros(SIZE, MAP_PRIVATE);
    for (size_t i = 0; i < SIZE; i += PAGE)
        stamp(memory + i);
    uint8_t *last = memory + SIZE - PAGE;
    int pin[2]; /* holds the old page, as a device would */
    assert_int_equal(pipe(pin), 0);
    assert_int_equal(vmsplice(pin[1], &(struct iovec){last, PAGE}, 1, 0), PAGE);
    ob_memory_cache_release(cache, ob_memory_cache_acquire(cache, memory, SIZE));
    ob_memory_cache_release(cache, ob_memory_cache_acquire(cache, stamp(last), PAGE));

    assert_int_equal(madvise(last, PAGE, GUARD_INSTALL), 0);
    assert_int_equal(madvise(last, PAGE, GUARD_REMOVE), 0);
    assert_true(is_current(stamp(last)));
    close(pin[0]);
    close(pin[1]);
    return counts_of(cache);
}

static void frame_numbers_show_an_unseen_guard(void **state)
{
    (void)state;
    if (!use_privilege(true))
        skip();
    ob_memory_cache_counts counts = use_around_an_unseen_guard();
    if (counts.unwatched == 3)
        skip();                       /* the privilege is only a user namespace's */
    assert_int_equal(counts.hits, 2); /* the second was then found out */
    assert_int_equal(counts.invalidated, 1);
}

static void nothing_is_kept_where_a_guard_could_go_unseen(void **state)
{
    (void)state;
    assert_true(use_privilege(false));
    assert_int_equal(use_around_an_unseen_guard().unwatched, 3);
}

/* Last, because the hooks stay. */
static void pages_that_a_guard_replaced_are_not_taken_for_the_old(void **state)
{
    (void)state;
    need_kernel_events();
    if (!ob_memory_install_hooks())
        skip();
    char *memory = map_at((void *)0x310000000000, MAP_FIXED_NOREPLACE);
    assert_true(is_current(stamp(memory)));
    if (syscall(SYS_madvise, memory, PAGE, GUARD_INSTALL) != 0)
        skip();
    assert_int_equal(syscall(SYS_madvise, memory, PAGE, GUARD_REMOVE), 0);
    assert_true(is_current(stamp(memory)));
    assert_int_equal(munmap(memory, SIZE), 0);
}

static void *map_use_and_unmap(void *stale)
{
    for (int i = 0; i < ROUNDS; i++) {
        uint8_t *memory = map_zeros(SIZE, MAP_PRIVATE);
        *(atomic_int *)stale += !is_current(stamp(memory));
        munmap(memory, SIZE);
    }
    return NULL;
}

/* One thread is given an address while the event for another's unmap of it is still on its way. */
static void threads_that_reuse_addresses_get_nothing_stale(void **state)
{
    (void)state;
    atomic_int stale = 0;
    pthread_t threads[4];
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, map_use_and_unmap, &stale), 0);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(stale, 0);
}

#define CACHE_TEST(name) cmocka_unit_test_setup_teardown(name, open_cache, close_cache)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(a_buffer_is_registered_once),
        CACHE_TEST(every_release_invalidates),
        CACHE_TEST(a_region_in_use_outlives_its_memory),
        CACHE_TEST(what_cannot_be_watched_is_not_kept),
        CACHE_TEST(idle_regions_make_room),
        CACHE_TEST(a_forked_child_gets_none_of_the_parents),
        CACHE_TEST(threads_that_reuse_addresses_get_nothing_stale),
        CACHE_TEST(pages_that_shmat_replaced_are_not_taken_for_the_old),
        CACHE_TEST(frame_numbers_show_an_unseen_guard),
        CACHE_TEST(nothing_is_kept_where_a_guard_could_go_unseen),
        CACHE_TEST(pages_that_a_guard_replaced_are_not_taken_for_the_old),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
