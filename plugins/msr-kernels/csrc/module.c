/* The Python module msr_kernels.cpu. It checks every size and index, so that no call can stray. */
#include "binding.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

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

static const char SESSION[] = "msr_kernels.Session";
/* Far past any model's sizes. They keep every count of the step within an int. */
enum { MOST_HEADS = 1 << 12, MOST = 1 << 16, WIDEST = 1 << 26, LONGEST = 1 << 28 };

typedef struct {
    Decoder decoder;
    Py_buffer *views;
    int held; /* of the views */
    int32_t *tokens;
    int lines; /* of logits, from the last pass */
} Session;

static bool require(bool holds, const char *problem) {
    if (!holds) PyErr_SetString(PyExc_ValueError, problem);
    return holds;
}

static bool below(int value, int limit) { return 0 <= value && value < limit; }
static bool counts(Py_ssize_t value, int most) { return 0 < value && value <= most; }
static bool whole_panels(int size) { return counts(size, WIDEST) && size % PANEL == 0; }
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
    return (*(Session **)found = PyCapsule_GetPointer(capsule, SESSION)) != NULL;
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

static void free_session(Session *session) {
    decoder_free(&session->decoder);
    for (int view = 0; view < session->held; view++) PyBuffer_Release(&session->views[view]);
    free(session->views);
    free(session->tokens);
    free(session);
}

static void drop_capsule(PyObject *capsule) { free_session(PyCapsule_GetPointer(capsule, SESSION)); }

/* An object's memory, which stays where it is for as long as the session lasts. */
static const Py_buffer *hold(Session *session, PyObject *object, int flags) {
    Py_buffer *view = &session->views[session->held];
    if (PyObject_GetBuffer(object, view, flags)) return NULL;
    session->held++;
    return view;
}

static bool read_rope(Session *session, PyObject *given, Rope *rope) {
    PyObject *frequencies;
    const Py_buffer *view;
    if (!PyArg_Parse(given, "(Of)", &frequencies, &rope->gain) ||
        !(view = hold(session, frequencies, PyBUF_SIMPLE)))
        return false;
    rope->frequencies = view->buf;
    rope->count = view->len / sizeof(float);
    return require(view->len % sizeof(float) == 0 && view->len <= 2 * MAX_HEAD_DIM,
                   "a rope does not fit a head");
}

static bool read_cache(Session *session, PyObject *given, Cache *cache) {
    const Decoder *d = &session->decoder;
    PyObject *memory, *pages;
    const Py_buffer *data, *table;
    if (!PyArg_Parse(given, "(iiOO)", &cache->window, &cache->blocks, &memory, &pages) ||
        !(data = hold(session, memory, PyBUF_WRITABLE)) || !(table = hold(session, pages, PyBUF_SIMPLE)) ||
        !require(cache->window >= 0 && cache->blocks > 0 &&
                     (size_t)table->len == 4 * d->row_blocks * d->sizes.rows,
                 "a cache does not fit the model"))
        return false;
    cache->data = data->buf;
    cache->table = table->buf;
    cache->block_stride = data->len / sizeof(Half) / cache->blocks;
    return true;
}

/* Also gives the layer its place in the cache of its window, after the earlier layers'. */
static bool read_layer(Decoder *d, PyObject *given, Layer *layer) {
    Plan *p = &layer->plan;
    if (!PyArg_Parse(given, "(iiiiiiipppfff)", &p->heads, &p->kv_heads, &p->head_dim, &p->intermediate,
                     &p->window, &p->rope, &p->activation, &p->head_norms, &p->after_attention, &p->after_mlp,
                     &p->scale, &p->cap, &p->gain) ||
        !require(whole_panels(p->intermediate) && whole_panels(p->head_dim) && p->head_dim <= MAX_HEAD_DIM &&
                     counts(p->heads, MOST_HEADS) && p->kv_heads > 0 && p->heads % p->kv_heads == 0 &&
                     below(p->rope, d->sizes.ropes) && 2 * d->ropes[p->rope].count <= p->head_dim &&
                     below(p->activation, GATE_GELU_TANH - GATE_SILU + 1),
                 "the native step does not support this layer"))
        return false;
    for (const Cache *cache = d->caches; cache < d->caches + d->sizes.caches; cache++)
        if (cache->window == p->window) layer->cache = cache;
    for (const Layer *earlier = d->layers; earlier < layer; earlier++)
        if (earlier->cache == layer->cache)
            layer->cache_offset += earlier->plan.kv_heads * head_halves(&earlier->plan);
    return require(
        layer->cache && layer->cache_offset + p->kv_heads * head_halves(p) <= layer->cache->block_stride,
        "a cache does not fit the model");
}

