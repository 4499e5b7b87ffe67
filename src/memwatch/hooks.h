/* Hooks on functions that take up to seven integers or pointers. A hooked reference points at a thunk, which shows the
 * call to its hook and then jumps to the real function, so that this still sees who called it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __x86_64__
enum { OB_HAS_HOOKS = 1 };
#else
enum { OB_HAS_HOOKS = 0 };
#endif

typedef struct ob_hook ob_hook;

typedef struct ob_hooked_call {
    uintptr_t arguments[6];
    uintptr_t result;
    const void *caller;
    const ob_hook *hook;
    void *real;
    uintptr_t seventh;
} ob_hooked_call;

typedef enum ob_hook_library { OB_HOOK_LIBC, OB_HOOK_DRIVER, OB_HOOK_RUNTIME } ob_hook_library;

struct ob_hook {
    const char *name;
    ob_hook_library library;
    bool (*run)(ob_hooked_call *call); /* true if it has made the call itself, with ob_hook_forward */
};

/* Each ends with a null name. */
extern const ob_hook ob_dlopen_hooks[], ob_dlsym_hooks[], ob_unmap_hooks[], ob_cuda_hooks[];
enum { OB_MAX_HOOKS = 128 };

/* Hooks every loaded library. `tables` ends with null, and is the same at every call. False if any reference could not
 * be patched, as on a processor that has no thunks. */
bool ob_hooks_install(const ob_hook *const *tables);

/* Hooks are numbered from 0; null past the last. */
const ob_hook *ob_hook_at(size_t index);
/* The number of the hook with this name, or -1. */
int ob_hook_find(const char *name);

/* What to call in place of `real`. That is `real` itself if it is null or a thunk, or if the thunks have run out. */
void *ob_hook_bind(const ob_hook *hook, void *real);
bool ob_hook_is_thunk(const void *address);

/* Makes the real call and sets its result. Returns true. */
bool ob_hook_forward(ob_hooked_call *call);

/* dlopen and dlsym for our own use, which the hooks let through. The driver is never loaded, only found. */
void *ob_hook_lookup(void *handle, const char *name);
void *ob_hook_driver_function(const char *name);

/* Patches the libraries that were loaded since the last call. False if a reference could not be patched. */
bool ob_relocations_patch(void);
