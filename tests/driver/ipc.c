/* Sharing between processes. What is shared is a memory file, which the importer fetches through a socket: a confined
 * worker cannot open another's descriptors in /proc. */
#include "ipc.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "allocation.h"
#include "base/fd.h"
#include "base/thread.h"

typedef struct file_name {
    pid_t process;
    int file;
    size_t size;
    uint64_t id;
} file_name;

static int open_socket(pid_t process, bool listens)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "outboard-test-driver-%d", process);
    int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listens ? bind(opened, (void *)&address, sizeof address) == 0 && listen(opened, SOMAXCONN) == 0
                : connect(opened, (void *)&address, sizeof address) == 0)
        return opened;
    close(opened);
    return -1;
}

static void *lend_files(void *listener)
{
    for (int visitor, file; (visitor = accept4((int)(intptr_t)listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;
         close(visitor)) {
        if (ob_fd_receive(visitor, &file, sizeof file, OB_NO_DEADLINE) == OB_OK && fcntl(file, F_GET_SEALS) >= 0)
            ob_fd_send_note(visitor, &file, sizeof file, file);
    }
    return NULL;
}

static int borrow_file(const file_name *name)
{
    int lender = open_socket(name->process, false), file = -1;
    if (lender < 0)
        return -1;
    if (ob_fd_send_note(lender, &name->file, sizeof name->file, -1) &&
        ob_fd_poll(&(struct pollfd){.fd = lender, .events = POLLIN}, 1, OB_NO_DEADLINE) > 0)
        ob_fd_receive_note(lender, &(int){0}, sizeof(int), &file);
    close(lender);
    return file;
}

static void write_name(int file, size_t size, uint64_t id, void *handle)
{
    static bool is_lending;
    if (!is_lending)
        is_lending = ob_thread_start("td-ipc", lend_files, (void *)(intptr_t)open_socket(getpid(), true));
    memcpy(memset(handle, 0, CU_IPC_HANDLE_SIZE), &(file_name){getpid(), file, size, id}, sizeof(file_name));
}

static void *map_file(int file, void *address, size_t size)
{
    return mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | (address != NULL ? MAP_FIXED : 0), file, 0);
}

static CUresult map_named(const file_name *name, void **start)
{
    TD_REQUIRE(name->process != getpid(), CUDA_ERROR_INVALID_CONTEXT);
    int file = borrow_file(name);
    TD_VALID(file >= 0);
    *start = map_file(file, NULL, name->size);
    close(file);
    return *start != MAP_FAILED ? CUDA_SUCCESS : CUDA_ERROR_MAP_FAILED;
}

/* The first export moves the bytes into a file, so it waits for work that may write them. */
CUresult td_allocation_export(td_allocation *allocation, void *handle)
{
    TD_VALID(handle != NULL);
    if (allocation->file == 0) {
        CUcontext context = NULL;
        TD_TRY(td_context_resolve(&context));
        TD_TRY(td_context_drain(context));
        void *start = (void *)allocation->start;
        allocation->file = memfd_create("test-driver-memory", MFD_CLOEXEC);
        TD_REQUIRE(write(allocation->file, start, allocation->size) == (ssize_t)allocation->size &&
                       map_file(allocation->file, start, allocation->size) == start,
                   CUDA_ERROR_OUT_OF_MEMORY);
    }
    write_name(allocation->file, allocation->size, allocation->id, handle);
    return CUDA_SUCCESS;
}

typedef struct import {
    file_name name;
    unsigned opens;
    td_allocation *allocation;
    struct import *next;
} import;

static import *imports;

static void let_go(td_allocation *allocation)
{
    import **link = &imports;
    while ((*link)->allocation != allocation)
        link = &(*link)->next;
    import *gone = *link;
    *link = gone->next;
    munmap((void *)allocation->start, allocation->size);
    free(gone);
}

CUresult td_allocation_import(CUcontext context, const void *handle, td_allocation **allocation)
{
    file_name name;
    memcpy(&name, handle, sizeof name);
    import *found = imports;
    while (found != NULL && memcmp(&found->name, &name, sizeof name) != 0)
        found = found->next;
    if (found == NULL) {
        void *start;
        TD_TRY(map_named(&name, &start));
        found = td_allocate(sizeof *found);
        *found = (import){name, 0, td_allocation_add(context, TD_GLOBAL, (CUdeviceptr)start, name.size), imports};
        found->allocation->source = imports = found;
        found->allocation->let_go = let_go;
    }
    found->opens++;
    *allocation = found->allocation;
    return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    TD_ENTER();
    td_allocation *allocation = td_allocation_at(address);
    TD_VALID(allocation != NULL && allocation->origin == TD_DEVICE);
    return td_allocation_export(allocation, handle);
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(address != NULL && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    td_allocation *allocation;
    TD_TRY(td_allocation_import(context, &handle, &allocation));
    *address = allocation->start;
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    TD_ENTER_CONTEXT(context);
    TD_TRY(td_context_drain(context));
    td_allocation *allocation = td_allocation_at(address);
    TD_VALID(allocation != NULL && allocation->let_go == let_go);
    if (--((import *)allocation->source)->opens == 0)
        td_object_destroy(allocation);
    return CUDA_SUCCESS;
}

/* Never unmapped, so that queued work may outlive the event. */
struct td_shared_event {
    _Atomic uint64_t recorded, completed;
    file_name name;
};

td_shared_event *td_shared_event_create(void)
{
    int file = memfd_create("test-driver-event", MFD_CLOEXEC);
    td_shared_event *event = ftruncate(file, sizeof *event) == 0 ? map_file(file, NULL, sizeof *event) : MAP_FAILED;
    if (event == MAP_FAILED)
        abort();
    event->name = (file_name){getpid(), file, sizeof *event, td_next_id()};
    return event;
}

void td_shared_event_release(td_shared_event *event)
{
    if (event != NULL && event->name.process == getpid())
        close(event->name.file);
}

void td_shared_event_export(const td_shared_event *event, CUipcEventHandle *handle)
{
    write_name(event->name.file, event->name.size, event->name.id, handle);
}

CUresult td_shared_event_import(const CUipcEventHandle *handle, td_shared_event **event)
{
    file_name name;
    void *start;
    memcpy(&name, handle, sizeof name);
    TD_TRY(map_named(&name, &start));
    *event = start;
    return CUDA_SUCCESS;
}

static CUresult run_record(const td_work *work, CUstream stream)
{
    (void)stream;
    td_shared_event *event = work->word.address;
    event->completed = ob_max(event->completed, work->word.value);
    return CUDA_SUCCESS;
}

static CUresult run_wait(const td_work *work, CUstream stream)
{
    (void)stream;
    while (((td_shared_event *)work->word.address)->completed < work->word.value)
        usleep(200);
    return CUDA_SUCCESS;
}

static td_work *work_on(td_shared_event *event, uint64_t record, bool waits)
{
    td_work *work = td_work_create(CU_GRAPH_NODE_TYPE_EMPTY, waits ? run_wait : run_record, 0);
    work->word.address = event;
    work->word.value = record;
    return work;
}

CUresult td_shared_event_record(td_shared_event *event, CUstream stream)
{
    return td_stream_submit(stream, work_on(event, ++event->recorded, false));
}

bool td_shared_event_is_done(const td_shared_event *event)
{
    return event->completed >= event->recorded;
}

CUresult td_shared_event_wait(td_shared_event *event, CUstream stream)
{
    td_work *work = work_on(event, event->recorded, true);
    if (stream != NULL)
        return td_stream_submit(stream, work);
    td_unlock();
    run_wait(work, NULL);
    td_lock();
    free(work);
    return CUDA_SUCCESS;
}
