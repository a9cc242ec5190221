/* Reads a model's plan from Python. It checks every size, so that no step can stray. */
#include "session.h"

#include <stdlib.h>

enum { MAX_TAPS = 64, MOST_CHOSEN = 1 << 10 };

/* An object's memory, which stays where it is for as long as the session lasts. */
static const Py_buffer *hold(Session *session, PyObject *object, int flags) {
    Py_buffer *view = &session->views[session->held];
    if (PyObject_GetBuffer(object, view, flags)) return NULL;
    session->held++;
    return view;
}

static bool out_of_memory(void) {
    PyErr_SetString(PyExc_MemoryError, "the native step ran out of memory or threads");
    return false;
}

static bool read_rope(Session *session, PyObject *given, Rope *rope) {
    PyObject *numbers, *bytes;
    const Py_buffer *frequencies, *axes;
    if (!PyArg_Parse(given, "(OOf)", &numbers, &bytes, &rope->gain) ||
        !(frequencies = hold(session, numbers, PyBUF_SIMPLE)) || !(axes = hold(session, bytes, PyBUF_SIMPLE)))
        return false;
    rope->frequencies = frequencies->buf;
    rope->axes = axes->buf;
    rope->count = axes->len;
    bool ok = axes->len <= MAX_HEAD_DIM / 2 && frequencies->len == 4 * axes->len;
    for (int i = 0; ok && i < rope->count; i++) ok = rope->axes[i] < MAX_AXES;
    return require(ok, "a rope does not fit a head");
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

static bool read_states(Session *session, PyObject *memory) {
    States *states = &session->decoder.states;
    const Py_buffer *data = hold(session, memory, PyBUF_WRITABLE);
    if (!data || !require(states->slots >= 0, "the states do not fit the model")) return false;
    states->data = data->buf;
    states->stride = states->slots ? data->len / sizeof(float) / states->slots : 0;
    return true;
}

static bool head_fits(int width) { return whole_panels(width) && width <= MAX_HEAD_DIM; }

static bool groups_fit(int heads, int groups) {
    return counts(heads, MOST_HEADS) && groups > 0 && heads % groups == 0;
}

static bool attention_fits(const Decoder *d, const AttentionPlan *p, int index) {
    if (!head_fits(p->head_dim) || !groups_fit(p->heads, p->kv_heads) || !below(p->rope, d->sizes.ropes) ||
        2 * d->ropes[p->rope].count > p->head_dim)
        return false;
    if (!below(p->shares, index)) return p->shares == NONE;
    const AttentionPlan *owner = &d->layers[p->shares].plan.attention;
    return owner->heads && owner->kv_heads == p->kv_heads && owner->head_dim == p->head_dim &&
           owner->window == p->window;
}

static bool state_fits(const StatePlan *p) {
    if (!whole_panels(p->channels) || !counts(p->taps, MAX_TAPS)) return false;
    return !p->value_heads ||
           (head_fits(p->key_dim) && head_fits(p->value_dim) && groups_fit(p->value_heads, p->key_heads) &&
            p->channels == 2 * p->key_heads * p->key_dim + p->value_heads * p->value_dim);
}

static bool mlp_fits(const MlpPlan *p) {
    return whole_panels(p->width) && below(p->gate.activation, ACTIVATIONS);
}

static bool mixture_fits(const MixturePlan *p) {
    return counts(p->experts, MOST) && counts(p->chosen, least(p->experts, MOST_CHOSEN)) &&
           (p->format == FP32 || p->format == BF16);
}

static bool plan_fits(const Decoder *d, const Plan *p, int index) {
    bool first_half = p->attention.heads ? !p->state.channels && attention_fits(d, &p->attention, index)
                                         : state_fits(&p->state);
    bool second_half = p->mixture.experts ? mixture_fits(&p->mixture) && mlp_fits(&p->expert) &&
                                                (!p->mlp.width || mlp_fits(&p->mlp))
                                          : mlp_fits(&p->mlp);
    return first_half && second_half &&
           (!p->input_gate.width ||
            (mlp_fits(&p->input_gate) && p->input_gate.width == d->layer_inputs.width));
}

/* Gives the layer its place in the cache of its window, or in a slot, after the earlier layers'. */
static bool find_place(Decoder *d, Layer *layer) {
    const AttentionPlan *p = &layer->plan.attention;
    if (!p->heads) {
        for (const Layer *earlier = d->layers; earlier < layer; earlier++)
            if (!earlier->cache) layer->offset += state_floats(&earlier->plan.state);
        return d->states.slots && layer->offset + state_floats(&layer->plan.state) <= d->states.stride;
    }
    if (p->shares != NONE) {
        layer->cache = d->layers[p->shares].cache;
        layer->offset = d->layers[p->shares].offset;
        return true;
    }
    for (const Cache *cache = d->caches; cache < d->caches + d->sizes.caches; cache++)
        if (cache->window == p->window) layer->cache = cache;
    if (!layer->cache) return false;
    for (const Layer *earlier = d->layers; earlier < layer; earlier++)
        if (earlier->cache == layer->cache && earlier->plan.attention.shares == NONE)
            layer->offset += earlier->plan.attention.kv_heads * head_halves(&earlier->plan.attention);
    return layer->offset + p->kv_heads * head_halves(p) <= layer->cache->block_stride;
}

static int read_mlp(PyObject *given, void *found) {
    MlpPlan *p = found;
    return PyArg_Parse(given, "(iiff)", &p->width, &p->gate.activation, &p->gate.slope, &p->gate.limit);
}

static bool read_layer(Decoder *d, PyObject *given, Layer *layer) {
    Plan *p = &layer->plan;
    AttentionPlan *a = &p->attention;
    StatePlan *s = &p->state;
    MixturePlan *m = &p->mixture;
    if (!PyArg_Parse(given, "((iiiiiipppff)(iiiiiip)O&(iippi)O&O&ff)", &a->heads, &a->kv_heads, &a->head_dim,
                     &a->window, &a->rope, &a->shares, &a->gated, &a->values_are_keys, &a->sees_ahead,
                     &a->scale, &a->cap, &s->channels, &s->taps, &s->key_heads, &s->key_dim, &s->value_heads,
                     &s->value_dim, &s->tiled, read_mlp, &p->mlp, &m->experts, &m->chosen, &m->normalise,
                     &m->gates_shared, &m->format, read_mlp, &p->expert, read_mlp, &p->input_gate, &p->gain,
                     &p->stream_gain) ||
        !require(plan_fits(d, p, layer - d->layers), "the native step does not support this layer") ||
        !require(find_place(d, layer), "a cache does not fit the model"))
        return false;
    return !m->experts || (layer->mixture.experts = calloc(m->experts, sizeof(Mlp))) || out_of_memory();
}

static bool sizes_fit(const Sizes *s, int input_width) {
    return whole_panels(s->hidden) && counts(s->vocab, WIDEST) && counts(s->max_seq, LONGEST) &&
           counts(s->rows, MOST) && counts(s->max_tokens, MOST) && counts(s->max_wanted, MOST) &&
           counts(s->threads, MOST) && counts(s->layers, MOST) && below(s->ropes, MOST) &&
           below(s->caches, MOST) && below(input_width, WIDEST / s->layers) && input_width % PANEL == 0;
}

bool session_set_up(Session *session, PyObject *args) {
    Decoder *d = &session->decoder;
    Sizes *s = &d->sizes;
    LayerInputs *own = &d->layer_inputs;
    PyObject *weights, *layers, *ropes, *caches, *states;
    const char *layout;
    Py_ssize_t layout_bytes;
    if (!PyArg_ParseTuple(args, "O&(iiff)(iiiii)Oy#O!(iff)O!O!(iO)", find_kernels, &d->kernels, &s->vocab,
                          &s->hidden, &s->logit_gain, &s->logit_cap, &s->rows, &s->max_seq, &s->max_tokens,
                          &s->max_wanted, &s->threads, &weights, &layout, &layout_bytes, &PyTuple_Type,
                          &layers, &own->width, &own->product_gain, &own->gain, &PyTuple_Type, &ropes,
                          &PyTuple_Type, &caches, &d->states.slots, &states))
        return false;
    s->layers = PyTuple_Size(layers), s->ropes = PyTuple_Size(ropes), s->caches = PyTuple_Size(caches);
    if (!require(sizes_fit(s, own->width), "the native step does not support these sizes")) return false;
    d->row_blocks = round_up(s->max_seq, BLOCK) / BLOCK;
    d->layers = calloc(s->layers, sizeof(Layer));
    /* One more, since a model may have none, and then NULL would not mean a failure. */
    d->ropes = calloc(s->ropes + 1, sizeof(Rope));
    d->caches = calloc(s->caches + 1, sizeof(Cache));
    session->views = calloc(2 * (1 + s->ropes + s->caches), sizeof(Py_buffer));
    session->tokens = calloc(s->rows, sizeof(int32_t));
    if (!d->layers || !d->ropes || !d->caches || !session->views || !session->tokens) return out_of_memory();
    if (!read_states(session, states)) return false;
    for (int i = 0; i < s->ropes; i++)
        if (!read_rope(session, PyTuple_GetItem(ropes, i), &d->ropes[i])) return false;
    for (int i = 0; i < s->caches; i++)
        if (!read_cache(session, PyTuple_GetItem(caches, i), &d->caches[i])) return false;
    for (int i = 0; i < s->layers; i++)
        if (!read_layer(d, PyTuple_GetItem(layers, i), &d->layers[i])) return false;
    const Py_buffer *view = hold(session, weights, PyBUF_SIMPLE);
    return view &&
           require(
               decoder_map(d, view->buf, view->len, (const int32_t *)layout, layout_bytes / sizeof(int32_t)),
               "the weights do not fit the model") &&
           (decoder_allocate(d) || out_of_memory());
}
