/* What the files that make up the Python module share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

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

/* These add the functions that are called between torch's operators. Not 0 if that failed. */
int add_linear(PyObject *module);
int add_context(PyObject *module);
