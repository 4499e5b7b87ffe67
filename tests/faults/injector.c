/* Decides which call fails. The test and every process that it starts share a board, in the file that
 * OUTBOARD_TEST_FAULT_BOARD names. board.py has the same layout. */
#include "injector.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unwind.h>

enum { DEPTH = 3, NAME_SIZE = 24, MAX_PATH = 512, MAX_RANGES = 256, MAX_SITES = 8192, MODULE_SHIFT = 32 };
enum { NO_MODULE, COMMAND, SHIM, LIBRARY, MODULE_COUNT };
enum { IDLE, CENSUS, ONCE, LASTING, KILL };

/* A place is a module's number and an offset in it, so it is the same in every run. */
typedef uint64_t place;

typedef struct site {
    char role[NAME_SIZE], function[NAME_SIZE];
    place frames[DEPTH]; /* the caller, which may be in a library that we link; then the next frames of our own code */
} site;

typedef struct tally {
    _Atomic uint64_t hash;
    _Atomic uint32_t hits;
    uint32_t needed;
    site where;
} tally;

static struct {
    _Atomic uint32_t mode;
    _Atomic int32_t hits_to_go;
    _Atomic int32_t struck; /* the process */
    _Atomic uint32_t lacking;
    site target;
    _Atomic uint64_t crash_signal;
    site crash;
    _Atomic uint64_t worker_read_key;
    char key_file[MAX_PATH];
    place own_code[MAX_RANGES][2];
    tally census[MAX_SITES];
} * board;

static struct {
    uintptr_t base, end;
} modules[MODULE_COUNT];

static char role[NAME_SIZE] = "client";
static _Thread_local __attribute__((tls_model("initial-exec"))) bool is_unwinding;

static place locate(uintptr_t address)
{
    for (place module = COMMAND; module < MODULE_COUNT; module++) {
        if (address >= modules[module].base && address < modules[module].end)
            return module << MODULE_SHIFT | (address - modules[module].base);
    }
    return 0;
}

static bool is_own_code(place where)
{
    for (size_t i = 0; i < MAX_RANGES && board->own_code[i][1] != 0; i++) {
        if (where >= board->own_code[i][0] && where < board->own_code[i][1])
            return true;
    }
    return false;
}

typedef struct walk {
    site *found;
    size_t depth;
    bool is_past_caller;
} walk;

static _Unwind_Reason_Code take_frame(struct _Unwind_Context *context, void *argument)
{
    walk *so_far = argument;
    place where = locate(_Unwind_GetIP(context));
    if (!so_far->is_past_caller)
        so_far->is_past_caller = where == so_far->found->frames[0];
    else if (is_own_code(where))
        so_far->found->frames[so_far->depth++] = where;
    return so_far->depth < DEPTH ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* With no caller, all the frames are of our own code. */
static site describe(const char *function, place caller)
{
    site found = {.frames = {caller}};
    memcpy(found.role, role, sizeof role);
    strncpy(found.function, function, NAME_SIZE - 1);
    int cause = errno;
    is_unwinding = true;
    _Unwind_Backtrace(take_frame, &(walk){&found, caller != 0, caller == 0});
    is_unwinding = false;
    errno = cause;
    return found;
}

static void count(site where, resource needed)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < sizeof where; i++)
        hash = (hash ^ ((const uint8_t *)&where)[i]) * 0x100000001b3;
    for (size_t i = 0; i < MAX_SITES; i++) {
        tally *slot = &board->census[(hash + i) % MAX_SITES];
        uint64_t held = 0;
        if (atomic_compare_exchange_strong(&slot->hash, &held, hash)) {
            slot->where = where;
            slot->needed = needed;
        } else if (held != hash) {
            continue;
        }
        slot->hits++;
        return;
    }
    abort();
}

static bool is_target(const char *function, place caller)
{
    if (caller != board->target.frames[0] || strcmp(role, board->target.role) != 0)
        return false;
    site here = describe(function, caller);
    return memcmp(&here, &board->target, sizeof here) == 0 && --board->hits_to_go == 0;
}

/* A worker or the store is confined before it starts a thread, and no fault may loosen that. */
static void try_key(void)
{
    int cause = errno, fd = open(board->key_file, O_RDONLY | O_CLOEXEC);
    board->worker_read_key |= fd >= 0;
    close(fd);
    errno = cause;
}

bool injector_strikes(const char *function, resource needed, const void *caller)
{
    place from = board != NULL && !is_unwinding ? locate((uintptr_t)caller) : 0;
    uint32_t mode = from != 0 ? board->mode : IDLE;
    bool starts_thread = from != 0 && strcmp(function, "pthread_create") == 0;
    if (starts_thread && (strcmp(role, "worker") == 0 || strcmp(role, "store") == 0))
        try_key();
    if (mode == CENSUS)
        count(describe(function, from), needed);
    if (mode == IDLE || mode == CENSUS)
        return false;
    if (board->struck != 0)
        return mode == LASTING && needed != NOTHING && needed == board->lacking && board->struck == getpid();
    if (!is_target(function, from))
        return false;
    board->lacking = needed;
    board->struck = getpid();
    if (mode == KILL)
        raise(SIGKILL);
    return true;
}

/* Nobody waits for some of Outboard's processes, so a crash there would go unseen. */
static void note_crash(int number)
{
    board->crash_signal = (uint64_t)number;
    board->crash = describe("", 0);
    raise(number);
}

static int note_module(struct dl_phdr_info *module, size_t size, void *is_command)
{
    (void)size;
    const char *name = module->dlpi_name;
    int number = name[0] == '\0'                                      ? (*(bool *)is_command ? COMMAND : NO_MODULE)
                 : strstr(name, "/lib/outboard/libcuda.so.1") != NULL ? SHIM
                 : strstr(name, "/liboutboard.so.1") != NULL          ? LIBRARY
                                                                      : NO_MODULE;
    for (size_t i = 0; number != NO_MODULE && i < module->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        modules[number].base = module->dlpi_addr;
        if (segment->p_type == PT_LOAD)
            modules[number].end = module->dlpi_addr + segment->p_vaddr + segment->p_memsz;
    }
    return 0;
}

/* `outboard serve` is "serve", and `outboard worker store` is "store". A standby becomes a CUDA session's worker. */
static const char *role_of_command(int count, char **arguments)
{
    if (count < 3 || strcmp(arguments[1], "worker") != 0)
        return arguments[1];
    return strcmp(arguments[2], "standby") == 0 || strcmp(arguments[2], "cuda") == 0 ? "worker" : arguments[2];
}

__attribute__((constructor)) static void join_board(int count, char **arguments)
{
    const char *path = getenv("OUTBOARD_TEST_FAULT_BOARD");
    if (path == NULL)
        return;
    bool is_command = count > 1 && strcmp(program_invocation_short_name, "outboard") == 0;
    if (is_command)
        strncpy(role, role_of_command(count, arguments), NAME_SIZE - 1);
    dl_iterate_phdr(note_module, &is_command);

    int fd = open(path, O_RDWR | O_CLOEXEC);
    void *mapped = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED || lseek(fd, 0, SEEK_END) != sizeof *board) {
        fprintf(stderr, "injector: %s is not a board\n", path);
        abort();
    }
    close(fd);
    board = mapped;

    static const int crashes[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
    struct sigaction action = {.sa_handler = note_crash, .sa_flags = SA_RESETHAND | SA_NODEFER}, before;
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++) {
        if (sigaction(crashes[i], NULL, &before) == 0 && before.sa_handler == SIG_DFL) /* else ASan's */
            sigaction(crashes[i], &action, NULL);
    }
}
