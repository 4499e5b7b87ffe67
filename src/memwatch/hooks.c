#include "memwatch/hooks.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

#include "base/compiler.h"
#include "base/log.h"

#define THUNK_COUNT 256
#define THUNK_SIZE 16
#define TEXT_OF(number) #number
#define TEXT(number) TEXT_OF(number)

/* One name can have several functions behind it: two runtimes, or the driver's variant for per-thread streams. */
static struct binding {
    _Atomic(const ob_hook *) hook; /* stored after `real`, before the thunk is handed out */
    _Atomic(void *) real;
} bindings[THUNK_COUNT];

static _Atomic(const ob_hook *const *) installed;

bool ob_hooks_install(const ob_hook *const *tables)
{
    installed = tables;
    return ob_relocations_patch();
}

const ob_hook *ob_hook_at(size_t index)
{
    for (const ob_hook *const *table = installed; table != NULL && *table != NULL; table++)
        for (const ob_hook *hook = *table; hook->name != NULL; hook++)
            if (index-- == 0)
                return hook;
    return NULL;
}

int ob_hook_find(const char *name)
{
    /* Libraries have millions of other references, mostly C++ names. */
    if (name == NULL || (name[0] == '_' && name[1] != '_'))
        return -1;
    int index = 0;
    for (const ob_hook *const *table = installed; table != NULL && *table != NULL; table++)
        for (const ob_hook *hook = *table; hook->name != NULL; hook++, index++)
            if (hook->name[0] == name[0] && strcmp(hook->name, name) == 0)
                return index;
    return -1;
}

bool ob_hook_forward(ob_hooked_call *call)
{
    const uintptr_t *a = call->arguments;
    call->result = ((uintptr_t(*)(uintptr_t, ...))call->real)(a[0], a[1], a[2], a[3], a[4], a[5], call->seventh);
    return true;
}

#ifdef __x86_64__
/* Called by the thunks. Returns where to jump, or null to return the call's result. */
__attribute__((used)) void *ob_hook_route(ob_hooked_call *call, unsigned index)
{
    call->hook = bindings[index].hook;
    call->real = bindings[index].real;
    int error = errno;
    if (call->hook->run(call))
        return NULL;
    errno = error;
    return call->real;
}

_Static_assert(offsetof(ob_hooked_call, result) == 48 && offsetof(ob_hooked_call, caller) == 56 &&
                   offsetof(ob_hooked_call, seventh) == 80,
               "the thunks build this on the stack");

/* In assembly because C cannot promise a tail call. */
// clang-format off
__asm__(".pushsection .text\n"
        ".balign " TEXT(THUNK_SIZE) "\n"
        ".globl ob_thunks; .hidden ob_thunks\n"
        "ob_thunks: .cfi_startproc\n"
        ".set ob_thunk_index, 0\n"
        ".rept " TEXT(THUNK_COUNT) "\n"
        "  endbr64; movl $ob_thunk_index, %r11d; jmp 1f\n"
        "  .balign " TEXT(THUNK_SIZE) "\n"
        "  .set ob_thunk_index, ob_thunk_index + 1\n"
        ".endr\n"
        "1: subq $88, %rsp; .cfi_adjust_cfa_offset 88\n"
        "  movq %rdi, (%rsp); movq %rsi, 8(%rsp); movq %rdx, 16(%rsp)\n"
        "  movq %rcx, 24(%rsp); movq %r8, 32(%rsp); movq %r9, 40(%rsp)\n"
        "  movq 88(%rsp), %rax; movq %rax, 56(%rsp); movq 96(%rsp), %rax; movq %rax, 80(%rsp)\n"
        "  movq %rsp, %rdi; movl %r11d, %esi; call ob_hook_route; movq %rax, %r11\n"
        "  movq (%rsp), %rdi; movq 8(%rsp), %rsi; movq 16(%rsp), %rdx\n"
        "  movq 24(%rsp), %rcx; movq 32(%rsp), %r8; movq 40(%rsp), %r9; movq 48(%rsp), %rax\n"
        "  addq $88, %rsp; .cfi_adjust_cfa_offset -88\n"
        "  testq %r11, %r11; jz 2f\n"
        "  xorl %eax, %eax; jmp *%r11\n"
        "2: ret\n"
        ".cfi_endproc\n"
        ".popsection");
// clang-format on
extern char ob_thunks[] __attribute__((visibility("hidden")));
#else
static char ob_thunks[THUNK_COUNT * THUNK_SIZE];
#endif

bool ob_hook_is_thunk(const void *address)
{
    return (uintptr_t)address - (uintptr_t)ob_thunks < THUNK_COUNT * THUNK_SIZE;
}

void *ob_hook_bind(const ob_hook *hook, void *real)
{
    if (!OB_HAS_HOOKS || real == NULL || ob_hook_is_thunk(real))
        return real;
    for (size_t i = 0; i < THUNK_COUNT; i++) {
        void *bound = NULL;
        if (atomic_compare_exchange_strong(&bindings[i].real, &bound, real))
            bindings[i].hook = hook;
        if (bindings[i].real == real && bindings[i].hook == hook)
            return ob_thunks + i * THUNK_SIZE;
    }
    ob_log("too many versions of %s are loaded; calls to this one are not seen", hook->name);
    return real;
}
