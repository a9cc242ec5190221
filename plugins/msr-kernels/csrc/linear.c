/* The step's products and its norm, one at a time, for use between torch's operators.
 *
 * _packed.py and norm.py have checked the tensors. Taking them as buffers would double a small call's cost.
 */
#include "binding.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "team.h"

enum {
    PASS_BANDS = 4,          /* quantised at once, or one for each thread, which bounds the scratch memory */
    BAND_BYTES = 256 << 10,  /* of activations that stay in the second cache while every tile reads them */
    WORTH_SHARING = 1 << 17, /* products of a weight and an input, or eight times as many inputs to round */
};

static const char *const NAMES[ENCODINGS] = {
    [INT8] = "int8",     [Q4_0] = "Q4_0",     [Q4_1] = "Q4_1",   [Q8_0] = "Q8_0",
    [Q4_K] = "Q4_K",     [Q5_K] = "Q5_K",     [Q6_K] = "Q6_K",   [Q5_0] = "Q5_0",
    [IQ4_NL] = "IQ4_NL", [IQ4_XS] = "IQ4_XS", [MXFP4] = "MXFP4",
};

typedef struct {
    const Kernels *kernels;
    Py_buffer tiles, scale;        /* a scale for each output, in whole tiles, and then one for each input */
    int encoding, outputs, inputs; /* the inputs in whole panels or blocks */
} Packed;

/* A pass is cut into bands of tokens, and a task is one band's product with one tile. */
typedef struct {
    const Packed *packed;
    const float *x, *bias;
    float *y;
    int tokens, band;
    int16_t *whole;
    float *scales, *lines; /* a line of inputs for each thread */
    Group *groups;         /* in place of those two for weights in blocks */
} Pass;

static int tiles_of(const Packed *packed) { return round_up(packed->outputs, TILE) / TILE; }

static void quantize_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Kernels *kernels = pass->packed->kernels;
    size_t inputs = pass->packed->inputs;
    const float *x = pass->x + token * inputs;
    if (pass->packed->encoding == INT8) {
        const float *gains = (const float *)pass->packed->scale.buf + tiles_of(pass->packed) * TILE;
        float *restrict line = pass->lines + thread * inputs;
        for (size_t i = 0; i < inputs; i++) line[i] = x[i] * gains[i];
        pass->scales[token] = kernels->quantize(line, inputs, pass->whole + token * inputs);
        return;
    }
    int first = token - token % pass->band, stride = least(pass->band, pass->tokens - first);
    Group *groups = pass->groups + first * (inputs / GROUP) + token - first;
    kernels->quantize_groups(x, inputs, groups, stride);
    /* Not every product reads the sums, which alone show an input that is not a number. */
    for (size_t group = 0; group < inputs / GROUP; group++)
        if (isnan(groups[group * stride].sum)) groups->scale = NAN;
}

static void multiply_tile(const void *job, int index, int thread) {
    const Pass *pass = job;
    const Packed *packed = pass->packed;
    size_t inputs = packed->inputs, outputs = packed->outputs;
    int first = index / tiles_of(packed) * pass->band, tokens = least(pass->band, pass->tokens - first);
    int column = index % tiles_of(packed) * TILE, width = least(TILE, outputs - column);
    /* The kernels read and write whole tiles, which the last one may not be. */
    float bias[TILE] = {0}, ragged[width < TILE ? tokens : 1][TILE], *y = pass->y + first * outputs + column;
    if (pass->bias) memcpy(bias, pass->bias + column, width * sizeof(float));
    const int8_t *weights = (const int8_t *)packed->tiles.buf + column * row_bytes(packed->encoding, inputs);
    Matrix matrix = {
        .parts = {{weights, packed->encoding, 1}},
        .scale = (const float *)packed->scale.buf + column,
        .bias = bias,
        .outputs = TILE,
        .inputs = inputs,
    };
    Product product = {
        .matrix = &matrix,
        .x = pass->whole + first * inputs,
        .x_scale = pass->scales + first,
        .groups = pass->groups + first * (inputs / GROUP),
        .tokens = tokens,
        .epilogue = STORE,
        .y = width < TILE ? ragged[0] : y,
        .y_stride = width < TILE ? TILE : outputs,
    };
    packed->kernels->multiply(&product, 0);
    for (int token = 0; width < TILE && token < tokens; token++)
        memcpy(y + token * outputs, ragged[token], width * sizeof(float));
}

