#include "client/kernel/library.h"

#include <stdlib.h>

#include "client/kernel/module.h"
#include "client/memory/mirror.h"
#include "client/model/device.h"
#include "client/model/function_record.h"
#include "client/model/posting.h"
#include "client/model/visit.h"
#include "client/session/entry.h"
#include "client/session/window.h"
#include "generated/client_calls.h"
#include "protocol/image.h"

typedef struct ob_library_copies {
    pthread_mutex_t loading;
    const void *image; /* if the program keeps it; otherwise every server has tried to load it already */
    ob_image_wrapper wrapper;
    CUlibrary on[OB_MAX_SERVERS];
    CUresult failures[OB_MAX_SERVERS];
} ob_library_copies;

/* ---- Using the copies ---- */

static bool is_elsewhere(const ob_thread *thread, const void *handle)
{
    const ob_session *home = ob_session_count > 1 ? ob_window_owner(ob_handle_of(handle)) : NULL;
    return home != NULL && home != thread->session;
}

CUresult ob_library_copy_here(ob_thread *thread, CUlibrary *handle)
{
    const ob_code *library = is_elsewhere(thread, *handle) ? ob_record_find(OB_HANDLE_CUlibrary, *handle) : NULL;
    if (library == NULL || library->copies == NULL)
        return CUDA_SUCCESS;
    if (library->has_managed_variable) /* the copy would have one of its own, which the program never sees */
        return ob_unsupported_between_servers("sharing a library that has __managed__ variables");
    ob_library_copies *copies = library->copies;
    CUlibrary *here = &copies->on[thread->session->number];
    ob_lock_also(&copies->loading);
    CUresult result = *here == NULL && copies->image != NULL
                          ? ob_code_load(thread, &(ob_load_request){.image = copies->image, .library = here})
                          : copies->failures[thread->session->number];
    pthread_mutex_unlock(&copies->loading);
    *handle = *here;
    return result;
}

CUresult ob_kernel_copy_here(ob_thread *thread, CUkernel *handle)
{
    if (ob_likely(!is_elsewhere(thread, *handle)))
        return CUDA_SUCCESS;
    const ob_kernel *kernel = ob_record_find(OB_HANDLE_CUkernel, *handle);
    if (kernel == NULL || kernel->node.owner == NULL)
        return ob_unsupported_between_servers("using a function");
    CUlibrary library = ob_pointer_to(kernel->node.owner->id);
    const char *name = kernel->name;
    CUresult result = ob_library_copy_here(thread, &library);
    if (result == CUDA_SUCCESS && name == NULL) {
        ob_visit before = ob_visit_begin(thread, ob_window_owner(kernel->node.id));
        result = ob_visit_end(thread, before, ob_cuKernelGetName(thread, &name, *handle));
    }
    return result == CUDA_SUCCESS ? ob_cuLibraryGetKernel(thread, handle, library, name) : result;
}

/* ---- Loading and unloading ---- */

static bool has_a_device(const ob_session *session)
{
    for (CUdevice device = 0; device < ob_device_count; device++)
        if (ob_devices[device].session == session)
            return true;
    return false;
}

/* The driver writes into the values, so each server gets them afresh. */
static void load_copies(ob_thread *thread, ob_load_request request, ob_library_copies *copies)
{
    void *const *given = request.values;
    size_t size = given != NULL ? request.option_count * sizeof *given : 0;
    request.values = size > 0 ? malloc(size) : NULL;
    OB_EACH_SESSION (other) {
        if (other == thread->session || !has_a_device(other))
            continue;
        if (request.values != NULL)
            memcpy(request.values, given, size);
        request.library = &copies->on[other->number];
        ob_visit before = ob_visit_begin(thread, other);
        CUresult result =
            size > 0 && request.values == NULL ? CUDA_ERROR_OUT_OF_MEMORY : ob_code_load(thread, &request);
        copies->failures[other->number] = ob_visit_end(thread, before, result);
    }
    free(request.values);
}

