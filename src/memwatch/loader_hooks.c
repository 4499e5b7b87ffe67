/* Hooks on the loader, through which the other hooks reach later libraries and looked-up functions. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "memwatch/events.h"
#include "memwatch/hooks.h"

/* Our own references are patched like any others. Volatile because libc's declarations say that it never calls back. */
static _Thread_local volatile bool own_call;

void *ob_hook_lookup(void *handle, const char *name)
{
    own_call = true;
    void *function = dlsym(handle, name);
    if (function == NULL)
        dlerror();
    own_call = false;
    return function;
}

void *ob_hook_driver_function(const char *name)
{
    static _Atomic(void *) driver;
    if (driver == NULL) {
        own_call = true;
        driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
        dlerror();
        own_call = false;
    }
    return driver != NULL ? ob_hook_lookup(driver, name) : NULL;
}

static bool in_our_library(const void *address)
{
    Dl_info theirs, ours;
    return dladdr(address, &theirs) && dladdr(ob_dlopen_hooks, &ours) && theirs.dli_fbase == ours.dli_fbase;
}

static bool on_dlopen(ob_hooked_call *call)
{
    if (own_call)
        return false;
    ob_relocations_patch();
    /* The loader finds a bare name, or $ORIGIN, by who is asking. Then the call must stay the caller's own, and the new
     * library is patched at the next dlsym or dlopen. */
    const char *name = (const char *)call->arguments[0];
    if (name == NULL || ((strchr(name, '/') == NULL || strchr(name, '$') != NULL) && !in_our_library(call->caller)))
        return false;
    ob_hook_forward(call);
    if (call->result != 0)
        ob_relocations_patch();
    return true;
}

static bool on_dlsym(ob_hooked_call *call)
{
    if (own_call)
        return false;
    ob_relocations_patch();
    void *handle = (void *)call->arguments[0];
    const char *name = (const char *)call->arguments[1];
    int index = ob_hook_find(name);
    if (index < 0 || handle == RTLD_NEXT) /* An interposer asks for the next, and its own callers are hooked. */
        return false;
    void *function = ob_hook_lookup(handle, name);
    call->result = (uintptr_t)ob_hook_bind(ob_hook_at(index), function);
    return function != NULL;
}

const ob_hook ob_dlopen_hooks[] = {{"dlopen", OB_HOOK_LIBC, on_dlopen}, {0}};
const ob_hook ob_dlsym_hooks[] = {{"dlsym", OB_HOOK_LIBC, on_dlsym}, {0}};