static bool run(const Packed *packed, const float *x, size_t tokens, const float *bias, float *y,
                int threads) {
    size_t inputs = packed->inputs;
    int band = least(round_up(BAND_BYTES / (2 * inputs) + 1, TILE_TOKENS), 8 * TILE_TOKENS);
    size_t most = band * (threads > PASS_BANDS ? threads : PASS_BANDS);
    most = tokens < most ? tokens : most;
    /* A group takes less room than its inputs would as int16. */
    size_t rounded = most * inputs * sizeof(int16_t);
    char *scratch = malloc(rounded + (threads * inputs + most) * sizeof(float));
    if (!scratch) return false;
    float *lines = (float *)(scratch + rounded), *scales = lines + threads * inputs;
    Pass pass = {packed, x, bias, y, 0, band, (int16_t *)scratch, scales, lines, (Group *)scratch};
    for (size_t first = 0; first < tokens; first += most) {
        pass.x = x + first * inputs;
        pass.y = y + first * packed->outputs;
        pass.tokens = tokens - first < most ? tokens - first : most;
        size_t values = pass.tokens * inputs;
        int tasks = round_up(pass.tokens, band) / band * tiles_of(packed);
        team_run(8 * values < WORTH_SHARING ? 1 : threads, quantize_token, &pass, pass.tokens);
        team_run(values * packed->outputs < WORTH_SHARING ? 1 : threads, multiply_tile, &pass, tasks);
    }
    free(scratch);
    return true;
}

static const char CAPSULE[] = "msr_kernels.Packed";

static void free_packed(Packed *packed) {
    PyBuffer_Release(&packed->tiles);
    PyBuffer_Release(&packed->scale);
    free(packed);
}

static void drop_capsule(PyObject *capsule) { free_packed(PyCapsule_GetPointer(capsule, CAPSULE)); }

static bool fits(const Packed *p) {
    Py_ssize_t padded = round_up(p->outputs, TILE);
    bool known = 0 <= p->encoding && p->encoding < ENCODINGS && p->outputs > 0 && p->inputs > 0;
    Py_ssize_t row = known && p->inputs % PANEL == 0 ? row_bytes(p->encoding, p->inputs) : 0;
    if (row && p->tiles.len == row * padded && p->scale.len == 4 * (padded + p->inputs)) return true;
    PyErr_SetString(PyExc_ValueError, "the buffers do not fit the matrix");
    return false;
}

static PyObject *matrix(PyObject *module, PyObject *args) {
    Packed *p = calloc(1, sizeof(Packed));
    if (!p) return PyErr_NoMemory();
    PyObject *capsule = NULL;
    if (PyArg_ParseTuple(args, "O&iiiy*y*", find_kernels, &p->kernels, &p->encoding, &p->outputs, &p->inputs,
                         &p->tiles, &p->scale) &&
        fits(p))
        capsule = PyCapsule_New(p, CAPSULE, drop_capsule);
    if (!capsule) free_packed(p);
    return capsule;
}

static PyObject *multiply(PyObject *module, PyObject *args) {
    PyObject *capsule;
    float *x, *bias, *y;
    Py_ssize_t tokens;
    int threads;
    if (!PyArg_ParseTuple(args, "OO&nO&O&i", &capsule, find_address, &x, &tokens, find_address, &bias,
                          find_address, &y, &threads))
        return NULL;
    const Packed *packed = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!packed) return NULL;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = !tokens || run(packed, x, tokens, bias, y, threads);
    Py_END_ALLOW_THREADS
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *norm(PyObject *module, PyObject *args) {
    const Kernels *kernels;
    float *x, *weight, *y, eps;
    Py_ssize_t tokens;
    int width;
    if (!PyArg_ParseTuple(args, "O&O&niO&fO&", find_kernels, &kernels, find_address, &x, &tokens, &width,
                          find_address, &weight, &eps, find_address, &y))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (; tokens > 0; tokens--, x += width, y += width) kernels->norm(x, weight, eps, width, y);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *use_openmp(PyObject *module, PyObject *address) {
    team_parallel = (Parallel)PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *encodings(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(ENCODINGS);
    for (int encoding = 0; names && encoding < ENCODINGS; encoding++) {
        PyObject *name = PyUnicode_FromString(NAMES[encoding] ? NAMES[encoding] : "");
        if (!name || PyList_SetItem(names, encoding, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef METHODS[] = {
    {"encodings", encodings, METH_NOARGS, NULL}, {"use_openmp", use_openmp, METH_O, NULL},
    {"matrix", matrix, METH_VARARGS, NULL},      {"multiply", multiply, METH_VARARGS, NULL},
    {"norm", norm, METH_VARARGS, NULL},          {NULL, NULL, 0, NULL},
};

int add_linear(PyObject *module) { return PyModule_AddFunctions(module, METHODS); }