static void unload_copies(ob_thread *thread, const ob_library_copies *copies)
{
    OB_EACH_SESSION (other) {
        if (copies->on[other->number] == NULL)
            continue;
        ob_visit before = ob_visit_begin(thread, other);
        ob_visit_end(thread, before, ob_cuLibraryUnload(thread, copies->on[other->number]));
    }
}

/* The promise to keep an image does not cover the wrapper that points to it. */
static void keep_image(ob_library_copies *copies, const void *image)
{
    const int32_t magic = OB_WRAPPER_MAGIC;
    bool is_wrapper = strncmp(image, (const char *)&magic, sizeof magic) == 0;
    copies->image = is_wrapper ? memcpy(&copies->wrapper, image, sizeof copies->wrapper) : image;
}

/* The library's options are left behind: each speaks of this process's memory. */
static CUresult load(ob_thread *thread, const ob_load_request *request, const CUlibraryOption *options, unsigned count)
{
    bool is_preserved = false;
    for (unsigned i = 0; i < count; i++) {
        if (options == NULL || (unsigned)options[i] >= CU_LIBRARY_NUM_OPTIONS)
            return CUDA_ERROR_INVALID_VALUE;
        is_preserved |= options[i] == CU_LIBRARY_BINARY_IS_PRESERVED;
    }
    if (ob_session_count == 1 || request->library == NULL)
        return ob_code_load(thread, request);

    ob_library_copies *copies = calloc(1, sizeof *copies);
    if (copies == NULL)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (is_preserved && request->image != NULL && request->option_count == 0) /* those last only for the call */
        keep_image(copies, request->image);
    else
        load_copies(thread, *request, copies);
    CUresult result = ob_code_load(thread, request); /* last, so that the program gets its outputs */
    ob_code *library = result == CUDA_SUCCESS ? ob_record_find(OB_HANDLE_CUlibrary, *request->library) : NULL;
    if (library != NULL) {
        library->copies = copies;
    } else {
        unload_copies(thread, copies);
        free(copies);
    }
    return result;
}

CUresult ob_cuLibraryLoadData(ob_thread *thread, CUlibrary *library, const void *code, CUjit_option *jitOptions,
                              void **jitOptionsValues, unsigned int numJitOptions, CUlibraryOption *libraryOptions,
                              void **libraryOptionValues, unsigned int numLibraryOptions)
{
    (void)libraryOptionValues; /* may be null: cuBLAS gives none */
    return load(thread, &(ob_load_request){code, NULL, numJitOptions, jitOptions, jitOptionsValues, NULL, library},
                libraryOptions, numLibraryOptions);
}

CUresult ob_cuLibraryLoadFromFile(ob_thread *thread, CUlibrary *library, const char *fileName, CUjit_option *jitOptions,
                                  void **jitOptionsValues, unsigned int numJitOptions, CUlibraryOption *libraryOptions,
                                  void **libraryOptionValues, unsigned int numLibraryOptions)
{
    (void)libraryOptionValues;
    return load(thread, &(ob_load_request){NULL, fileName, numJitOptions, jitOptions, jitOptionsValues, NULL, library},
                libraryOptions, numLibraryOptions);
}

/* It may be in any context. */
static ob_how how_to_unload(ob_thread *thread, CUlibrary library)
{
    for (const ob_context *context = ob_context_newest(); context != NULL; context = context->older)
        if (context->session == thread->session && context->active && !ob_may_destroy_ahead(thread, context))
            return OB_WAIT;
    return ob_post_if(ob_record_find(OB_HANDLE_CUlibrary, library) != NULL);
}

CUresult ob_cuLibraryUnload(ob_thread *thread, CUlibrary library)
{
    ob_code *record = ob_record_find(OB_HANDLE_CUlibrary, library);
    ob_mirror_close_owned(thread, (ob_node *)record);
    CUresult result = ob_submit_cuLibraryUnload(thread, how_to_unload(thread, library), library);
    if (result == CUDA_SUCCESS && record != NULL && record->copies != NULL)
        unload_copies(thread, record->copies);
    if (result == CUDA_SUCCESS)
        ob_record_remove(OB_HANDLE_CUlibrary, library);
    return result;
}
