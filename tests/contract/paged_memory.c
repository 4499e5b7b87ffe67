/* Managed and mapped memory that is large, so that the client has only the pages that the program touches. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "contract.h"

enum { PAGE = 4096, SIZE = 32 << 20, WORDS = SIZE / 4, RUN = 80000, RUN_BYTES = 4 * RUN };

typedef enum kind { MANAGED, MAPPED, REGISTERED, KINDS } kind;

static uint32_t *allocate_bytes(kind wanted, size_t size)
{
    void *memory = NULL;
    note("kind %d", wanted);
    if (wanted == MANAGED) {
        MUST(cuMemAllocManaged((CUdeviceptr *)&memory, size, CU_MEM_ATTACH_GLOBAL));
    } else if (wanted == MAPPED) {
        MUST(cuMemHostAlloc(&memory, size, CU_MEMHOSTALLOC_DEVICEMAP));
    } else { /* it begins and ends inside a page */
        memory = (char *)mmap(NULL, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 72;
        MUST(cuMemHostRegister(memory, size, CU_MEMHOSTREGISTER_DEVICEMAP));
    }
    return memory;
}

static uint32_t *allocate(kind wanted)
{
    return allocate_bytes(wanted, SIZE);
}

static void release(kind was, uint32_t *words)
{
    OK(was == MANAGED  ? cuMemFree((CUdeviceptr)words)
       : was == MAPPED ? cuMemFreeHost(words)
                       : cuMemHostUnregister(words));
}

static uint32_t *filled_by_kernel(uint32_t *words, size_t count, uint32_t seed)
{
    OK(launch_fill(NULL, (CUdeviceptr)words, count, seed));
    OK(cuCtxSynchronize());
    return words;
}

static void kernel_must_see(const uint32_t *words, size_t count, uint32_t seed)
{
    static uint32_t seen[RUN];
    CUdeviceptr copy = device_words(count);
    OK(launch_add(NULL, copy, (CUdeviceptr)words, count, 1));
    OK(cuMemcpyDtoH(seen, copy, count * 4));
    PATTERN(seen, count, seed, 1);
    OK(cuMemFree(copy));
}

CONTRACT(large_host_memory_goes_back_and_forth)
{
    for (kind each = 0; each < KINDS; each++) {
        uint32_t *words = allocate(each), *places[] = {words, words + WORDS / 2 + 3, words + WORDS - RUN};
        for (uint32_t round = 1; round <= 3; round++) {
            for (size_t i = 0; i < OB_COUNT(places); i++) {
                host_fill(places[i], RUN, round + (uint32_t)i);
                OK(launch_add(NULL, (CUdeviceptr)places[i], (CUdeviceptr)places[i], RUN, 5));
            }
            OK(cuCtxSynchronize());
            for (size_t i = 0; i < OB_COUNT(places); i++)
                PATTERN(places[i], RUN, round + (uint32_t)i, 5);
        }
        release(each, words);
    }
}

CONTRACT(the_host_reads_all_of_a_large_array_and_changes_a_little)
{
    static uint32_t plain[WORDS];
    for (kind each = 0; each < REGISTERED; each++) {
        uint32_t *words = allocate(each);
        for (uint32_t round = 1; round <= 2; round++) {
            host_fill(plain, WORDS, round);
            CUdeviceptr device = device_words(WORDS);
            OK(cuMemcpyHtoD(device, plain, SIZE));
            OK(cuMemcpy((CUdeviceptr)words, device, SIZE));
            OK(cuMemFree(device));
            SAME_BYTES(words, plain, SIZE);
            host_fill(words + WORDS - 3 * RUN, RUN, 7);
            kernel_must_see(words + WORDS - 3 * RUN, RUN, 7);
        }
        release(each, words);
    }
}

