/* Handles, pins, and the calls that always wait. */
#include "extension.h"

static PyObject *make_error; /* (result, message) -> exception */

PyObject *ob_py_raise(ob_store_result result)
{
    const char *message = ob_last_error();
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    PyObject *error = PyObject_CallFunction(make_error, "iN", (int)result, text);
    if (error != NULL)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

const char *ob_py_name(PyObject *text)
{
    Py_ssize_t size;
    const char *name = PyUnicode_Check(text) ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    if (name != NULL && strlen(name) == (size_t)size)
        return name;
    if (PyErr_Occurred() == NULL)
        PyErr_Format(name != NULL ? PyExc_ValueError : PyExc_TypeError, "%.200R is not a name", text);
    return NULL;
}

/* For the format "O&". */
static int to_store(PyObject *capsule, void *store)
{
    return (*(ob_store **)store = PyCapsule_GetPointer(capsule, OB_PY_STORE)) != NULL;
}

static int to_pin(PyObject *capsule, void *pin)
{
    return capsule == Py_None || (*(ob_store_pin **)pin = PyCapsule_GetPointer(capsule, OB_PY_PIN)) != NULL;
}

static PyObject *none_or_raise(ob_store_result result)
{
    return result == OB_STORE_OK ? Py_NewRef(Py_None) : ob_py_raise(result);
}

static void close_store(PyObject *capsule)
{
    ob_store *store = PyCapsule_GetPointer(capsule, OB_PY_STORE);
    OB_PY_UNLOCKED(ob_store_close(store));
}

static PyObject *open_store(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_store_options options = {.struct_size = sizeof options, .flags = OB_OPEN_QUIETLY};
    if (!PyArg_ParseTuple(arguments, "zzzzzi", &options.servers, &options.key, &options.key_file, &options.space,
                          &options.owner, &options.timeout_ms))
        return NULL;
    ob_store *store;
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_open(&options, &store));
    return result == OB_STORE_OK ? PyCapsule_New(store, OB_PY_STORE, close_store) : ob_py_raise(result);
}

static PyObject *shut_down(PyObject *module, PyObject *capsule)
{
    (void)module;
    ob_store *store;
    if (!to_store(capsule, &store))
        return NULL;
    OB_PY_UNLOCKED(ob_store_shutdown(store));
    return Py_NewRef(Py_None);
}

static PyObject *loss(PyObject *module, PyObject *capsule)
{
    (void)module;
    ob_store *store;
    return to_store(capsule, &store) ? Py_BuildValue("z", ob_store_loss(store)) : NULL;
}

static void release_pin(PyObject *capsule)
{
    ob_store_pin *pin = PyCapsule_GetPointer(capsule, OB_PY_PIN);
    OB_PY_UNLOCKED(ob_store_pin_release(pin));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

static PyObject *pin_newest(PyObject *module, PyObject *store_capsule)
{
    (void)module;
    ob_store *store;
    if (!to_store(store_capsule, &store))
        return NULL;
    ob_store_pin *pin;
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_pin_newest(store, &pin));
    if (result != OB_STORE_OK)
        return ob_py_raise(result);
    PyObject *capsule = PyCapsule_New(pin, OB_PY_PIN, release_pin);
    if (capsule != NULL)
        PyCapsule_SetContext(capsule, Py_NewRef(store_capsule));
    return Py_BuildValue("NK", capsule, (unsigned long long)ob_store_pin_version(pin));
}

static PyObject *description_of(const ob_tensor *tensor)
{
    return Py_BuildValue("ssNnK", tensor->name, ob_type_name(tensor->type), ob_py_tensor_form(tensor),
                         (Py_ssize_t)ob_tensor_size(tensor), (unsigned long long)tensor->version);
}

static PyObject *describe(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_store *store;
    ob_tensor tensor = {0};
    ob_store_call terms = {.struct_size = sizeof terms};
    if (!PyArg_ParseTuple(arguments, "O&sO&", to_store, &store, &tensor.name, to_pin, &terms.pin))
        return NULL;
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_describe(store, &tensor, 1, &terms));
    return result == OB_STORE_OK ? description_of(&tensor) : ob_py_raise(result);
}