static bool out_of_memory(void) {
    PyErr_SetString(PyExc_MemoryError, "the native step ran out of memory or threads");
    return false;
}

static bool set_up(Session *session, PyObject *args) {
    Decoder *d = &session->decoder;
    Sizes *s = &d->sizes;
    PyObject *weights, *layers, *ropes, *caches;
    const char *layout;
    Py_ssize_t layout_bytes;
    if (!PyArg_ParseTuple(args, "O&(iiff)(iiiii)Oy#O!O!O!", find_kernels, &d->kernels, &s->vocab, &s->hidden,
                          &s->logit_gain, &s->logit_cap, &s->rows, &s->max_seq, &s->max_tokens,
                          &s->max_wanted, &s->threads, &weights, &layout, &layout_bytes, &PyTuple_Type,
                          &layers, &PyTuple_Type, &ropes, &PyTuple_Type, &caches) ||
        !require(whole_panels(s->hidden) && counts(s->vocab, WIDEST) && counts(s->max_seq, LONGEST) &&
                     counts(s->rows, MOST) && counts(s->max_tokens, MOST) && counts(s->max_wanted, MOST) &&
                     counts(s->threads, MOST) && counts(PyTuple_Size(layers), MOST) &&
                     counts(PyTuple_Size(ropes), MOST) && counts(PyTuple_Size(caches), MOST),
                 "the native step does not support these sizes"))
        return false;
    s->layers = PyTuple_Size(layers), s->ropes = PyTuple_Size(ropes), s->caches = PyTuple_Size(caches);
    d->row_blocks = round_up(s->max_seq, BLOCK) / BLOCK;
    d->layers = calloc(s->layers, sizeof(Layer));
    d->ropes = calloc(s->ropes, sizeof(Rope));
    d->caches = calloc(s->caches, sizeof(Cache));
    session->views = calloc(1 + s->ropes + 2 * s->caches, sizeof(Py_buffer));
    session->tokens = calloc(s->rows, sizeof(int32_t));
    if (!d->layers || !d->ropes || !d->caches || !session->views || !session->tokens) return out_of_memory();
    for (int i = 0; i < s->ropes; i++)
        if (!read_rope(session, PyTuple_GetItem(ropes, i), &d->ropes[i])) return false;
    for (int i = 0; i < s->caches; i++)
        if (!read_cache(session, PyTuple_GetItem(caches, i), &d->caches[i])) return false;
    for (int i = 0; i < s->layers; i++)
        if (!read_layer(d, PyTuple_GetItem(layers, i), &d->layers[i])) return false;
    const Py_buffer *view = hold(session, weights, PyBUF_SIMPLE);
    return view &&
           require(layout_bytes == (Py_ssize_t)8 * MAX_PARTS * (4 * s->layers + 1) &&
                       decoder_map(d, view->buf, view->len, (const int32_t *)layout),
                   "the weights do not fit the model") &&
           (decoder_allocate(d) || out_of_memory());
}

static PyObject *open_session(PyObject *module, PyObject *args) {
    Session *session = calloc(1, sizeof(Session));
    if (!session) return PyErr_NoMemory();
    PyObject *capsule = set_up(session, args) ? PyCapsule_New(session, SESSION, drop_capsule) : NULL;
    if (!capsule) free_session(session);
#ifdef __GLIBC__
    /* Before the first step brings the weights in: glibc keeps the 200 MB that a large tokenizer freed. */
    malloc_trim(0);
#endif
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
        for (const Cache *cache = d->caches; ok && cache < d->caches + s->caches; cache++)
            for (int block = first_seen(entry->position, cache->window) / BLOCK;
                 ok && block <= entry->position / BLOCK; block++)
                ok = below(cache->table[entry->row * d->row_blocks + block], cache->blocks);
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
    {"widen", widen, METH_VARARGS, NULL},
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
                   PyModule_AddIntMacro(module, MAX_PARTS) || PyModule_AddIntMacro(module, MAP_NORESERVE) ||
                   add_linear(module) || add_context(module)))
        Py_CLEAR(module);
    return module;
}
