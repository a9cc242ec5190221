/* The Python module msr_kernels.cpu, and the packing of weights. No call can stray from its buffers. */
#include "binding.h"

#include <string.h>
#include <sys/mman.h>

#include "decoder.h"

static const Kernels *const ALL_KERNELS[] = {
#if defined(__x86_64__)
    &avx512_kernels,
    &avx2_kernels,
#elif defined(__aarch64__)
    &neon_kernels,
#endif
    &plain_kernels,
    NULL,
};

static Py_ssize_t size_of(int format) { return format == FP32 ? 4 : 2; }

int find_kernels(PyObject *name, void *found) {
    for (const Kernels *const *kernels = ALL_KERNELS; *kernels && PyUnicode_Check(name); kernels++) {
        if (PyUnicode_CompareWithASCIIString(name, (*kernels)->name) || !(*kernels)->supported()) continue;
        *(const Kernels **)found = *kernels;
        return 1;
    }
    return require(false, "this processor lacks that instruction set");
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (const Kernels *const *kernels = ALL_KERNELS; names && *kernels; kernels++) {
        if (!(*kernels)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*kernels)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyObject *pack(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    Py_buffer rows, weights, scale;
    int format, outputs, inputs;
    if (!PyArg_ParseTuple(args, "O&y*iiiw*w*", find_kernels, &kernels, &rows, &format, &outputs, &inputs,
                          &weights, &scale))
        return NULL;
    Py_ssize_t padded = round_up(outputs, TILE);
    bool ok = require(outputs > 0 && whole_panels(inputs) && rows.len == size_of(format) * outputs * inputs &&
                          weights.len == padded * inputs && scale.len == padded * 4,
                      "the buffers do not fit the matrix");
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        kernels->pack(rows.buf, format, outputs, inputs, weights.buf, scale.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&scale);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* 0 unless the encoding is one of blocks, and the inputs are whole ones. */
static Py_ssize_t block_row_bytes(int encoding, int inputs) {
    return below(encoding, ENCODINGS) && encoding != INT8 && counts(inputs, WIDEST)
               ? row_bytes(encoding, inputs)
               : 0;
}

static PyObject *repack(PyObject *module, PyObject *args) {
    Py_buffer rows, tiles;
    int encoding, outputs, inputs;
    if (!PyArg_ParseTuple(args, "iy*iiw*", &encoding, &rows, &outputs, &inputs, &tiles)) return NULL;
    Py_ssize_t row = counts(outputs, 2 * WIDEST) ? block_row_bytes(encoding, inputs) : 0;
    bool ok = require(row && rows.len == row * outputs && tiles.len == row * round_up(outputs, TILE),
                      "the buffers do not fit the matrix");
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        pack_blocks(encoding, rows.buf, outputs, inputs, tiles.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&rows);
    PyBuffer_Release(&tiles);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *widen(PyObject *module, PyObject *args) {
    Py_buffer tiles;
    int encoding, output, inputs;
    if (!PyArg_ParseTuple(args, "iy*ii", &encoding, &tiles, &output, &inputs)) return NULL;
    Py_ssize_t row = block_row_bytes(encoding, inputs);
    PyObject *floats = NULL;
    if (require(row && output >= 0 && output / TILE < tiles.len / (row * TILE),
                "the output is outside the matrix"))
        floats = PyBytes_FromStringAndSize(NULL, sizeof(float) * inputs);
    if (floats) plain_kernels.widen(encoding, tiles.buf, output, inputs, (float *)PyBytes_AsString(floats));
    PyBuffer_Release(&tiles);
    return floats;
}

/* Each block goes through a tile of its own, so that only blocks.h need know what its bits mean. */
static PyObject *widen_line(PyObject *module, PyObject *args) {
    Py_buffer line;
    int encoding, inputs;
    if (!PyArg_ParseTuple(args, "iy*i", &encoding, &line, &inputs)) return NULL;
    PyObject *floats = NULL;
    if (require(line.len && line.len == block_row_bytes(encoding, inputs),
                "the line does not fit its inputs"))
        floats = PyBytes_FromStringAndSize(NULL, sizeof(float) * inputs);
    if (floats) {
        int length = BLOCK_TYPES[encoding].groups * GROUP;
        size_t size = row_bytes(encoding, length);
        _Alignas(64) uint8_t tile[TILE * size];
        memset(tile, 0, sizeof tile);
        float *out = (float *)PyBytes_AsString(floats);
        for (size_t at = 0; at < (size_t)line.len; at += size, out += length) {
            pack_blocks(encoding, (const uint8_t *)line.buf + at, 1, length, tile);
            plain_kernels.widen(encoding, (const int8_t *)tile, 0, length, out);
        }
    }
    PyBuffer_Release(&line);
    return floats;
}

static PyMethodDef METHODS[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"repack", repack, METH_VARARGS, NULL},
    {"widen", widen, METH_VARARGS, NULL},
    {"widen_line", widen_line, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "msr_kernels.cpu", .m_methods = METHODS};

PyMODINIT_FUNC PyInit_cpu(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, TILE) ||
                   PyModule_AddIntMacro(module, BLOCK) || PyModule_AddIntMacro(module, MAX_HEAD_DIM) ||
                   PyModule_AddIntMacro(module, MAX_PARTS) || PyModule_AddIntMacro(module, MAP_NORESERVE) ||
                   PyModule_AddIntMacro(module, MAX_AXES) || PyModule_AddIntMacro(module, SCORED) ||
                   add_session(module) || add_linear(module) || add_context(module)))
        Py_CLEAR(module);
    return module;
}
