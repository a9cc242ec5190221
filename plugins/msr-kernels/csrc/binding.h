/* What the files that make up the Python module share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* A converter for PyArg_ParseTuple, from an instruction set's name to its `const Kernels *`. */
int find_kernels(PyObject *name, void *found);

/* The same, from a tensor's address to a pointer. */
static inline int find_address(PyObject *number, void *found) {
    *(void **)found = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

/* These add the functions that are called between torch's operators. Not 0 if that failed. */
int add_linear(PyObject *module);
int add_context(PyObject *module);
