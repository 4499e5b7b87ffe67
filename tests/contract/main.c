/* Runs one contract by name, and reports what fails. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "contract.h"

static const contract *contracts;
static atomic_int failures;
static _Thread_local char current_note[160];

void contract_add(contract *entry)
{
    entry->next = contracts;
    contracts = entry;
}

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current_note, sizeof current_note, format, arguments);
    va_end(arguments);
}

bool any_failure(void)
{
    return failures > 0;
}

static OB_PRINTF(4, 5) bool fail(const char *what, const char *file, int line, const char *format, ...)
{
    enum { MOST_SHOWN = 60 };
    char detail[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    if (failures++ < MOST_SHOWN)
        fprintf(stderr, "%s:%d: %s: %s%s%s\n", basename(file), line, what, detail, *current_note ? "; " : "",
                current_note);
    return false;
}

static const char *name_of(CUresult result)
{
    const char *name = NULL;
    return cuGetErrorName(result, &name) == CUDA_SUCCESS ? name : "unnamed";
}

bool expect_result(CUresult got, CUresult wanted, const char *what, const char *file, int line)
{
    return got == wanted || fail(what, file, line, "got %s (%d), wanted %s", name_of(got), got, name_of(wanted));
}

bool expect_within(long long got, long long least, long long most, const char *what, const char *file, int line)
{
    if (got >= least && got <= most)
        return true;
    if (least == most)
        return fail(what, file, line, "got %lld (%#llx), wanted %lld (%#llx)", got, got, least, least);
    return fail(what, file, line, "got %lld, wanted %lld to %lld", got, least, most);
}

bool expect_text(const char *got, const char *wanted, const char *what, const char *file, int line)
{
    return (got != NULL && strcmp(got, wanted) == 0) ||
           fail(what, file, line, "got \"%s\", wanted \"%s\"", got != NULL ? got : "(null)", wanted);
}

bool expect_bytes(const void *got, const void *wanted, size_t size, const char *what, const char *file, int line)
{
    const uint8_t *a = got, *b = wanted;
    if (memcmp(a, b, size) == 0)
        return true;
    size_t i = 0;
    while (a[i] == b[i])
        i++;
    return fail(what, file, line, "byte %zu of %zu: got %02x, wanted %02x", i, size, a[i], b[i]);
}

bool expect_pattern(const uint32_t *words, size_t count, uint32_t seed, uint32_t plus, const char *what,
                    const char *file, int line)
{
    for (size_t i = 0; i < count; i++)
        if (words[i] != pattern(seed, i) + plus)
            return fail(what, file, line, "word %zu of %zu: got %08x, wanted %08x", i, count, words[i],
                        pattern(seed, i) + plus);
    return true;
}

/* As Docker's default profile does; or, with `allowed` as the flag for user mode, as Linux does for an ordinary user.
 */
static void refuse_userfaultfd(unsigned allowed)
{
    struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                  BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 3),
                                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
                                  BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, allowed, 1, 0),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                  BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){OB_COUNT(rules), rules}), 0);
}

int main(int count, char **arguments)
{
    const contract *chosen = contracts;
    while (chosen != NULL && (count != 2 || strcmp(chosen->name, arguments[1]) != 0))
        chosen = chosen->next;
    if (chosen == NULL) {
        fputs("usage: contract NAME, one of:\n", stderr);
        for (const contract *entry = contracts; entry != NULL; entry = entry->next)
            fprintf(stderr, "  %s\n", entry->name);
        return 2;
    }
    if (getenv("WITHOUT_USERFAULTFD") != NULL)
        refuse_userfaultfd(0);
    if (getenv("AS_ORDINARY_USER") != NULL)
        refuse_userfaultfd(1);
    if (chosen->wants_setup)
        set_up();
    chosen->run();
    if (any_failure()) {
        fprintf(stderr, "%d expectations failed\n", failures);
        return EXIT_FAILURE;
    }
    puts("ok");
    return EXIT_SUCCESS;
}