CONTRACT(a_host_and_a_running_kernel_talk_through_large_memory)
{
    for (kind each = 0; each < KINDS; each++) {
        uint32_t *words = allocate(each), *question = words + 5000, *answered = words + 900000, *sum = words + 70000;
        uint32_t *data = words + 2000000, rounds = 8;
        size_t count = 2000;
        OK(cuMemsetD32((CUdeviceptr)question, 0, 1));
        OK(cuMemsetD32((CUdeviceptr)answered, 0, 1));
        OK(launch(function_named("answer_questions"), 1, 1, NULL,
                  (void *[]){&question, &data, &count, &sum, &answered, &rounds}));
        for (uint32_t round = 1; round <= rounds && !any_failure(); round++) {
            host_fill(data, count, round);
            uint32_t total = 0;
            for (size_t i = 0; i < count; i++)
                total += data[i];
            __atomic_store_n(question, round, __ATOMIC_RELEASE);
            for (int waited = 0; __atomic_load_n(answered, __ATOMIC_ACQUIRE) != round && waited < 50000; waited++)
                usleep(200);
            if (EQUAL(*answered, round))
                EQUAL(*sum, total);
        }
        OK(cuCtxSynchronize());
        release(each, words);
    }
}

/* Each call is the first to touch its pages. */
CONTRACT(system_calls_reach_large_memory_that_the_host_has_not_touched)
{
    static uint32_t plain[RUN];
    for (kind each = 0; each < KINDS; each++) {
        uint32_t *words = allocate(each), *at = words;
        for (uint32_t way = 0; way < 4; way++, at += WORDS / 8) {
            FILE *file = tmpfile();
            int fd = fileno(file);
            struct iovec halves[] = {{at, 8}, {at + 2, RUN_BYTES - 8}};
            filled_by_kernel(at, RUN, way);
            note("kind %d, way %u", each, way);
            EQUAL(way == 0   ? write(fd, at, RUN_BYTES)
                  : way == 1 ? writev(fd, halves, 2)
                  : way == 2 ? syscall(SYS_pwrite64, fd, at, RUN_BYTES, 0)
                             : (ssize_t)fwrite(at, 4, RUN, file) * 4 + fflush(file),
                  RUN_BYTES);
            EQUAL(pread(fd, plain, RUN_BYTES, 0), RUN_BYTES);
            PATTERN(plain, RUN, way, 0);

            uint32_t *to = filled_by_kernel(at + WORDS / 16, RUN, 99);
            rewind(file);
            lseek(fd, 0, SEEK_SET);
            EQUAL(way == 0   ? read(fd, to, RUN_BYTES)
                  : way == 1 ? preadv(fd, &(struct iovec){to, RUN_BYTES}, 1, 0)
                  : way == 2 ? syscall(SYS_read, fd, to, RUN_BYTES)
                             : (ssize_t)fread(to, 4, RUN, file) * 4,
                  RUN_BYTES);
            kernel_must_see(to, RUN, way);
            fclose(file);
        }
        int *pair = (int *)at;
        struct msghdr message = {.msg_iov = &(struct iovec){filled_by_kernel(at + WORDS / 16, 100, 7), 400},
                                 .msg_iovlen = 1};
        EQUAL(pipe(pair), 0);
        EQUAL(fstat(pair[0], (struct stat *)(at + WORDS / 32)), 0);
        int sockets[2];
        EQUAL(socketpair(AF_UNIX, SOCK_DGRAM, 0, sockets), 0);
        EQUAL(sendmsg(sockets[0], &message, 0), 400);
        EQUAL(syscall(SYS_recvfrom, sockets[1], at + WORDS / 8, 400, 0, NULL, NULL), 400);
        kernel_must_see(at + WORDS / 8, 100, 7);
        EQUAL(writev(sockets[0], (struct iovec *)(uintptr_t)any_failure() + 1, 1) < 0 ? errno : 0, EFAULT);
        release(each, words);
    }
}

typedef struct turns {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    uint32_t taken;
} turns;

static atomic_bool has_all_turns;

static void *take_turns(void *argument)
{
    enum { TURNS = 20000 };
    static atomic_uint players;
    turns *shared = argument;
    for (uint32_t own = players++; own < TURNS; own += 2) {
        pthread_mutex_lock(&shared->lock);
        while (shared->taken != own)
            pthread_cond_wait(&shared->changed, &shared->lock);
        shared->taken++;
        pthread_cond_signal(&shared->changed);
        pthread_mutex_unlock(&shared->lock);
    }
    has_all_turns = true;
    return NULL;
}

