/* The module outboard._native: store.h for Python, within the limited API. _native.pyi describes its functions.
 *
 * Handles, pins and calls are capsules. Each keeps alive what it points into, so the order of their deaths is safe. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <outboard/store.h>
#include <stdbool.h>

#define OB_PY_STORE "outboard.store"
#define OB_PY_PIN "outboard.pin"

/* Runs `statement` without the interpreter's lock. */
#define OB_PY_UNLOCKED(statement)                                                                                      \
    do {                                                                                                               \
        PyThreadState *thread = PyEval_SaveThread();                                                                   \
        statement;                                                                                                     \
        PyEval_RestoreThread(thread);                                                                                  \
    } while (0)

/* ---- module.c ---- */

/* Raises the exception for `result`, with this thread's last error. Returns null. */
PyObject *ob_py_raise(ob_store_result result);

/* Valid while `text` lives. Null, with an exception, unless it is a string without NULs. */
const char *ob_py_name(PyObject *text);

/* ---- tensors.c ---- */

/* Fills the data, type, shape and device from a DLPack capsule, or from a tuple (owner, address, code, bits, shape). */
bool ob_py_tensor_from(PyObject *source, ob_tensor *tensor);

/* (code, bits, lanes, shape) */
PyObject *ob_py_tensor_form(const ob_tensor *tensor);

/* (DLPack capsule, address, form). Takes the data, which the store allocated, even on failure. */
PyObject *ob_py_tensor_adopt(ob_tensor *tensor);

/* Makes the single FP4 values in such a capsule into PyTorch's pairs, and returns it. Leaves other types alone. */
PyObject *ob_py_pair_fp4(PyObject *module, PyObject *capsule);

/* ---- calls.c ---- */

PyObject *ob_py_call(PyObject *module, PyObject *arguments);
PyObject *ob_py_poll(PyObject *module, PyObject *arguments);
PyObject *ob_py_finish(PyObject *module, PyObject *capsule);
