/* Between DLPack and ob_tensor. */
#include "extension.h"

/* The layouts of DLTensor and DLManagedTensor. */
typedef struct dl_tensor {
    void *data;
    ob_device device;
    int32_t rank;
    ob_type type;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_managed *self);
} dl_managed;

#define DLPACK_CAPSULE "dltensor"

static bool set_rank(ob_tensor *tensor, Py_ssize_t rank)
{
    if (rank < 0 || rank > OB_TENSOR_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "a stored tensor has at most %d dimensions", OB_TENSOR_MAX_RANK);
        return false;
    }
    tensor->rank = (uint32_t)rank;
    return true;
}

static bool is_row_major(const dl_tensor *source)
{
    bool has_gaps = false;
    uint64_t expected = 1;
    for (int32_t i = source->rank - 1; source->strides != NULL && i >= 0; i--) {
        has_gaps |= source->shape[i] > 1 && (uint64_t)source->strides[i] != expected;
        expected *= source->shape[i];
    }
    return !has_gaps || expected == 0;
}

/* The capsule is only borrowed, so it still frees its tensor when it dies. */
static bool from_capsule(PyObject *capsule, ob_tensor *tensor)
{
    const dl_tensor *source = PyCapsule_GetPointer(capsule, DLPACK_CAPSULE);
    if (source == NULL || !set_rank(tensor, source->rank))
        return false;
    if (!is_row_major(source)) {
        PyErr_SetString(PyExc_ValueError, "the array is not contiguous in row-major order");
        return false;
    }
    tensor->data = (void *)((uintptr_t)source->data + source->byte_offset);
    tensor->type = source->type;
    tensor->device = source->device;
    for (int32_t i = 0; i < source->rank; i++)
        tensor->shape[i] = source->shape[i];
    return true;
}

static bool from_tuple(PyObject *source, ob_tensor *tensor)
{
    PyObject *owner, *shape;
    unsigned long long address;
    tensor->type.lanes = 1;
    if (!PyArg_ParseTuple(source, "OKbbO!", &owner, &address, &tensor->type.code, &tensor->type.bits, &PyTuple_Type,
                          &shape) ||
        !set_rank(tensor, PyTuple_Size(shape)))
        return false;
    tensor->data = (void *)(uintptr_t)address;
    for (uint32_t i = 0; i < tensor->rank; i++)
        tensor->shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
    return PyErr_Occurred() == NULL;
}

bool ob_py_tensor_from(PyObject *source, ob_tensor *tensor)
{
    static int64_t nothing; /* to the store, null data asks it to allocate */
    if (!(PyTuple_CheckExact(source) ? from_tuple(source, tensor) : from_capsule(source, tensor)))
        return false;
    if (ob_tensor_size(tensor) == 0) {
        tensor->data = &nothing;
        tensor->device = (ob_device){0};
    } else if (tensor->data == NULL) {
        PyErr_SetString(PyExc_ValueError, "the array has no memory");
        return false;
    }
    return true;
}

PyObject *ob_py_tensor_form(const ob_tensor *tensor)
{
    PyObject *shape = PyTuple_New(tensor->rank);
    for (uint32_t i = 0; shape != NULL && i < tensor->rank; i++) {
        PyObject *length = PyLong_FromLongLong(tensor->shape[i]);
        if (length == NULL || PyTuple_SetItem(shape, i, length) != 0)
            Py_CLEAR(shape);
    }
    return Py_BuildValue("iiiN", tensor->type.code, tensor->type.bits, tensor->type.lanes, shape);
}

typedef struct adopted {
    dl_managed managed;
    int64_t shape[OB_TENSOR_MAX_RANK];
} adopted;

static void free_adopted(dl_managed *managed)
{
    ob_store_free(managed->tensor.data);
    free(managed);
}

/* A consumer renames the capsule, and calls the deleter itself. */
static void free_unless_consumed(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, DLPACK_CAPSULE))
        free_adopted(PyCapsule_GetPointer(capsule, DLPACK_CAPSULE));
}

PyObject *ob_py_tensor_adopt(ob_tensor *tensor)
{
    void *data = tensor->data;
    tensor->data = NULL;
    adopted *made = malloc(sizeof *made);
    PyObject *capsule = made != NULL ? PyCapsule_New(made, DLPACK_CAPSULE, free_unless_consumed) : PyErr_NoMemory();
    if (made == NULL || capsule == NULL) {
        ob_store_free(data);
        free(made);
        return NULL;
    }
    memcpy(made->shape, tensor->shape, sizeof made->shape);
    made->managed = (dl_managed){{data, {OB_DEVICE_CPU, 0}, (int32_t)tensor->rank, tensor->type, made->shape, NULL, 0},
                                 .deleter = free_adopted};
    return Py_BuildValue("NKN", capsule, (unsigned long long)(uintptr_t)data, ob_py_tensor_form(tensor));
}

PyObject *ob_py_pair_fp4(PyObject *module, PyObject *capsule)
{
    (void)module;
    dl_tensor *tensor = PyCapsule_GetPointer(capsule, DLPACK_CAPSULE);
    if (tensor == NULL)
        return NULL;
    if (tensor->type.code == OB_TYPE_FLOAT4_E2M1FN && tensor->type.lanes == 1) {
        if (tensor->rank == 0 || tensor->shape[tensor->rank - 1] % 2 != 0)
            return PyErr_Format(PyExc_TypeError, "PyTorch holds FP4 in pairs, but this tensor's last dimension is odd");
        tensor->shape[tensor->rank - 1] /= 2;
        tensor->type.lanes = 2;
    }
    return Py_NewRef(capsule);
}