/* As where a compiler puts the whole heap in managed memory. */
CONTRACT(threads_wait_on_a_lock_in_large_memory)
{
    uint32_t *words = allocate(MANAGED);
    turns *shared = (turns *)(words + WORDS / 2);
    *shared = (turns){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
    pthread_t threads[2];
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        EQUAL(pthread_create(&threads[i], NULL, take_turns, shared), 0);
    for (uint32_t step = 0; !has_all_turns; step++)
        filled_by_kernel(words, 1, step);
    for (size_t i = 0; i < OB_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
}

SUBJECT(go_writes_large_memory_that_it_has_not_touched)
{
    static uint32_t plain[RUN];
    long (*write_inline)(long, const void *, size_t);
    *(void **)&write_inline = dlsym(dlopen(getenv("GO_RUNTIME"), RTLD_NOW | RTLD_GLOBAL), "crosscall2");
    HOLDS(write_inline != NULL);
    for (kind each = 0; each < KINDS && write_inline != NULL; each++) {
        FILE *file = tmpfile();
        EQUAL(write_inline(fileno(file), filled_by_kernel(allocate(each) + WORDS / 2, RUN, each), RUN_BYTES),
              RUN_BYTES);
        EQUAL(pread(fileno(file), plain, RUN_BYTES, 0), RUN_BYTES);
        PATTERN(plain, RUN, each, 0);
        fclose(file);
    }
}

typedef struct slow_read {
    int pipe[2];
    uint32_t *to;
} slow_read;

static void *read_from_pipe(void *argument)
{
    const slow_read *asked = argument;
    for (ssize_t done = 0, got = 1; done < RUN_BYTES && HOLDS(got > 0); done += got)
        got = read(asked->pipe[0], (char *)asked->to + done, RUN_BYTES - (size_t)done);
    return NULL;
}

CONTRACT(a_read_that_blocks_keeps_its_buffer_while_kernels_are_launched)
{
    static uint32_t plain[RUN];
    slow_read asked = {.to = allocate(MAPPED)};
    pthread_t reader;
    EQUAL(pipe(asked.pipe), 0);
    filled_by_kernel(asked.to, RUN, 1);
    EQUAL(pthread_create(&reader, NULL, read_from_pipe, &asked), 0);
    for (uint32_t i = 0; i < 20; i++) {
        usleep(1000);
        filled_by_kernel(asked.to + WORDS - 1, 1, i);
    }
    host_fill(plain, RUN, 2);
    EQUAL(write(asked.pipe[1], plain, RUN_BYTES), RUN_BYTES);
    pthread_join(reader, NULL);
    kernel_must_see(asked.to, RUN, 2);
}

/* Linux writes to the very pages that it was given, so they must never be replaced. */
CONTRACT(pages_that_linux_has_pinned_stay_in_large_memory)
{
    static uint32_t plain[RUN];
    uint32_t *words = allocate(MAPPED), *to = filled_by_kernel(words + WORDS / 2, RUN, 9);
    struct io_uring_params layout = {0};
    int ring = (int)syscall(SYS_io_uring_setup, 1, &layout);
    if (ring < 0)
        return;
    char *queues = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    EQUAL(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &(struct iovec){to, RUN_BYTES}, 1), 0);
    FILE *file = tmpfile();
    for (uint32_t round = 1; round <= 3; round++) {
        filled_by_kernel(words, 1, round);
        host_fill(plain, RUN, round);
        EQUAL(pwrite(fileno(file), plain, RUN_BYTES, 0), RUN_BYTES);
        *entry = (struct io_uring_sqe){
            .opcode = IORING_OP_READ_FIXED, .fd = fileno(file), .addr = (uintptr_t)to, .len = RUN_BYTES};
        __atomic_fetch_add((unsigned *)(queues + layout.sq_off.tail), 1, __ATOMIC_RELEASE);
        EQUAL(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0), 1);
        __atomic_fetch_add((unsigned *)(queues + layout.cq_off.head), 1, __ATOMIC_RELEASE);
        kernel_must_see(to, RUN, round);
    }
}

