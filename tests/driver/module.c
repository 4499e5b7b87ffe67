/* Modules and libraries. An image's code is not run: its kernels and variables are found by name among those built in.
 */
#include <stdio.h>

#include "allocation.h"
#include "base/table.h"
#include "module.h"
#include "packing.h"
#include "protocol/fat_binary.h"
#include "protocol/image.h"
#include "stream.h"

enum { UNKNOWN_VARIABLE_SIZE = 64 << 10 };

/* A variable that OUTBOARD_TEST_ANY_KERNEL made up, or whose name starts with `own_`. Its memory goes with the context.
 */
typedef struct invented_variable {
    td_object object;
    CUdeviceptr address;
    char name[];
} invented_variable;

static void release_module(void *module)
{
    ob_cubin_free(((CUmodule)module)->cubin);
    free(module);
}

static void release_library(void *library)
{
    ob_cubin_free(((CUlibrary)library)->cubin);
    free(library);
}

static const td_kind module_kind = {release_module}, library_kind = {release_library}, invented_kind = {free};
const td_kind td_function_kind = {free}, td_kernel_kind = {free};

static CUresult check_image(const char *image)
{
    TD_VALID(image != NULL);
    static const char *const magics[] = {"\177ELF", "\x50\xed\x55\xba", "\xb1\x43\x62\x46"};
    for (size_t i = 0; i < OB_COUNT(magics); i++)
        if (strncmp(image, magics[i], 4) == 0)
            return CUDA_SUCCESS;
    return strstr(image, ".version") != NULL ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

static void read_entries(const char *image, td_entries *entries)
{
    if (strncmp(image, ".version", 8) != 0)
        return;
    for (const char *entry = image; entries->count < OB_COUNT(entries->names) && (entry = strstr(entry + 1, ".entry"));)
        entries->count += sscanf(entry, ".entry %31[^( ]", entries->names[entries->count]) == 1;
    for (const char *at = image;
         td_packs && entries->variable_count < OB_COUNT(entries->variables) && (at = strstr(at + 1, ".global"));) {
        char size[16];
        static const char managed[] = ".global .attribute(.managed)";
        bool is_managed = entries->variables[entries->variable_count].is_managed =
            strncmp(at, managed, strlen(managed)) == 0;
        if (sscanf(at + strlen(is_managed ? managed : ".global"), " .align %*s .b8 %31[^[][%15[0-9]",
                   entries->variables[entries->variable_count].name, size) == 2)
            entries->variables[entries->variable_count++].size = strtoull(size, NULL, 10);
    }
    entries->need_clusters = strstr(image, ".explicitcluster") != NULL;
    const char *required = strstr(image, ".reqntid");
    entries->threads = required != NULL ? (unsigned)strtoul(required + strlen(".reqntid"), NULL, 10) : 0;
}

static ob_cubin *read_cubin(const void *image)
{
    return ob_image_read_cubin(image, ob_image_size(image, SIZE_MAX), 90, SIZE_MAX);
}

/* OUTBOARD_TEST_MISREAD names a kernel that has one more than its cubin says. */
static int count_registers(const ob_cubin *cubin, const char *name)
{
    const char *misread = getenv("OUTBOARD_TEST_MISREAD");
    const ob_cubin_kernel *kernel = cubin != NULL ? ob_cubin_find(cubin, ob_hash(0, name, strlen(name))) : NULL;
    return (kernel != NULL ? (int)kernel->registers : 32) + (misread != NULL && strcmp(misread, name) == 0);
}

static CUresult find_code(const char *name, const td_code **code)
{
    static const td_code no_operation = {.max_threads = 1024};
    *code = td_code_find(name);
    if (*code == NULL && (td_any_kernel || strncmp(name, "nothing_", 8) == 0))
        *code = &no_operation;
    return *code != NULL ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* An object with a copy of `name` after it. */
static void *create_named(const td_kind *kind, size_t size, void *owner, const char *name)
{
    size_t name_size = strlen(name) + 1;
    char *object = td_object_create(kind, size + name_size, owner);
    memcpy(object + size, name, name_size);
    return object;
}

static void release_declared(void *object)
{
    td_allocation *memory = td_allocation_at(((invented_variable *)object)->address);
    if (memory != NULL) /* else its context has gone first */
        td_object_destroy(memory);
    free(object);
}

static const td_kind declared_kind = {release_declared};

/* Without a context it declares the __managed__ ones. */
static void declare_variables(void *owner, const td_entries *entries, CUcontext context)
{
    for (unsigned i = 0; i < entries->variable_count; i++) {
        if (entries->variables[i].is_managed != (context == NULL))
            continue;
        size_t size = entries->variables[i].size;
        invented_variable *variable =
            create_named(&declared_kind, offsetof(invented_variable, name), owner, entries->variables[i].name);
        variable->address =
            td_packed_take(context, context != NULL ? TD_PACKS_VARIABLES : TD_PACKS_MANAGED_VARIABLES, size);
        td_allocation *memory =
            td_allocation_add(context, context != NULL ? TD_DEVICE : TD_MANAGED, variable->address, size);
        if (context == NULL)
            td_device_find(0, &memory->device);
        memset((void *)memory->start, 0, size);
    }
}

static bool find_declared(void *owner, const char *name, CUdeviceptr *address, size_t *size)
{
    TD_FOR_CHILDREN (invented_variable *, declared, owner, &declared_kind) {
        if (strcmp(declared->name, name) != 0)
            continue;
        *(address != NULL ? address : &(CUdeviceptr){0}) = declared->address;
        *(size != NULL ? size : &(size_t){0}) = td_allocation_at(declared->address)->size;
        return true;
    }
    return false;
}

static CUmodule create_module(CUcontext context, CUlibrary library)
{
    CUmodule module = td_object_create(&module_kind, sizeof *module, library != NULL ? (void *)library : context);
    module->context = context;
    module->context_id = context->id;
    module->library = library;
    if (library != NULL)
        module->entries = library->entries;
    declare_variables(module, &module->entries, context);
    return module;
}

static CUmodule module_in(CUlibrary library, CUcontext context)
{
    TD_FOR_CHILDREN (CUmodule, module, library, &module_kind)
        if (module->context_id == context->id)
            return module;
    return create_module(context, library);
}

/* Lazy loading may wait for all of the context's work. Here it always does, so that a deadlock shows every time. */
static CUresult load_function(CUmodule module, CUkernel kernel, const char *name, CUfunction *result)
{
    const td_code *code;
    TD_TRY(find_code(name, &code));
    CUfunction function = create_named(&td_function_kind, sizeof *function, kernel ? (void *)kernel : module, name);
    function->code = code;
    function->name = (char *)(function + 1);
    function->registers = kernel != NULL ? kernel->registers : count_registers(module->cubin, name);
    function->module = module;
    function->kernel = kernel;
    *result = function;
    return td_context_drain(module->context);
}

CUresult td_function_resolve(CUfunction handle, CUcontext context, CUfunction *function)
{
    if (td_object_is(handle, &td_function_kind)) {
        *function = handle;
        return handle->module->context_id == context->id ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    }
    TD_REQUIRE(td_object_is(handle, &td_kernel_kind), CUDA_ERROR_INVALID_HANDLE);
    CUkernel kernel = (CUkernel)handle;
    TD_FOR_CHILDREN (CUfunction, loaded, kernel, &td_function_kind) {
        if (loaded->module->context_id == context->id) {
            *function = loaded;
            return CUDA_SUCCESS;
        }
    }
    return load_function(module_in((CUlibrary)kernel->object.owner, context), kernel, kernel->name, function);
}

static CUresult kernel_named(CUlibrary library, const char *name, CUkernel *result)
{
    TD_FOR_CHILDREN (CUkernel, kernel, library, &td_kernel_kind) {
        if (strcmp(kernel->name, name) == 0) {
            *result = kernel;
            return CUDA_SUCCESS;
        }
    }
    const td_code *code;
    TD_TRY(find_code(name, &code));
    CUkernel kernel = create_named(&td_kernel_kind, sizeof *kernel, library, name);
    kernel->code = code;
    kernel->name = (char *)(kernel + 1);
    kernel->registers = count_registers(library->cubin, name);
    *result = kernel;
    return CUDA_SUCCESS;
}

static CUresult invent_variable(CUmodule module, const char *name, CUdeviceptr *address)
{
    TD_REQUIRE(td_any_kernel || strncmp(name, "own_", 4) == 0, CUDA_ERROR_NOT_FOUND);
    TD_FOR_CHILDREN (invented_variable *, variable, module, &invented_kind) {
        if (strcmp(variable->name, name) == 0) {
            *address = variable->address;
            return CUDA_SUCCESS;
        }
    }
    td_allocation *allocation;
    TD_TRY(td_allocation_map(module->context, TD_DEVICE, UNKNOWN_VARIABLE_SIZE, &allocation));
    invented_variable *variable = create_named(&invented_kind, offsetof(invented_variable, name), module, name);
    *address = variable->address = allocation->start;
    return CUDA_SUCCESS;
}

static CUresult find_variable(CUmodule module, const char *name, CUdeviceptr *address, size_t *size)
{
    TD_VALID(name != NULL && (address != NULL || size != NULL));
    if (find_declared(module, name, address, size) ||
        (module->library != NULL && find_declared(module->library, name, address, size)))
        return CUDA_SUCCESS;
    const td_variable *variable = td_variable_find(name);
    CUdeviceptr start = variable != NULL ? (CUdeviceptr)variable->address : 0;
    if (variable == NULL)
        TD_TRY(invent_variable(module, name, &start));
    else if (td_allocation_at(start) == NULL)
        td_allocation_add(module->context, TD_GLOBAL, start, variable->size)->managed_variable = variable->managed;
    if (address != NULL)
        *address = start;
    if (size != NULL)
        *size = variable != NULL ? variable->size : UNKNOWN_VARIABLE_SIZE;
    return CUDA_SUCCESS;
}

/* A module's __managed__ variables exist from its load on, asked for or not. A fat binary names them in plain text. */
static void add_managed_variables(CUmodule module, const char *image)
{
    struct {
        uint32_t magic;
        uint16_t version, size;
        uint64_t body_size;
    } head;
    if (strncmp(image, "\x50\xed\x55\xba", 4) != 0)
        return;
    memcpy(&head, image, sizeof head);
    for (const td_variable *variable = td_variable_first(); variable != NULL; variable = variable->next)
        if (variable->managed && memmem(image + head.size, head.body_size, variable->name, strlen(variable->name)))
            find_variable(module, variable->name, &(CUdeviceptr){0}, NULL);
}

CUresult cuModuleGetLoadingMode(CUmoduleLoadingMode *mode)
{
    TD_ENTER();
    TD_VALID(mode != NULL);
    *mode = CU_MODULE_LAZY_LOADING;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(module != NULL);
    TD_TRY(check_image(image));
    TD_TRY(td_context_drain(context));
    *module = create_module(context, NULL);
    read_entries(image, &(*module)->entries);
    (*module)->cubin = read_cubin(image);
    declare_variables(*module, &(*module)->entries, context);
    declare_variables(*module, &(*module)->entries, NULL);
    add_managed_variables(*module, image);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values)
{
    TD_VALID(count == 0 || options != NULL);
    (void)values;
    for (unsigned i = 0; i < count; i++) /* nothing is compiled, so the logs are empty */
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = NULL;
    return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image)
{
    return cuModuleLoadData(module, image);
}

CUresult cuModuleUnload(CUmodule module)
{
    TD_ENTER_CONTEXT(context);
    TD_TRY(td_context_drain(context));
    TD_REQUIRE(td_object_is(module, &module_kind), CUDA_ERROR_INVALID_HANDLE);
    TD_REQUIRE(module->library == NULL, CUDA_ERROR_NOT_PERMITTED);
    td_object_destroy(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *result, CUmodule module, const char *name)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(result != NULL && name != NULL);
    TD_REQUIRE(td_object_is(module, &module_kind), CUDA_ERROR_INVALID_HANDLE);
    if (module->library != NULL) {
        CUkernel kernel;
        TD_TRY(kernel_named(module->library, name, &kernel));
        return td_function_resolve((CUfunction)kernel, module->context, result);
    }
    TD_FOR_CHILDREN (CUfunction, function, module, &td_function_kind) {
        if (strcmp(function->name, name) == 0) {
            *result = function;
            return CUDA_SUCCESS;
        }
    }
    return load_function(module, NULL, name, result);
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *address, size_t *size, CUmodule module, const char *name)
{
    TD_ENTER_CONTEXT(context);
    TD_REQUIRE(td_object_is(module, &module_kind), CUDA_ERROR_INVALID_HANDLE);
    return find_variable(module, name, address, size);
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count)
{
    TD_ENTER();
    TD_VALID(library != NULL && (jit_count == 0 || (jit_options != NULL && jit_values != NULL)));
    TD_VALID(count == 0 || (options != NULL && values != NULL));
    TD_TRY(check_image(image));
    *library = td_object_create(&library_kind, sizeof **library, NULL);
    read_entries(image, &(*library)->entries);
    (*library)->cubin = read_cubin(image);
    declare_variables(*library, &(*library)->entries, NULL);
    return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library)
{
    TD_ENTER();
    TD_VALID(td_object_is(library, &library_kind));
    TD_FOR_CHILDREN (CUmodule, module, library, &module_kind)
        td_context_drain(module->context);
    td_object_destroy(library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name)
{
    TD_ENTER();
    TD_VALID(kernel != NULL && name != NULL);
    TD_REQUIRE(td_object_is(library, &library_kind), CUDA_ERROR_INVALID_HANDLE);
    return kernel_named(library, name, kernel);
}

static CUresult count_kernels(const td_entries *entries, unsigned *count)
{
    TD_VALID(count != NULL);
    TD_REQUIRE(entries->count > 0, CUDA_ERROR_NOT_SUPPORTED);
    *count = entries->count;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernelCount(unsigned *count, CUlibrary library)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(library, &library_kind), CUDA_ERROR_INVALID_HANDLE);
    return count_kernels(&library->entries, count);
}

CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule module)
{
    TD_ENTER();
    TD_REQUIRE(td_object_is(module, &module_kind), CUDA_ERROR_INVALID_HANDLE);
    return count_kernels(&module->entries, count);
}

CUresult cuLibraryEnumerateKernels(CUkernel *kernels, unsigned most, CUlibrary library)
{
    TD_TRY(cuLibraryGetKernelCount(&(unsigned){0}, library));
    for (unsigned i = 0; i < ob_min(most, library->entries.count); i++)
        TD_TRY(cuLibraryGetKernel(&kernels[i], library, library->entries.names[i]));
    return CUDA_SUCCESS;
}

CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned most, CUmodule module)
{
    TD_TRY(cuModuleGetFunctionCount(&(unsigned){0}, module));
    for (unsigned i = 0; i < ob_min(most, module->entries.count); i++)
        TD_TRY(cuModuleGetFunction(&functions[i], module, module->entries.names[i]));
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(module != NULL);
    TD_REQUIRE(td_object_is(library, &library_kind), CUDA_ERROR_INVALID_HANDLE);
    *module = module_in(library, context);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetGlobal(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name)
{
    TD_ENTER_CONTEXT(context);
    TD_REQUIRE(td_object_is(library, &library_kind), CUDA_ERROR_INVALID_HANDLE);
    return find_variable(module_in(library, context), name, address, size);
}

CUresult cuLibraryGetManaged(CUdeviceptr *address, size_t *size, CUlibrary library, const char *name)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(name != NULL);
    TD_REQUIRE(td_object_is(library, &library_kind), CUDA_ERROR_INVALID_HANDLE);
    if (find_declared(library, name, address, size))
        return CUDA_SUCCESS;
    const td_variable *variable = td_variable_find(name);
    TD_REQUIRE(variable != NULL && variable->managed, CUDA_ERROR_NOT_FOUND);
    return find_variable(module_in(library, context), name, address, size);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel)
{
    TD_ENTER_CONTEXT(context);
    TD_VALID(function != NULL);
    TD_REQUIRE(td_object_is(kernel, &td_kernel_kind), CUDA_ERROR_INVALID_HANDLE);
    return td_function_resolve((CUfunction)kernel, context, function);
}
