/* What the files that make up the Python module share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "kernels.h"

/* Far past any model's sizes. They keep every count of the step within an int. */
enum { MOST_HEADS = 1 << 12, MOST = 1 << 16, WIDEST = 1 << 26, LONGEST = 1 << 28 };

static inline bool require(bool holds, const char *problem) {
    if (!holds) PyErr_SetString(PyExc_ValueError, problem);
    return holds;
}

static inline bool below(int value, int limit) { return 0 <= value && value < limit; }
static inline bool counts(Py_ssize_t value, int most) { return 0 < value && value <= most; }
static inline bool whole_panels(int size) { return counts(size, WIDEST) && size % PANEL == 0; }

/* A converter for PyArg_ParseTuple, from an instruction set's name to its `const Kernels *`. */
int find_kernels(PyObject *name, void *found);

/* The same, from a tensor to its address, or from None to NULL. The call's arguments keep the tensor alive.
 */
static inline int find_address(PyObject *tensor, void *found) {
    PyObject *address = tensor == Py_None ? NULL : PyObject_CallMethod(tensor, "data_ptr", NULL);
    *(void **)found = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return !PyErr_Occurred();
}

/* These add their files' functions to the module. Not 0 if that failed. */
int add_session(PyObject *module);
int add_linear(PyObject *module);
int add_context(PyObject *module);