static void child_must_see(const uint32_t *words, uint32_t seed)
{
    fflush(NULL);
    pid_t child = fork();
    if (child == 0)
        _exit(!PATTERN(words, RUN, seed, 0));
    int status = -1;
    waitpid(child, &status, 0);
    EQUAL(status, 0);
}

static void fork_with(kind each)
{
    uint32_t *words = allocate(each), *at = words + WORDS / 2;
    for (uint32_t round = 1; round <= 2; round++) {
        child_must_see(filled_by_kernel(at, RUN, round), round);
        host_fill(at, RUN / 2, 10 + round);
        kernel_must_see(at, RUN / 2, 10 + round);
    }
    release(each, words);
}

CONTRACT(a_forked_child_reads_large_pinned_memory)
{
    fork_with(MAPPED);
    fork_with(REGISTERED);
}

CONTRACT_OF_OUTBOARD(a_forked_child_reads_managed_memory)
{
    fork_with(MANAGED);
}

CONTRACT(large_registered_memory_keeps_its_contents_when_it_is_unregistered_or_reset)
{
    for (int resets = 0; resets < 2; resets++) {
        uint32_t *words = allocate(REGISTERED);
        host_fill(words + WORDS / 4, RUN, 1);
        filled_by_kernel(words + WORDS / 2, RUN, 2);
        OK(resets ? cuDevicePrimaryCtxReset(0) : cuMemHostUnregister(words));
        PATTERN(words + WORDS / 4, RUN, 1, 0);
        PATTERN(words + WORDS / 2, RUN, 2, 0);
        EQUAL(words[WORDS / 8], 0);
    }
}

CONTRACT(large_registered_memory_may_be_dropped_or_unmapped_first)
{
    uint32_t *words = allocate(REGISTERED), *other = allocate(MANAGED);
    char *pages = (char *)words - 72;
    words[WORDS / 2] = 1;
    EQUAL(madvise(pages, SIZE, MADV_DONTNEED), 0);
    for (uint32_t i = 0; i < 4; i++)
        EQUAL(*filled_by_kernel(other, 1, i), pattern(i, 0));
    EQUAL(munmap(pages, SIZE + PAGE), 0);
    EQUAL(*filled_by_kernel(other, 1, 5), pattern(5, 0));
    OK(cuMemHostUnregister(words));
}

static void *check_and_refill(void *words)
{
    PATTERN(words, 10 * RUN, 1, 0);
    host_fill(words, RUN, 2);
    return NULL;
}

CONTRACT(one_thread_reads_large_memory_while_another_launches)
{
    uint32_t *words = filled_by_kernel(allocate(MANAGED), 10 * RUN, 1);
    CUdeviceptr state = device_words(1);
    pthread_t reader;
    EQUAL(pthread_create(&reader, NULL, check_and_refill, words), 0);
    while (pthread_tryjoin_np(reader, NULL) != 0) {
        OK(launch_fold(NULL, state, 1));
        OK(cuCtxSynchronize());
    }
    kernel_must_see(words, RUN, 2);
}

CONTRACT_OF_OUTBOARD(calls_take_their_arguments_from_large_memory)
{
    uint32_t *words = filled_by_kernel(allocate(MANAGED), RUN, 1);
    CUdeviceptr *made = (CUdeviceptr *)(words + WORDS / 2), *places[] = {made};
    OK(cuMemAlloc(made, RUN_BYTES));
    size_t size = RUN_BYTES, first = 0;
    CUmemcpyAttributes order = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL};
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    OK(cuMemcpyBatchAsync(places[0], &(CUdeviceptr){(CUdeviceptr)words}, &size, 1, &order, &first, 1, stream));
    OK(cuStreamSynchronize(stream));
    kernel_must_see((const uint32_t *)*made, RUN, 1);
}

