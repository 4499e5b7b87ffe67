/* Points the loaded libraries' references to hooked functions at thunks. */
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include "memwatch/hooks.h"
#include "memwatch/mappings.h"

typedef struct pass {
    unsigned long long loads, unloads; /* the loader's counts when the pass began */
    void *targets[OB_MAX_HOOKS];       /* where a reference that is not yet bound would lead */
    size_t position;
    bool needed;
} pass;

typedef struct library {
    const struct dl_phdr_info *info;
    const ElfW(Sym) * symbols;
    const char *names;
    bool is_program;
} library;

/* Guarded by the lock that dl_iterate_phdr holds, which also keeps libraries from being unmapped. */
static unsigned long long patched_loads, patched_unloads;
static size_t patched_libraries;
static _Atomic bool missed_some;

static const ElfW(Phdr) * segment_at(const library *l, uint32_t type, uintptr_t address)
{
    for (const ElfW(Phdr) *s = l->info->dlpi_phdr; s < l->info->dlpi_phdr + l->info->dlpi_phnum; s++)
        if (s->p_type == type && address - (l->info->dlpi_addr + s->p_vaddr) < s->p_memsz)
            return s;
    return NULL;
}

static bool store(const library *l, void **slot, void *value)
{
    uintptr_t mask = ~(ob_page_size() - 1), page = (uintptr_t)slot & mask;
    const ElfW(Phdr) *loaded = segment_at(l, PT_LOAD, (uintptr_t)slot);
    const ElfW(Phdr) *relro = segment_at(l, PT_GNU_RELRO, (uintptr_t)slot);
    /* The loader leaves the last partial page of that segment writable. */
    bool sealed = relro != NULL && page < ((l->info->dlpi_addr + relro->p_vaddr + relro->p_memsz) & mask);
    if (loaded == NULL || !(loaded->p_flags & PF_W) ||
        (sealed && mprotect((void *)page, ob_page_size(), PROT_READ | PROT_WRITE) != 0))
        return false;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (sealed)
        mprotect((void *)page, ob_page_size(), PROT_READ);
    return true;
}

static void patch_reference(const pass *p, const library *l, const ElfW(Rela) * relocation)
{
    const ElfW(Sym) *symbol = &l->symbols[ELF64_R_SYM(relocation->r_info)];
    int index = symbol->st_shndx == SHN_UNDEF ? ob_hook_find(l->names + symbol->st_name) : -1;
    void **slot = (void **)(l->info->dlpi_addr + relocation->r_offset);
    if (index < 0 || (uintptr_t)slot % sizeof *slot != 0 || *slot == NULL || ob_hook_is_thunk(*slot))
        return;
    const ob_hook *hook = ob_hook_at(index);
    void *real = *slot;
    if (ELF64_R_TYPE(relocation->r_info) == R_X86_64_64) {
        if (real != p->targets[index]) /* a variable, which the library has changed since */
            return;
    } else if (segment_at(l, PT_LOAD, (uintptr_t)real) != NULL) {
        /* Not bound yet. A library may want another runtime than the program's; that one's driver calls are hooked. */
        real = hook->library != OB_HOOK_RUNTIME || l->is_program ? p->targets[index] : NULL;
        if (real == NULL)
            return;
    }
    void *thunk = ob_hook_bind(hook, real);
    if (thunk == real || !store(l, slot, thunk))
        missed_some = true;
}

static void patch_library(const pass *p, const struct dl_phdr_info *info)
{
    uintptr_t tags[DT_JMPREL + 1] = {0};
    for (const ElfW(Phdr) *s = info->dlpi_phdr; s < info->dlpi_phdr + info->dlpi_phnum; s++) {
        if (s->p_type != PT_DYNAMIC || !(s->p_flags & PF_W)) /* Only the vDSO's is read-only, and not relocated. */
            continue;
        for (const ElfW(Dyn) *entry = (void *)(info->dlpi_addr + s->p_vaddr); entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL)
                tags[entry->d_tag] = entry->d_un.d_ptr;
    }
    library l = {info, (void *)tags[DT_SYMTAB], (void *)tags[DT_STRTAB], p->position == 0};
    const uintptr_t tables[2][2] = {{tags[DT_JMPREL], tags[DT_PLTRELSZ]}, {tags[DT_RELA], tags[DT_RELASZ]}};
    for (int i = 0; i < 2 && l.symbols != NULL && l.names != NULL; i++) {
        const ElfW(Rela) *table = (void *)tables[i][0];
        for (size_t n = 0; table != NULL && n < tables[i][1] / sizeof *table; n++)
            if (ELF64_R_SYM(table[n].r_info) != 0 && table[n].r_addend == 0)
                patch_reference(p, &l, &table[n]);
    }
}

static int begin_pass(struct dl_phdr_info *info, size_t size, void *context)
{
    (void)size;
    *(pass *)context = (pass){info->dlpi_adds, info->dlpi_subs, .needed = info->dlpi_adds != patched_loads};
    return 1;
}

static int visit(struct dl_phdr_info *info, size_t size, void *context)
{
    (void)size;
    pass *p = context;
    if (info->dlpi_adds != p->loads || info->dlpi_subs != p->unloads)
        return 1;
    if (patched_unloads != p->unloads) /* New libraries join the end of the list, but an unload shifts it. */
        patched_libraries = 0;
    patched_loads = p->loads;
    patched_unloads = p->unloads;
    if (p->position == patched_libraries) {
        patch_library(p, info);
        patched_libraries++;
    }
    p->position++;
    return 0;
}

static void *find_target(const ob_hook *hook)
{
    void *target = ob_hook_lookup(RTLD_DEFAULT, hook->name);
    if (target == NULL)
        return hook->library == OB_HOOK_DRIVER ? ob_hook_driver_function(hook->name) : NULL;
    /* A fixed-address program that takes a function's address exports a stub, which jumps through the patched slot. */
    Dl_info where;
    const ElfW(Sym) *symbol = NULL;
    if (dladdr1(target, &where, (void **)&symbol, RTLD_DL_SYMENT) && symbol != NULL && symbol->st_shndx == SHN_UNDEF)
        return ob_hook_lookup(RTLD_NEXT, hook->name);
    return target;
}

bool ob_relocations_patch(void)
{
    pass p;
    do {
        dl_iterate_phdr(begin_pass, &p);
        if (!p.needed)
            break;
        /* A library is listed before it is relocated. These lookups wait for a load on another thread to finish, and
         * the pass starts over if one has begun since. */
        for (size_t i = 0; ob_hook_at(i) != NULL; i++)
            p.targets[i] = find_target(ob_hook_at(i));
    } while (dl_iterate_phdr(visit, &p) != 0);
    return !missed_some;
}
