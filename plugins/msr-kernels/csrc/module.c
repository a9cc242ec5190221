/* The Python module msr_kernels.cpu. It checks every size and index, so that no call can stray. */
#include "binding.h"

#include <stdlib.h>
#include <string.h>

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

enum { WEIGHTS, LAYOUT, ROPE, CACHE, BLOCKS, VIEWS };

typedef struct {
    Decoder decoder;
    Py_buffer views[VIEWS];
    int32_t *tokens;
    int lines; /* of logits, from the last pass */
} Session;

static bool require(bool holds, const char *problem) {
    if (!holds) PyErr_SetString(PyExc_ValueError, problem);
    return holds;
}

static bool below(int value, int limit) { return 0 <= value && value < limit; }
static bool whole_panels(int size) { return size > 0 && size % PANEL == 0; }
static Py_ssize_t size_of(int format) { return format == FP32 ? 4 : 2; }

int find_kernels(PyObject *name, void *found) {
    for (const Kernels *const *kernels = ALL_KERNELS; *kernels && PyUnicode_Check(name); kernels++) {
        if (PyUnicode_CompareWithASCIIString(name, (*kernels)->name) || !(*kernels)->supported()) continue;
        *(const Kernels **)found = *kernels;
        return 1;
    }
    return require(false, "this processor lacks that instruction set");
}

