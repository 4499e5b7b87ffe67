#include "supervisor/process/confine.h"

#include <errno.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"

#if defined(__x86_64__)
#define OWN_ARCHITECTURE AUDIT_ARCH_X86_64
#else
#define OWN_ARCHITECTURE AUDIT_ARCH_AARCH64
#endif

enum { FIRST_X32_CALL = 0x40000000, PIDFD_GETFD = 438, CAPABILITY_PERFMON = 38, CAPABILITY_BPF = 39 };

/* Ways into other processes, and around the rules for files. */
static const unsigned refused_calls[] = {
#ifndef __SANITIZE_ADDRESS__ /* which traces its own process to look for leaks */
    SYS_ptrace,
#endif
    SYS_process_vm_readv,
    SYS_process_vm_writev,
    PIDFD_GETFD,
    SYS_perf_event_open,
    SYS_bpf,
    SYS_open_by_handle_at,
    SYS_mount,
    SYS_umount2,
    SYS_pivot_root,
    SYS_setns,
    SYS_unshare,
    SYS_keyctl,
    SYS_add_key,
    SYS_request_key,
    SYS_init_module,
    SYS_finit_module,
    SYS_kexec_load,
};

static bool has_seccomp(void)
{
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, NULL) != 0 && errno == EFAULT;
}

static bool filter_calls(void)
{
    enum { HEAD = 4, COUNT = OB_COUNT(refused_calls) };
    struct sock_filter steps[HEAD + COUNT + 2] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, OWN_ARCHITECTURE, 0, COUNT + 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, FIRST_X32_CALL, COUNT + 1, 0),
        [HEAD + COUNT] = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    for (unsigned i = 0; i < COUNT; i++)
        steps[HEAD + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, refused_calls[i], COUNT - i, 0);
    /* Without the flag, kernels before 5.16 would also slow the process down against speculation. */
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW,
                   &(struct sock_fprog){OB_COUNT(steps), steps}) == 0;
}

/* For a server that runs as root. The driver needs none of these: an ordinary container has none. */
static bool drop_capabilities(void)
{
    static const unsigned dropped[] = {CAP_SYS_ADMIN, CAP_SYS_PTRACE,      CAP_SYS_MODULE,     CAP_SYS_RAWIO,
                                       CAP_SYS_BOOT,  CAP_DAC_READ_SEARCH, CAPABILITY_PERFMON, CAPABILITY_BPF};
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    if (syscall(SYS_capget, &header, sets) != 0)
        return false;
    if (sets[0].permitted == 0 && sets[1].permitted == 0)
        return true;
    for (size_t i = 0; i < OB_COUNT(dropped); i++) {
        struct __user_cap_data_struct *set = &sets[dropped[i] / 32];
        uint32_t kept = ~(UINT32_C(1) << dropped[i] % 32);
        set->effective &= kept;
        set->permitted &= kept;
        set->inheritable &= kept;
    }
    return syscall(SYS_capset, &header, sets) == 0;
}

ob_status ob_confine(const ob_worker_config *config, ob_error *error)
{
    const char *failed = NULL;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || !drop_capabilities())
        failed = "giving up privileges";
    else if (ob_landlock_version() > 0 && !ob_landlock_enter(config))
        failed = "Landlock";
    else if (has_seccomp() && !filter_calls())
        failed = "seccomp";
    if (failed == NULL)
        return OB_OK;
    return ob_error_set(error, OB_SYSTEM, "%s failed (%s); `outboard serve --unconfined` does without", failed,
                        strerror(errno));
}

void ob_confine_announce(void)
{
    const char *seccomp = has_seccomp() ? ", seccomp" : "";
    if (ob_landlock_version() > 0)
        ob_log("workers are confined: no new privileges%s, Landlock version %d", seccomp, ob_landlock_version());
    else
        ob_log("workers are partly confined: no new privileges%s. Without Landlock, a worker can read this user's "
               "files, keys included",
               seccomp);
}