/* ---- Addresses of pinned memory that no parameter holds ---- */

static void fill_through(CUstream stream, const void *slot, size_t count, uint32_t seed)
{
    OK(launch(function_named("fill_through"), 2, 64, stream, (void *[]){&slot, &count, &seed}));
}

CONTRACT(a_kernel_finds_pinned_memory_through_a_long_upload)
{
    enum { TABLE = 3 << 20 };
    static char table[TABLE];
    CUdeviceptr on_device = device_words(TABLE / 4);
    const size_t offsets[] = {0, 1000001, TABLE - 8};
    for (size_t i = 0; i < OB_COUNT(offsets); i++) {
        uint32_t *target = pinned_words(RUN) + (offsets[i] % 8 == 0 ? 100 : 0);
        memcpy(table + offsets[i], &target, sizeof target);
        OK(cuMemcpyHtoD(on_device, table, TABLE));
        fill_through(NULL, (const char *)on_device + offsets[i], 1000, 3);
        OK(cuCtxSynchronize());
        PATTERN(target, 1000, 3, 0);
    }
}

/* Long enough to open the bulk lanes, which then do part of the search. */
CONTRACT(a_kernel_finds_pinned_memory_through_uploads_on_many_lanes)
{
    enum { TABLE = 24 << 20, ENTRIES = 6 };
    static char pageable[TABLE];
    char *tables[] = {pageable, (char *)pinned_words(TABLE / 4)};
    CUdeviceptr on_device = device_words(TABLE / 4);
    for (size_t round = 0; round < 2 * OB_COUNT(tables); round++) {
        char *table = memset(tables[round % OB_COUNT(tables)], 0x55, TABLE);
        uint32_t *targets[ENTRIES];
        size_t step = (size_t)(TABLE - 8) / (ENTRIES - 1);
        for (size_t i = 0; i < ENTRIES; i++) {
            targets[i] = pinned_words(RUN);
            memcpy(table + i * step, &targets[i], sizeof *targets);
        }
        OK(cuMemcpyHtoDAsync(on_device, table, TABLE, NULL));
        for (size_t i = 0; i < ENTRIES; i++)
            fill_through(NULL, (const char *)on_device + i * step, 1000, 3);
        OK(cuCtxSynchronize());
        for (size_t i = 0; i < ENTRIES; i++)
            PATTERN(targets[i], 1000, 3, 0);
    }
}

static void store_address(void *slot_and_target)
{
    void **both = slot_and_target;
    *(void **)both[0] = both[1];
}

CONTRACT(a_kernel_finds_pinned_memory_through_what_a_host_function_stored)
{
    void *slot_and_target[] = {pinned_words(2), pinned_words(RUN)};
    CUdeviceptr on_device = device_words(2);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    fill_through(stream, (const void *)on_device, 0, 0); /* a first launch may wait for the device */
    close_gate(stream);
    OK(cuLaunchHostFunc(stream, store_address, slot_and_target));
    OK(cuMemcpyHtoDAsync(on_device, slot_and_target[0], sizeof(void *), stream));
    fill_through(stream, (const void *)on_device, RUN, 6);
    open_gate();
    OK(cuStreamSynchronize(stream));
    PATTERN(slot_and_target[1], RUN, 6, 0);
}

CONTRACT(a_kernel_finds_pinned_memory_through_other_host_memory)
{
    for (kind each = 0; each < KINDS; each++) {
        char *slot = (char *)allocate(each) + 70003 + PAGE * each;
        uint32_t *target = pinned_words(RUN);
        memcpy(slot, &target, sizeof target);
        fill_through(NULL, slot, RUN, 4);
        OK(cuCtxSynchronize());
        PATTERN(target, RUN, 4, 0);
    }
}

