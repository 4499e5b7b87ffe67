/* The calls that may be asynchronous. */
#include "extension.h"

#define CALL_CAPSULE "outboard.call"

/* As in _calls.py. */
enum { PUT, GET, PREFETCH, SEND, WAIT, BARRIER, SNAPSHOT, SYNC };

enum {
    OR_INTERRUPTIBLE = 1 << 16, /* a flag of ours: asynchronous if the call looks long */
    LONG_CALL_BYTES = 4 << 20,
    SIGNAL_CHECK_MS = 100,
};

typedef struct call {
    PyObject *arguments; /* holds the store, the pin, the names and the arrays */
    ob_store *store;
    int verb, timeout_ms;
    unsigned long long after;
    ob_store_update update;
    ob_store_call terms;
    size_t count;
    bool *is_allocated; /* for each tensor: the store provides its memory */
    ob_tensor tensors[];
} call;

static void free_call(call *made)
{
    if (made->terms.operation != NULL) { /* abandoned; it must not outlive the arrays */
        if (ob_store_operation_wait(made->terms.operation, OB_NO_WAIT) != OB_STORE_OK)
            ob_store_shutdown(made->store);
        OB_PY_UNLOCKED(ob_store_operation_finish(made->terms.operation));
    }
    for (size_t i = 0; i < made->count; i++)
        if (made->is_allocated[i])
            ob_store_free(made->tensors[i].data);
    Py_DECREF(made->arguments);
    free(made);
}

static void free_capsule(PyObject *capsule)
{
    free_call(PyCapsule_GetPointer(capsule, CALL_CAPSULE));
}

static bool read_rows(PyObject *source, ob_tensor *tensor)
{
    ob_tensor ids = {0};
    if (!ob_py_tensor_from(source, &ids))
        return false;
    if (ids.rank != 1 || ids.type.code != OB_TYPE_INT || ids.type.bits != 64 || ids.device.type == OB_DEVICE_CUDA) {
        PyErr_SetString(PyExc_ValueError, "row ids must be integers, in one dimension");
        return false;
    }
    if (tensor->data != NULL && (tensor->rank == 0 || tensor->shape[0] != ids.shape[0])) {
        PyErr_Format(PyExc_ValueError, "'%s' has %lld row ids, but its array has %lld rows", tensor->name,
                     (long long)ids.shape[0], (long long)tensor->shape[0]);
        return false;
    }
    tensor->rows = ids.data;
    tensor->shape[0] = ids.shape[0];
    return true;
}

/* `item` is (name, array or None, row ids or None). */
static bool read_item(PyObject *item, ob_tensor *tensor, bool *is_allocated)
{
    PyObject *name, *array, *rows;
    if (!PyArg_UnpackTuple(item, "item", 3, 3, &name, &array, &rows) || (tensor->name = ob_py_name(name)) == NULL)
        return false;
    *is_allocated = array == Py_None;
    return (array == Py_None || ob_py_tensor_from(array, tensor)) && (rows == Py_None || read_rows(rows, tensor));
}

static bool read_details(PyObject *details, call *made)
{
    ob_store_update *update = &made->update;
    if (made->verb == SEND)
        return PyArg_ParseTuple(details, "Iddd", &update->rule, &update->learning_rate, &update->epsilon,
                                &update->scale);
    return (made->verb != WAIT && made->verb != BARRIER) ||
           PyArg_ParseTuple(details, "iK", &made->timeout_ms, &made->after);
}

static call *read_call(PyObject *arguments)
{
    PyObject *store, *items, *pin, *details;
    int verb;
    unsigned flags;
    unsigned long long stream;
    if (!PyArg_ParseTuple(arguments, "OiO!IKOO!", &store, &verb, &PyTuple_Type, &items, &flags, &stream, &pin,
                          &PyTuple_Type, &details))
        return NULL;
    size_t count = PyTuple_Size(items), bytes = 0;
    call *made = calloc(1, sizeof *made + count * (sizeof(ob_tensor) + sizeof(bool)));
    if (made == NULL)
        return (call *)PyErr_NoMemory();
    *made = (call){.arguments = Py_NewRef(arguments),
                   .store = PyCapsule_GetPointer(store, OB_PY_STORE),
                   .verb = verb,
                   .update.struct_size = sizeof made->update,
                   .terms = {sizeof made->terms, pin != Py_None ? PyCapsule_GetPointer(pin, OB_PY_PIN) : NULL,
                             (void *)(uintptr_t)stream, flags & ~OR_INTERRUPTIBLE},
                   .count = count,
                   .is_allocated = (bool *)(made->tensors + count)};
    bool is_valid = PyErr_Occurred() == NULL && read_details(details, made);
    for (size_t i = 0; is_valid && i < count; i++) {
        is_valid = read_item(PyTuple_GetItem(items, (Py_ssize_t)i), &made->tensors[i], &made->is_allocated[i]);
        bytes += made->is_allocated[i] ? LONG_CALL_BYTES / 2 : ob_tensor_size(&made->tensors[i]);
    }
    if (!is_valid) {
        free_call(made);
        return NULL;
    }
    /* Only a call on another thread can be interrupted, and handing it over would double the time of a short one. */
    if ((flags & OR_INTERRUPTIBLE) && (bytes >= LONG_CALL_BYTES || verb >= WAIT))
        made->terms.flags |= OB_CALL_ASYNCHRONOUS;
    return made;
}

