/* Memory and events that two processes share. Each contract forks, and the two sides take turns through a socket. */
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "allocations.h"

#define DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
enum { WORDS = 4096, BYTES = WORDS * 4, NOT_ALLOWED_HERE = 77 };

static int line;

/* The bytes, and with them `*file` if that is not null. */
static void transfer(bool sends, void *bytes, size_t size, int *file)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, size}, .msg_iovlen = 1};
    struct cmsghdr *rights = (struct cmsghdr *)control;
    if (file != NULL) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        *rights = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), file, sizeof *file);
    }
    if (!EQUAL(sends ? sendmsg(line, &message, MSG_NOSIGNAL) : recvmsg(line, &message, 0), size))
        exit(EXIT_FAILURE);
    if (file != NULL)
        memcpy(file, CMSG_DATA(rights), sizeof *file);
}

#define SEND(value, file) transfer(true, &(value), sizeof(value), file)
#define RECEIVE(value, file) transfer(false, &(value), sizeof(value), file)

static void hand_over(void)
{
    SEND((char){0}, NULL);
}

static void await_turn(void)
{
    RECEIVE((char){0}, NULL);
}

static void in_two_processes(void (*exporter)(void), void (*importer)(void))
{
    int ends[2], status = -1;
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    pid_t child = fork();
    line = ends[child == 0];
    close(ends[child != 0]);
    set_up();
    note(child == 0 ? "in the exporter" : "in the importer");
    (child == 0 ? exporter : importer)();
    if (child == 0)
        exit(any_failure());
    close(line);
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

static void export_memory_and_event(void)
{
    CUdeviceptr words = device_words(WORDS);
    CUevent event = new_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    CUipcMemHandle memory_handle, again;
    CUipcEventHandle event_handle;
    MUST(cuIpcGetMemHandle(&memory_handle, words));
    MUST(cuIpcGetMemHandle(&again, words));
    SAME_BYTES(&again, &memory_handle, sizeof again);
    MUST(cuIpcGetEventHandle(&event_handle, event));
    SEND(memory_handle, NULL);
    SEND(event_handle, NULL);
    for (uint32_t round = 0; round < 5; round++) {
        await_turn();
        OK(launch_stall(NULL, 20));
        OK(launch_fill(NULL, words, WORDS, round));
        OK(cuEventRecord(event, NULL));
        hand_over();
        await_turn();
        OK(cuEventSynchronize(event));
        expect_filled(words, WORDS, round, 7, NULL);
        hand_over();
    }
    await_turn();
    close_gate(NULL);
    OK(cuEventRecord(event, NULL));
    hand_over();
    await_turn();
    open_gate();
    await_turn();
    OK(cuMemFree(words));
}

static void import_memory_and_event(void)
{
    CUipcMemHandle memory_handle;
    CUipcEventHandle event_handle;
    CUdeviceptr words, again = 0;
    CUevent event;
    RECEIVE(memory_handle, NULL);
    RECEIVE(event_handle, NULL);
    MUST(cuIpcOpenMemHandle(&words, memory_handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    OK(cuIpcOpenMemHandle(&again, memory_handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    EQUAL(again, words);
    OK(cuIpcCloseMemHandle(again));
    MUST(cuIpcOpenEventHandle(&event, event_handle));
    for (uint32_t round = 0; round < 5; round++) {
        hand_over();
        await_turn();
        OK(cuStreamWaitEvent(NULL, event, 0));
        OK(launch_stall(NULL, 20));
        OK(launch_add(NULL, words, words, WORDS, 7));
        OK(cuEventRecord(event, NULL));
        hand_over();
        await_turn();
    }
    hand_over();
    await_turn();
    RETURNS(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    hand_over();
    OK(cuEventSynchronize(event));
    OK(cuEventDestroy(event));
    OK(cuIpcCloseMemHandle(words));
    RETURNS(cuMemsetD8Async(words, 0, 4, NULL), CUDA_ERROR_INVALID_VALUE);
    hand_over();
}

CONTRACT_BEFORE_INIT(processes_share_memory_and_an_event)
{
    in_two_processes(export_memory_and_event, import_memory_and_event);
}

/* A copy from pageable memory first waits for the stream, so another process may count on the work before it. */
static void export_and_upload(void)
{
    CUdeviceptr words = device_words(WORDS), flag = device_words(1);
    CUipcMemHandle handle;
    MUST(cuIpcGetMemHandle(&handle, words));
    SEND(handle, NULL);
    await_turn();
    OK(launch_stall(NULL, 100));
    OK(launch_fill(NULL, words, WORDS, 8));
    OK(cuMemcpyHtoD(flag, &(uint32_t){1}, sizeof(uint32_t)));
    hand_over();
    await_turn();
}

static CUdeviceptr open_received_memory(void)
{
    CUipcMemHandle handle;
    CUdeviceptr words;
    RECEIVE(handle, NULL);
    MUST(cuIpcOpenMemHandle(&words, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    hand_over();
    await_turn();
    return words;
}

static void read_after_upload(void)
{
    expect_filled(open_received_memory(), WORDS, 8, 0, NULL);
    hand_over();
}

CONTRACT_BEFORE_INIT(another_process_sees_the_work_before_a_blocking_upload)
{
    in_two_processes(export_and_upload, read_after_upload);
}

static void describe_received_memory(void)
{
    CUdeviceptr words = open_received_memory();
    describe_pointer("imported", words + 8, words);
    hand_over();
}

SUBJECT_BEFORE_INIT(describe_imported_memory)
{
    in_two_processes(export_and_upload, describe_received_memory);
}

/* Only the descriptor keeps the memory alive. */
static int export_physical(uint32_t seed, size_t size)
{
    CUmemGenericAllocationHandle handle = new_physical(size, DESCRIPTOR);
    CUdeviceptr words = map_physical(handle, size);
    int file = -1;
    OK(launch_fill(NULL, words, WORDS, seed));
    OK(cuCtxSynchronize());
    MUST(cuMemExportToShareableHandle(&file, handle, DESCRIPTOR, 0));
    OK(cuMemUnmap(words, size));
    OK(cuMemRelease(handle));
    return file;
}

static void import_physical(int file, uint32_t seed, size_t size)
{
    CUmemGenericAllocationHandle handle;
    MUST(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)file, DESCRIPTOR));
    expect_filled(map_physical(handle, size), WORDS, seed, 0, NULL);
}

static void export_descriptor(void)
{
    int file = export_physical(9, GRANULE);
    SEND((char){0}, &file);
    close(file);
    OK(cuMemGetInfo(&(size_t){0}, &(size_t){0}));
    hand_over();
    await_turn();
}

static void import_descriptor(void)
{
    int file = -1;
    RECEIVE((char){0}, &file);
    await_turn();
    import_physical(file, 9, GRANULE);
    import_physical(file, 9, GRANULE);
    hand_over();
}

CONTRACT_BEFORE_INIT(a_descriptor_is_sent_through_a_socket)
{
    in_two_processes(export_descriptor, import_descriptor);
}

static void export_host_memory(void)
{
    CUmemGenericAllocationHandle handle = new_physical_on_host(DESCRIPTOR);
    uint32_t *words = map_on_host(handle);
    int file = -1;
    host_fill(words, WORDS, 14);
    MUST(cuMemExportToShareableHandle(&file, handle, DESCRIPTOR, 0));
    SEND((char){0}, &file);
    await_turn();
    OK(launch_add(NULL, (CUdeviceptr)words, (CUdeviceptr)words, WORDS, 4));
    OK(cuCtxSynchronize());
    PATTERN(words, WORDS, 14, 7);
}

static void import_host_memory(void)
{
    CUmemGenericAllocationHandle handle;
    int file = -1;
    RECEIVE((char){0}, &file);
    MUST(cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)file, DESCRIPTOR));
    uint32_t *words = map_on_host(handle);
    PATTERN(words, WORDS, 14, 0);
    OK(launch_add(NULL, (CUdeviceptr)words, (CUdeviceptr)words, WORDS, 3));
    OK(cuCtxSynchronize());
    hand_over();
}

CONTRACT_BEFORE_INIT(processes_share_host_memory)
{
    in_two_processes(export_host_memory, import_host_memory);
}

static void export_descriptor_number(void)
{
    int whereabouts[] = {getpid(), export_physical(10, GRANULE)};
    SEND(whereabouts, NULL);
    await_turn();
}

static void take_descriptor(void)
{
    int whereabouts[2];
    RECEIVE(whereabouts, NULL);
    long file = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, whereabouts[0], 0), whereabouts[1], 0);
    if (file < 0)
        exit(NOT_ALLOWED_HERE);
    import_physical((int)file, 10, GRANULE);
    hand_over();
}

SUBJECT_BEFORE_INIT(a_descriptor_is_taken_with_pidfd_getfd)
{
    in_two_processes(export_descriptor_number, take_descriptor);
}

static void let_the_device_reach(CUmemoryPool pool)
{
    OK(cuMemPoolSetAccess(pool, &(CUmemAccessDesc){on_device(0), CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
}

static void export_pool(void)
{
    CUmemoryPool pool = new_pool(DESCRIPTOR);
    CUmemPoolPtrExportData data;
    CUdeviceptr words;
    int file = -1;
    MUST(cuMemPoolExportToShareableHandle(&file, pool, DESCRIPTOR, 0));
    MUST(cuMemAllocFromPoolAsync(&words, BYTES, pool, NULL));
    OK(launch_fill(NULL, words, WORDS, 11));
    OK(cuStreamSynchronize(NULL));
    MUST(cuMemPoolExportPointer(&data, words));
    SEND(data, &file);
    await_turn();
    expect_filled(words, WORDS, 11, 3, NULL);
    OK(cuMemFreeAsync(words, NULL));
}

static CUdeviceptr receive_pool_memory(void)
{
    CUmemoryPool pool;
    CUmemPoolPtrExportData data;
    CUdeviceptr words;
    int file = -1;
    RECEIVE(data, &file);
    MUST(cuMemPoolImportFromShareableHandle(&pool, (void *)(intptr_t)file, DESCRIPTOR, 0));
    let_the_device_reach(pool);
    MUST(cuMemPoolImportPointer(&words, pool, &data));
    return words;
}

static void import_pool(void)
{
    CUdeviceptr words = receive_pool_memory();
    OK(launch_add(NULL, words, words, WORDS, 3));
    expect_filled(words, WORDS, 11, 3, NULL);
    OK(cuMemFreeAsync(words, NULL));
    OK(cuStreamSynchronize(NULL));
    hand_over();
}

CONTRACT_BEFORE_INIT(processes_share_a_pool)
{
    in_two_processes(export_pool, import_pool);
}

enum { ODD_WORDS = 300 }; /* so that neighbours share a page */

static void export_host_pool(void)
{
    CUmemPoolProps properties = {CU_MEM_ALLOCATION_TYPE_PINNED, DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
    CUmemoryPool pool;
    CUmemPoolPtrExportData data;
    CUdeviceptr neighbour, words;
    int file = -1;
    MUST(cuMemPoolCreate(&pool, &properties));
    let_the_device_reach(pool);
    MUST(cuMemPoolExportToShareableHandle(&file, pool, DESCRIPTOR, 0));
    MUST(cuMemAllocFromPoolAsync(&neighbour, ODD_WORDS * sizeof(uint32_t), pool, NULL));
    MUST(cuMemAllocFromPoolAsync(&words, BYTES, pool, NULL));
    OK(cuStreamSynchronize(NULL));
    host_fill((uint32_t *)neighbour, ODD_WORDS, 15);
    host_fill((uint32_t *)words, WORDS, 16);
    MUST(cuMemPoolExportPointer(&data, words));
    SEND(data, &file);
    await_turn();
    OK(launch_add(NULL, words, words, WORDS, 4));
    OK(cuStreamSynchronize(NULL));
    PATTERN((uint32_t *)words, WORDS, 16, 7);
    OK(cuMemFreeAsync(words, NULL));
    OK(launch_add(NULL, neighbour, neighbour, ODD_WORDS, 1));
    OK(cuStreamSynchronize(NULL));
    PATTERN((uint32_t *)neighbour, ODD_WORDS, 15, 1);
    OK(cuMemFree(neighbour));
}

static void import_host_pool(void)
{
    CUdeviceptr words = receive_pool_memory();
    PATTERN((uint32_t *)words, WORDS, 16, 0);
    OK(launch_add(NULL, words, words, WORDS, 3));
    OK(cuMemFreeAsync(words, NULL));
    OK(cuStreamSynchronize(NULL));
    hand_over();
}

CONTRACT_BEFORE_INIT(processes_share_a_pool_of_host_memory)
{
    in_two_processes(export_host_pool, import_host_pool);
}

static void export_many_events(void)
{
    CUipcEventHandle first, handle;
    MUST(cuIpcGetEventHandle(&first, new_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING)));
    for (int i = 0; i < 1500; i++) {
        CUevent event = new_event(CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
        OK(cuIpcGetEventHandle(&handle, event));
        OK(cuEventDestroy(event));
    }
    SEND(first, NULL);
    await_turn();
}

static void open_first_event(void)
{
    CUipcEventHandle handle;
    CUevent event;
    RECEIVE(handle, NULL);
    MUST(cuIpcOpenEventHandle(&event, handle));
    OK(cuEventQuery(event));
    hand_over();
}

CONTRACT_BEFORE_INIT(a_handle_outlasts_many_later_ones)
{
    in_two_processes(export_many_events, open_first_event);
}

/* Stops before and after it closes the last copy of a descriptor, until the test has looked and sent a line. */
SUBJECT(close_a_descriptor_on_request)
{
    int file = export_physical(12, GRANULE), copies[] = {dup(file), -1};
    close(file);
    OK(cuMemGetInfo(&(size_t){0}, &(size_t){0}));
    for (size_t i = 0; i < OB_COUNT(copies); i++) {
        dprintf(STDOUT_FILENO, "waiting\n");
        EQUAL(getchar(), '\n');
        close(copies[i]);
    }
}

CONTRACT_OF_OUTBOARD(a_handle_that_no_session_exported_is_refused)
{
    CUipcMemHandle memory;
    CUipcEventHandle as_event;
    CUmemGenericAllocationHandle handle;
    CUmemoryPool pool;
    CUdeviceptr address;
    CUevent event;
    MUST(cuIpcGetMemHandle(&memory, device_words(1)));
    memcpy(&as_event, &memory, sizeof as_event);
    RETURNS(cuIpcOpenEventHandle(&event, as_event), CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < 56; i++) {
        note("byte %zu changed", i);
        CUipcMemHandle damaged = memory;
        damaged.reserved[i] ^= 1;
        RETURNS(cuIpcOpenMemHandle(&address, damaged, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), CUDA_ERROR_INVALID_VALUE);
    }
    note("descriptors");
    intptr_t wrong[] = {-1, open("/dev/null", O_RDONLY)}, physical = export_physical(13, GRANULE);
    for (size_t i = 0; i < OB_COUNT(wrong); i++)
        RETURNS(cuMemImportFromShareableHandle(&handle, (void *)wrong[i], DESCRIPTOR), CUDA_ERROR_INVALID_VALUE);
    RETURNS(cuMemPoolImportFromShareableHandle(&pool, (void *)physical, DESCRIPTOR, 0), CUDA_ERROR_INVALID_VALUE);
    import_physical((int)physical, 13, GRANULE);
}