CONTRACT(a_kernel_follows_a_chain_of_pinned_memory)
{
    uint32_t **first = (uint32_t **)allocate_bytes(MANAGED, 8), **second = (uint32_t **)pinned_words(2);
    uint32_t *last = pinned_words(RUN);
    *second = last;
    *first = (uint32_t *)second;
    CUdeviceptr copy = device_words(2);
    OK(launch(function_named("add_through"), 1, 2, NULL, (void *[]){&copy, &first, &(size_t){2}, &(uint32_t){0}}));
    fill_through(NULL, (const void *)copy, RUN, 5);
    OK(cuCtxSynchronize());
    PATTERN(last, RUN, 5, 0);
}

CONTRACT(a_kernel_finds_a_download_through_managed_memory)
{
    uint32_t **slot = (uint32_t **)allocate_bytes(MANAGED, 8), *result = allocate(MAPPED);
    CUdeviceptr device = device_words(RUN);
    CUstream stream = new_stream(CU_STREAM_NON_BLOCKING);
    CUfunction add_through = function_named("add_through");
    for (uint32_t stores_first = 0; stores_first < 2; stores_first++) {
        uint32_t *target = pinned_words(RUN);
        OK(launch_stall(stream, 30));
        OK(launch_fill(stream, device, RUN, stores_first));
        *slot = stores_first ? target : NULL;
        OK(cuMemcpyDtoHAsync(target, device, RUN_BYTES, stream));
        *slot = target;
        OK(launch(add_through, 2, 64, stream, (void *[]){&result, &slot, &(size_t){RUN}, &(uint32_t){3}}));
        OK(cuStreamSynchronize(stream));
        PATTERN(result, RUN, stores_first, 3);
    }
}

CONTRACT(a_kernel_computes_the_address_of_memory_that_was_pinned_as_mapped)
{
    uint32_t *word = allocate_bytes(MAPPED, 4), value = 9;
    uint64_t disguised = ~(uintptr_t)word;
    OK(launch(function_named("write_through_disguise"), 1, 1, NULL, (void *[]){&disguised, &value}));
    OK(cuCtxSynchronize());
    EQUAL(*word, 9);
}

/* ---- For test_paged_memory.py ---- */

static kind chosen_kind(void)
{
    const char *number = getenv("KIND");
    return number != NULL ? (kind)strtol(number, NULL, 10) : MANAGED;
}

SUBJECT(kernels_rewrite_what_the_host_never_reads)
{
    uint32_t *words = allocate(chosen_kind());
    host_fill(words, WORDS / 8, 1);
    for (uint32_t step = 0; step < steps_or(10); step++) {
        OK(cuMemsetD32Async((CUdeviceptr)words, step * 0x9e3779b9, WORDS / 8, NULL));
        OK(cuCtxSynchronize());
    }
}

static void read_a_word_each_step(size_t stride)
{
    uint32_t *words = allocate(chosen_kind());
    for (uint32_t step = 0; step < steps_or(10); step++) {
        uint32_t *word = words + 5000 + step * stride;
        OK(cuMemsetD32Async((CUdeviceptr)(word - 4000), step + 1, 8000, NULL));
        OK(cuCtxSynchronize());
        EQUAL(*word, step + 1);
    }
}

SUBJECT(the_host_reads_a_new_word_each_step)
{
    read_a_word_each_step(WORDS / 111);
}

SUBJECT(the_host_reads_the_same_word_each_step)
{
    read_a_word_each_step(0);
}

SUBJECT(the_host_reads_all_that_does_not_change)
{
    uint32_t *words = filled_by_kernel(allocate(chosen_kind()), WORDS / 16, 1);
    for (uint32_t step = 0; step < steps_or(1); step++) {
        PATTERN(words, WORDS / 16, 1, 0);
        filled_by_kernel(words + WORDS - 1, 1, step);
    }
}

static long resident_mebibytes(void)
{
    char line[128] = "", *rest;
    FILE *figures = fopen("/proc/self/statm", "re");
    HOLDS(fgets(line, sizeof line, figures) != NULL);
    fclose(figures);
    strtol(line, &rest, 10);
    return strtol(rest, NULL, 10) * PAGE >> 20;
}