static ob_store_result begin(call *made)
{
    switch (made->verb) {
    case PUT:
        return ob_store_put(made->store, made->tensors, made->count, &made->terms);
    case GET:
        return ob_store_get(made->store, made->tensors, made->count, &made->terms);
    case PREFETCH:
        return ob_store_prefetch(made->store, made->tensors, made->count, &made->terms);
    case SEND:
        return ob_store_send(made->store, made->tensors, made->count, &made->update, &made->terms);
    case WAIT:
        return ob_store_wait(made->store, made->after, made->timeout_ms, &made->terms);
    case BARRIER:
        return ob_store_barrier(made->store, made->timeout_ms, &made->terms);
    case SYNC:
        return ob_store_sync(made->store, &made->terms);
    default:
        return ob_store_snapshot(made->store, &made->terms);
    }
}

/* 1 once it has ended, 0 at the timeout, -1 if a signal's handler raised. */
static int await_end(const call *made, int timeout_ms)
{
    while (made->terms.operation != NULL) {
        int slice = timeout_ms < 0 || timeout_ms > SIGNAL_CHECK_MS ? SIGNAL_CHECK_MS : timeout_ms;
        ob_store_result result;
        OB_PY_UNLOCKED(result = ob_store_operation_wait(made->terms.operation, slice));
        if (result != OB_STORE_AGAIN && result != OB_STORE_TIMED_OUT)
            break;
        if (PyErr_CheckSignals() != 0)
            return -1;
        if (timeout_ms >= 0 && (timeout_ms -= slice) == 0)
            return 0;
    }
    return 1;
}

/* (version, [what the store allocated]) */
static PyObject *collect(call *made)
{
    if (made->terms.operation != NULL) {
        ob_store_operation *operation = made->terms.operation;
        made->terms.operation = NULL;
        ob_store_result result;
        OB_PY_UNLOCKED(result = ob_store_operation_finish(operation));
        if (result != OB_STORE_OK)
            return ob_py_raise(result);
    }
    PyObject *arrays = PyList_New(0);
    for (size_t i = 0; arrays != NULL && i < made->count; i++) {
        if (!made->is_allocated[i])
            continue;
        PyObject *array = ob_py_tensor_adopt(&made->tensors[i]);
        if (array == NULL || PyList_Append(arrays, array) != 0)
            Py_CLEAR(arrays);
        Py_XDECREF(array);
    }
    return Py_BuildValue("KN", (unsigned long long)made->terms.version, arrays);
}

PyObject *ob_py_call(PyObject *module, PyObject *arguments)
{
    (void)module;
    call *made = read_call(arguments);
    if (made == NULL)
        return NULL;
    bool returns_at_once = PyLong_AsLong(PyTuple_GetItem(arguments, 3)) & OB_CALL_ASYNCHRONOUS;
    ob_store_result result;
    OB_PY_UNLOCKED(result = begin(made));
    PyObject *outcome = NULL;
    if (result != OB_STORE_OK) {
        made->terms.operation = NULL;
        ob_py_raise(result);
    } else if (returns_at_once) {
        if ((outcome = PyCapsule_New(made, CALL_CAPSULE, free_capsule)) != NULL)
            return outcome;
    } else if (await_end(made, OB_FOREVER) > 0) {
        outcome = collect(made);
    }
    free_call(made);
    return outcome;
}

PyObject *ob_py_poll(PyObject *module, PyObject *arguments)
{
    (void)module;
    PyObject *capsule;
    int timeout_ms;
    call *made =
        PyArg_ParseTuple(arguments, "Oi", &capsule, &timeout_ms) ? PyCapsule_GetPointer(capsule, CALL_CAPSULE) : NULL;
    int ended = made != NULL ? await_end(made, timeout_ms) : -1;
    return ended >= 0 ? PyBool_FromLong(ended) : NULL;
}

PyObject *ob_py_finish(PyObject *module, PyObject *capsule)
{
    (void)module;
    call *made = PyCapsule_GetPointer(capsule, CALL_CAPSULE);
    return made != NULL ? collect(made) : NULL;
}