static PyObject *list(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_store *store;
    const char *prefix;
    ob_store_call terms = {.struct_size = sizeof terms};
    if (!PyArg_ParseTuple(arguments, "O&sO&", to_store, &store, &prefix, to_pin, &terms.pin))
        return NULL;
    ob_tensor *tensors;
    size_t count;
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_list(store, prefix, &tensors, &count, &terms));
    if (result != OB_STORE_OK)
        return ob_py_raise(result);
    PyObject *all = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; all != NULL && i < count; i++) {
        PyObject *each = description_of(&tensors[i]);
        if (each == NULL || PyList_SetItem(all, (Py_ssize_t)i, each) != 0)
            Py_CLEAR(all);
    }
    ob_store_free(tensors);
    return all;
}

/* For the caller to free. */
static const char **read_names(PyObject *tuple, size_t *count)
{
    *count = PyTuple_Size(tuple);
    const char **names = calloc(*count + 1, sizeof *names);
    if (names == NULL)
        PyErr_NoMemory();
    for (size_t i = 0; names != NULL && i < *count; i++) {
        if ((names[i] = ob_py_name(PyTuple_GetItem(tuple, (Py_ssize_t)i))) == NULL) {
            free(names);
            return NULL;
        }
    }
    return names;
}

static PyObject *remove_tensors(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_store *store;
    PyObject *tuple;
    const char **names;
    size_t count;
    if (!PyArg_ParseTuple(arguments, "O&O!", to_store, &store, &PyTuple_Type, &tuple) ||
        (names = read_names(tuple, &count)) == NULL)
        return NULL;
    ob_store_call terms = {.struct_size = sizeof terms};
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_remove(store, names, count, &terms));
    free(names);
    return result == OB_STORE_OK ? PyLong_FromUnsignedLongLong(terms.version) : ob_py_raise(result);
}

static PyObject *join(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_store *store;
    PyObject *tuple;
    const char **names;
    size_t count;
    Py_ssize_t own;
    if (!PyArg_ParseTuple(arguments, "O&O!n", to_store, &store, &PyTuple_Type, &tuple, &own) ||
        (names = read_names(tuple, &count)) == NULL)
        return NULL;
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_join(store, names, count, own));
    free(names);
    return none_or_raise(result);
}

static PyObject *share(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_store *store;
    const char *key_name;
    int access;
    if (!PyArg_ParseTuple(arguments, "O&si", to_store, &store, &key_name, &access))
        return NULL;
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_share(store, key_name, access));
    return none_or_raise(result);
}

static PyObject *measure(PyObject *module, PyObject *capsule)
{
    (void)module;
    ob_store *store;
    if (!to_store(capsule, &store))
        return NULL;
    ob_store_usage usage = {.struct_size = sizeof usage};
    ob_store_result result;
    OB_PY_UNLOCKED(result = ob_store_measure(store, &usage));
    return result == OB_STORE_OK ? Py_BuildValue("kkkk", usage.version, usage.tensors, usage.bytes, usage.limit)
                                 : ob_py_raise(result);
}

static PyObject *type_name(PyObject *module, PyObject *arguments)
{
    (void)module;
    ob_type type;
    return PyArg_ParseTuple(arguments, "bbH", &type.code, &type.bits, &type.lanes)
               ? PyUnicode_FromString(ob_type_name(type))
               : NULL;
}

static PyMethodDef functions[] = {
    {"open", open_store, METH_VARARGS, NULL},       {"shut_down", shut_down, METH_O, NULL},
    {"call", ob_py_call, METH_VARARGS, NULL},       {"poll", ob_py_poll, METH_VARARGS, NULL},
    {"finish", ob_py_finish, METH_O, NULL},         {"pin", pin_newest, METH_O, NULL},
    {"describe", describe, METH_VARARGS, NULL},     {"describe_all", list, METH_VARARGS, NULL},
    {"remove", remove_tensors, METH_VARARGS, NULL}, {"join", join, METH_VARARGS, NULL},
    {"share", share, METH_VARARGS, NULL},           {"measure", measure, METH_O, NULL},
    {"type_name", type_name, METH_VARARGS, NULL},   {"loss", loss, METH_O, NULL},
    {"pair_fp4", ob_py_pair_fp4, METH_O, NULL},     {0},
};

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "outboard._native", .m_size = -1,
                                     .m_methods = functions};
    PyObject *errors = PyImport_ImportModule("outboard._errors");
    make_error = errors != NULL ? PyObject_GetAttrString(errors, "from_result") : NULL;
    Py_XDECREF(errors);
    return make_error != NULL ? PyModule_Create(&definition) : NULL;
}
