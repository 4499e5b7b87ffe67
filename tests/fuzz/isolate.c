#include "isolate.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/doorbell.h"

enum { EXIT_GOOD = 100, EXIT_REFUSED };

/* With a limit, libFuzzer starts a thread, and a fork meanwhile could copy one of ASan's locks while it is held. */
char *const fuzz_own_flag = "-rss_limit_mb=0";

extern uint8_t counters[] __asm__("__start___sancov_cntrs"), counters_end[] __asm__("__stop___sancov_cntrs");
static uint8_t *childs_counters;

void *fuzz_shared_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void copy_counters(void *to, const void *from)
{
    memcpy(to, from, (size_t)(counters_end - counters));
}

/* A report takes a while to print, and another thread must not call the session good meanwhile. */
static _Atomic bool is_reporting;

OB_EXPORT void note_asan_report(void) __asm__("__asan_on_error");
void note_asan_report(void)
{
    is_reporting = true;
}

OB_EXPORT void note_ubsan_report(void) __asm__("__ubsan_on_report");
void note_ubsan_report(void)
{
    is_reporting = true;
}

void fuzz_leave(bool is_good)
{
    while (is_reporting)
        pause();
    copy_counters(childs_counters, counters);
    _exit(is_good ? EXIT_GOOD : EXIT_REFUSED);
}

bool fuzz_isolate(fuzz_parser *parser, fuzz_input input)
{
    if (childs_counters == NULL)
        childs_counters = fuzz_shared_memory((size_t)(counters_end - counters));
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        fuzz_leave(parser(input));
    }
    int status;
    while (waitpid(child, &status, 0) < 0)
        CHECK(errno == EINTR);
    CHECK(WIFEXITED(status) && (WEXITSTATUS(status) == EXIT_GOOD || WEXITSTATUS(status) == EXIT_REFUSED));
    if (!fuzz_is_blind)
        copy_counters(counters, childs_counters);
    return WEXITSTATUS(status) == EXIT_GOOD;
}

bool fuzz_has_busy_thread(void)
{
    size_t busy = 0;
    DIR *threads = opendir("/proc/self/task");
    CHECK(threads != NULL);
    for (struct dirent *each; (each = readdir(threads)) != NULL;) {
        char path[sizeof each->d_name + sizeof "/stat"], facts[64] = "";
        snprintf(path, sizeof path, "%s/stat", each->d_name);
        int fd = each->d_name[0] != '.' ? openat(dirfd(threads), path, O_RDONLY) : -1;
        if (fd < 0)
            continue;
        busy += read(fd, facts, sizeof facts - 1) > 0 && strstr(facts, ") S ") == NULL;
        close(fd);
    }
    closedir(threads);
    return busy > 1;
}

#define LOAD(member) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, member))
#define REFUSE BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
#define DENY(call) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), REFUSE

void fuzz_confine(void)
{
    static struct sock_filter rules[] = {
        LOAD(nr),
        DENY(connect),
        DENY(kill),
        DENY(pidfd_send_signal),
        DENY(mkdirat),
        DENY(unlinkat),
        DENY(renameat),
        DENY(renameat2),
        DENY(linkat),
        DENY(symlinkat),
        DENY(mknodat),
        DENY(truncate),
#ifdef SYS_mkdir /* newer architectures have only the forms above */
        DENY(mkdir),
        DENY(rmdir),
        DENY(unlink),
        DENY(rename),
        DENY(link),
        DENY(symlink),
        DENY(creat),
#endif
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
        LOAD(args[2]),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_WRONLY | O_RDWR | O_CREAT | O_TRUNC, 0, 1),
        REFUSE,
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){OB_COUNT(rules), rules}) == 0);
    /* Each of these is harmless, and would give another result without the filter. */
    CHECK(connect(-1, NULL, 0) < 0 && errno == EPERM && kill(getpid(), 0) < 0 && open("", O_WRONLY) < 0 &&
          errno == EPERM);
}

/* Spinning would only burn the time that the fuzzer has. */
WRAP(ob_spin_until);
bool wrapped_ob_spin_until(ob_condition ready, void *argument)
{
    return ready(argument);
}
