/* What the files that make up the Python module share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

/* A converter for PyArg_ParseTuple, from an instruction set's name to its `const Kernels *`. */
int find_kernels(PyObject *name, void *found);
/* Adds the functions that are called between torch's operators. Not 0 if that failed. */
int add_linear(PyObject *module);