SUBJECT(untouched_memory_takes_none_of_the_clients)
{
    enum { GIBIBYTE = 1 << 30 };
    filled_by_kernel(allocate(MANAGED), 1, 1);
    long before = resident_mebibytes();
    uint32_t *words = allocate_bytes(chosen_kind(), GIBIBYTE);
    OK(cuMemsetD32((CUdeviceptr)words, 7, GIBIBYTE / 16));
    OK(cuCtxSynchronize());
    for (size_t i = 0; i < 20; i++)
        EQUAL(words[i * (GIBIBYTE / 16 / 20)], 7);
    WITHIN(resident_mebibytes() - before, -100, 16);
}

/* A loader's buffer whose address turns up in a parameter that the kernel does not use. */
SUBJECT(steps_with_a_stale_address)
{
    uint32_t *staging = pinned_words(WORDS);
    CUdeviceptr device = device_words(RUN);
    for (uint32_t step = 0; step < steps_or(10); step++) {
        host_fill(staging, 1000, step);
        OK(cuMemcpyHtoDAsync(device, staging, 4000, NULL));
        OK(launch_add(NULL, device, (CUdeviceptr)staging, 0, 0));
        EQUAL(read_word(device + 3996, NULL), pattern(step, 999));
    }
    CUdeviceptr never_read = (CUdeviceptr)(staging + WORDS / 2);
    OK(cuMemsetD32(never_read, 0x12345678, WORDS / 2));
    OK(cuCtxSynchronize());
}

/* The same with a new batch of normalized 8-bit pixels for each step, or with no stale address if NOT_STALE is set. */
SUBJECT(batches_with_a_stale_address)
{
    enum { PIXELS = 1 << 20 };
    static float seen[PIXELS];
    float *batch = (float *)pinned_words(PIXELS);
    CUdeviceptr device = device_words(PIXELS);
    OK(launch_add(NULL, device, getenv("NOT_STALE") != NULL ? device : (CUdeviceptr)batch, 0, 0));
    for (uint32_t step = 0; step < steps_or(3); step++) {
        OK(cuCtxSynchronize());
        for (size_t i = 0; i < PIXELS; i++)
            batch[i] = ((float)(pattern(pattern(step, i), i) >> 24) / 255 - 0.485F) / 0.229F;
        OK(cuMemcpyHtoDAsync(device, batch, sizeof seen, NULL));
    }
    OK(cuMemcpyDtoH(seen, device, sizeof seen));
    SAME_BYTES(seen, batch, sizeof seen);
}

SUBJECT(a_stream_cannot_write_a_value_to_large_managed_memory)
{
    RETURNS(cuStreamWriteValue32(NULL, (CUdeviceptr)allocate(MANAGED), 1, 0), CUDA_ERROR_INVALID_VALUE);
    OK(cuCtxSynchronize());
}

SUBJECT(gives_hints)
{
    CUdeviceptr memory = (CUdeviceptr)allocate(MANAGED);
    const CUmemLocation gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0}, host = {CU_MEM_LOCATION_TYPE_HOST, 0};
    OK(cuMemAdvise(memory + PAGE, 100, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, host));
    OK(cuMemPrefetchAsync(memory, SIZE, gpu, 0, new_stream(0)));
    OK(cuCtxSynchronize());
}

SUBJECT(a_host_and_a_kernel_add_to_one_word)
{
    uint32_t *counter = allocate(chosen_kind()), *stop = allocate_bytes(MAPPED, 4);
    *counter = *stop = 0;
    OK(launch(function_named("count_until_stopped"), 1, 1, NULL, (void *[]){&counter, &stop}));
    for (int i = 0; i < 300 && cuStreamQuery(NULL) == CUDA_ERROR_NOT_READY; i++) {
        __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
        usleep(1000);
    }
    *stop = 1;
    printf("%d\n", cuCtxSynchronize());
}

SUBJECT(touches_managed_memory_when_its_input_ends)
{
    const volatile uint32_t *words = filled_by_kernel(allocate(MANAGED), RUN, 1);
    puts("ready");
    fflush(stdout);
    EQUAL(getchar(), EOF);
    EQUAL(words[0], pattern(1, 0));
}
