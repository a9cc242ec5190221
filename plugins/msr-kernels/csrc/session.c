/* The step's part of the Python module. It checks every index, so that no call can stray. */
#include "session.h"

#include <stdlib.h>
#include <string.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

static const char SESSION[] = "msr_kernels.Session";

static int find_session(PyObject *capsule, void *found) {
    return (*(Session **)found = PyCapsule_GetPointer(capsule, SESSION)) != NULL;
}

static void free_session(Session *session) {
    decoder_free(&session->decoder);
    for (int view = 0; view < session->held; view++) PyBuffer_Release(&session->views[view]);
    free(session->views);
    free(session->tokens);
    free(session);
}

static void drop_capsule(PyObject *capsule) { free_session(PyCapsule_GetPointer(capsule, SESSION)); }

static PyObject *open_session(PyObject *module, PyObject *args) {
    Session *session = calloc(1, sizeof(Session));
    if (!session) return PyErr_NoMemory();
    PyObject *capsule = session_set_up(session, args) ? PyCapsule_New(session, SESSION, drop_capsule) : NULL;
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

static bool entry_fits(const Decoder *d, const Entry *entry) {
    const Sizes *s = &d->sizes;
    bool ok = below(entry->row, s->rows) && below(entry->last_seen, s->max_seq) &&
              below(entry->position, entry->last_seen + 1);
    for (const Cache *cache = d->caches; ok && cache < d->caches + s->caches; cache++)
        for (int block = first_seen(entry->position, cache->window) / BLOCK;
             ok && block <= entry->last_seen / BLOCK; block++)
            ok = below(cache->table[entry->row * d->row_blocks + block], cache->blocks);
    int slots = d->states.slots;
    return ok && (!slots ||
                  (below(entry->target, slots) && (entry->source == NONE || below(entry->source, slots))));
}

/* Gives the number of wanted entries, or NONE. */
static int check_inputs(const Decoder *d, const Inputs *in, size_t embeds_bytes, size_t listed_bytes) {
    const Sizes *s = &d->sizes;
    size_t each = sizeof(float) * in->count;
    int wanted = 0;
    if (!require(in->count <= s->max_tokens, "a pass has too many tokens") ||
        !require(counts(in->levels, s->layers + 1) && embeds_bytes == each * in->levels * s->hidden &&
                     listed_bytes == each * s->layers * d->layer_inputs.width,
                 "the embeddings do not fit the entries"))
        return NONE;
    for (const Entry *entry = in->entries; entry < in->entries + in->count; entry++) {
        wanted += entry->wanted != 0;
        if (!require(wanted <= s->max_wanted && entry_fits(d, entry),
                     "a row, position, block or slot is out of range"))
            return NONE;
    }
    return wanted;
}

/* One call for a whole step, because each return to Python may have to wait for the GIL. */
static PyObject *step(PyObject *module, PyObject *args) {
    Session *session;
    Inputs inputs;
    const char *chosen;
    Py_ssize_t entries_bytes, embeds_bytes, listed_bytes, chosen_bytes;
    if (!PyArg_ParseTuple(args, "O&y#iy#y#y#", find_session, &session, &inputs.entries, &entries_bytes,
                          &inputs.levels, &inputs.embeds, &embeds_bytes, &inputs.listed, &listed_bytes,
                          &chosen, &chosen_bytes))
        return NULL;
    Decoder *d = &session->decoder;
    Py_ssize_t count = entries_bytes / sizeof(Entry), draws = chosen_bytes / sizeof(Choice);
    inputs.count = count <= MOST ? count : MOST + 1;
    int lines = count ? check_inputs(d, &inputs, embeds_bytes, listed_bytes) : session->lines;
    if (lines < 0) return NULL;
    const Choice *choices = (const Choice *)chosen;
    for (Py_ssize_t i = 0; i < draws; i++)
        if (!require(
                i < d->sizes.rows && below(choices[i].line, lines) && below(choices[i].row, d->sizes.rows),
                "a draw is out of range"))
            return NULL;
    session->lines = lines;
    Py_BEGIN_ALLOW_THREADS
    if (count) decoder_forward(d, &inputs);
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
    {"open", open_session, METH_VARARGS, NULL}, {"begin", begin, METH_VARARGS, NULL},
    {"allow", allow, METH_VARARGS, NULL},       {"step", step, METH_VARARGS, NULL},
    {"logits", logits, METH_VARARGS, NULL},     {NULL, NULL, 0, NULL},
};

int add_session(PyObject *module) { return PyModule_AddFunctions(module, METHODS); }