static int find_session(PyObject *capsule, void *found) {
    return (*(Session **)found = PyCapsule_GetPointer(capsule, "msr_llm.Session")) != NULL;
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

static PyObject *repack(PyObject *module, PyObject *args) {
    Py_buffer rows, tiles;
    int encoding, outputs, inputs;
    if (!PyArg_ParseTuple(args, "iy*iiw*", &encoding, &rows, &outputs, &inputs, &tiles)) return NULL;
    bool known = below(encoding, ENCODINGS) && encoding != INT8 && outputs > 0 && inputs > 0;
    Py_ssize_t row = known ? row_bytes(encoding, inputs) : 0;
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

static void free_session(Session *session) {
    decoder_free(&session->decoder);
    for (int view = 0; view < VIEWS; view++) PyBuffer_Release(&session->views[view]);
    free(session->tokens);
    free(session);
}

static void drop_capsule(PyObject *capsule) {
    free_session(PyCapsule_GetPointer(capsule, "msr_llm.Session"));
}

static bool set_up(Session *session) {
    Decoder *d = &session->decoder;
    const Sizes *s = &d->sizes;
    const Py_buffer *views = session->views;
    if (!require(whole_panels(s->hidden) && whole_panels(s->intermediate) && whole_panels(s->head_dim) &&
                     s->head_dim <= MAX_HEAD_DIM && s->vocab > 0 && s->layers > 0 && s->heads > 0 &&
                     s->kv_heads > 0 && s->heads % s->kv_heads == 0 && s->rows > 0 && s->max_seq > 0 &&
                     s->max_tokens > 0 && s->max_wanted > 0 && s->cache_blocks > 0 && s->threads > 0,
                 "the native step does not support these sizes"))
        return false;
    session->tokens = calloc(s->rows, sizeof(int32_t));
    if (!session->tokens || !decoder_allocate(d)) {
        PyErr_SetString(PyExc_MemoryError, "the native step ran out of memory or threads");
        return false;
    }
    d->rope = views[ROPE].buf;
    d->cache = views[CACHE].buf;
    d->blocks = views[BLOCKS].buf;
    return require(views[LAYOUT].len == (Py_ssize_t)8 * MAX_PARTS * (4 * s->layers + 1) &&
                       views[WEIGHTS].len > 0 &&
                       decoder_map(d, views[WEIGHTS].buf, views[LAYOUT].buf) == (size_t)views[WEIGHTS].len &&
                       (size_t)views[BLOCKS].len == 4 * d->row_blocks * s->rows &&
                       views[ROPE].len == (Py_ssize_t)4 * s->max_seq * s->head_dim &&
                       (size_t)views[CACHE].len == sizeof(Half) * s->cache_blocks * d->block_stride,
                   "the buffers do not fit the model");
}

static PyObject *open_session(PyObject *module, PyObject *args) {
    Session *session = calloc(1, sizeof(Session));
    if (!session) return PyErr_NoMemory();
    Decoder *d = &session->decoder;
    Sizes *s = &d->sizes;
    Py_buffer *views = session->views;
    PyObject *capsule = NULL;
    if (PyArg_ParseTuple(args, "O&(iiiiiiif)p(iiiiii)y*y*y*w*y*", find_kernels, &d->kernels, &s->vocab,
                         &s->hidden, &s->intermediate, &s->layers, &s->heads, &s->kv_heads, &s->head_dim,
                         &s->eps, &s->head_norms, &s->rows, &s->max_seq, &s->max_tokens, &s->max_wanted,
                         &s->cache_blocks, &s->threads, &views[WEIGHTS], &views[LAYOUT], &views[ROPE],
                         &views[CACHE], &views[BLOCKS]) &&
        set_up(session))
        capsule = PyCapsule_New(session, "msr_llm.Session", drop_capsule);
    if (!capsule) free_session(session);
    return capsule;
}

static bool mark(Sampler *sampler, int vocab, const char *tokens, Py_ssize_t bytes, int flag) {
    for (Py_ssize_t i = 0; i < bytes / 4; i++) {
        int32_t token = ((const int32_t *)tokens)[i];
        if (!require(below(token, vocab), "a token is outside the vocabulary")) return false;
        sampler->marks[token] |= flag;
    }
    return true;
}

static PyObject *begin(PyObject *module, PyObject *args) {
    Session *session;
    Sampler sampler = {0};
    const char *prompt, *eos;
    Py_ssize_t prompt_bytes, eos_bytes;
    int row;
    if (!PyArg_ParseTuple(args, "O&iy#y#fiffffLK", find_session, &session, &row, &prompt, &prompt_bytes, &eos,
                          &eos_bytes, &sampler.temperature, &sampler.top_k, &sampler.top_p, &sampler.penalty,
                          &sampler.presence, &sampler.frequency, &sampler.min_tokens, &sampler.seed))
        return NULL;
    Decoder *d = &session->decoder;
    int vocab = d->sizes.vocab;
    if (!require(below(row, d->sizes.rows), "the row is outside the cache")) return NULL;
    sampler.marks = memset(d->samplers[row].marks, 0, vocab);
    sampler.drawn = d->samplers[row].drawn;
    sampler.allowed = d->samplers[row].allowed;
    if (counts_draws(&sampler)) memset(sampler.drawn, 0, vocab * sizeof(uint32_t));
    d->samplers[row] = sampler;
    bool ok =
        mark(&sampler, vocab, prompt, prompt_bytes, SEEN) && mark(&sampler, vocab, eos, eos_bytes, ENDS);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *allow(PyObject *module, PyObject *args) {
    Session *session;
    const char *mask;
    Py_ssize_t bytes;
    int row;
    if (!PyArg_ParseTuple(args, "O&iy#", find_session, &session, &row, &mask, &bytes)) return NULL;
    Decoder *d = &session->decoder;
    if (!require(below(row, d->sizes.rows), "the row is outside the cache") ||
        !require((size_t)bytes == 4 * mask_words(d->sizes.vocab), "the mask does not fit the vocabulary"))
        return NULL;
    memcpy(d->samplers[row].allowed, mask, bytes);
    d->samplers[row].masked = true;
    return Py_NewRef(Py_None);
}

/* Gives the number of wanted entries, or -1. */
static int check_entries(const Decoder *d, const Entry *entries, Py_ssize_t count, Py_ssize_t embeds_bytes) {
    const Sizes *s = &d->sizes;
    int wanted = 0;
    if (!require(count <= s->max_tokens, "a pass has too many tokens") ||
        !require(embeds_bytes == 4 * count * s->hidden, "the embeddings do not fit the entries"))
        return -1;
    for (const Entry *entry = entries; entry < entries + count; entry++) {
        wanted += entry->wanted != 0;
        bool ok = below(entry->row, s->rows) && below(entry->position, s->max_seq) && wanted <= s->max_wanted;
        for (int block = 0; ok && block <= entry->position / BLOCK; block++)
            ok = below(d->blocks[entry->row * d->row_blocks + block], s->cache_blocks);
        if (!require(ok, "a row, position or block is out of range")) return -1;
    }
    return wanted;
}

/* One call for a whole step, because each return to Python may have to wait for the GIL. */
static PyObject *step(PyObject *module, PyObject *args) {
    Session *session;
    const char *entries, *embeds, *chosen;
    Py_ssize_t entries_bytes, embeds_bytes, chosen_bytes;
    if (!PyArg_ParseTuple(args, "O&y#y#y#", find_session, &session, &entries, &entries_bytes, &embeds,
                          &embeds_bytes, &chosen, &chosen_bytes))
        return NULL;
    Decoder *d = &session->decoder;
    Py_ssize_t count = entries_bytes / sizeof(Entry), draws = chosen_bytes / sizeof(Choice);
    int lines = count ? check_entries(d, (const Entry *)entries, count, embeds_bytes) : session->lines;
    if (lines < 0) return NULL;
    const Choice *choices = (const Choice *)chosen;
    for (Py_ssize_t i = 0; i < draws; i++)
        if (!require(
                i < d->sizes.rows && below(choices[i].line, lines) && below(choices[i].row, d->sizes.rows),
                "a draw is out of range"))
            return NULL;
    session->lines = lines;
    Py_BEGIN_ALLOW_THREADS
    if (count) decoder_forward(d, (const Entry *)entries, count, (const float *)embeds);
    decoder_sample(d, choices, draws, session->tokens);
    Py_END_ALLOW_THREADS
    return PyBytes_FromStringAndSize((const char *)session->tokens, draws * 4);
}

static PyObject *logits(PyObject *module, PyObject *args) {
    Session *session;
    if (!PyArg_ParseTuple(args, "O&", find_session, &session)) return NULL;
    const Decoder *d = &session->decoder;
    return PyByteArray_FromStringAndSize((const char *)d->logits,
                                         (size_t)session->lines * d->logits_stride * 4);
}

static PyMethodDef METHODS[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"repack", repack, METH_VARARGS, NULL},
    {"open", open_session, METH_VARARGS, NULL},
    {"begin", begin, METH_VARARGS, NULL},
    {"allow", allow, METH_VARARGS, NULL},
    {"step", step, METH_VARARGS, NULL},
    {"logits", logits, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "msr_kernels.cpu", .m_methods = METHODS};

PyMODINIT_FUNC PyInit_cpu(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, TILE) ||
                   PyModule_AddIntMacro(module, BLOCK) || PyModule_AddIntMacro(module, MAX_HEAD_DIM) ||
                   PyModule_AddIntMacro(module, MAX_PARTS) || add_linear(module)))
        Py_CLEAR(module);
    return module;
}
