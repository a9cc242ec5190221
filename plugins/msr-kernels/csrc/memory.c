/* Where a decoder's weights lie, and the memory that it works in. */
#include <stdlib.h>

#include "decoder.h"

typedef struct {
    const char *weights;
    const float *end;
    const int32_t *layout;
    bool fits;
} Cursor;

static const void *take(Cursor *cursor, size_t bytes) {
    const char *start = cursor->weights;
    cursor->weights += bytes;
    return start;
}

static const float *take_floats(Cursor *cursor, int count) { return take(cursor, count * sizeof(float)); }

static Matrix take_matrix(Cursor *cursor, int outputs, int inputs) {
    int padded = round_up(outputs, TILE), tiles_left = padded / TILE;
    Matrix matrix = {.outputs = outputs, .inputs = inputs};
    const int32_t *parts = cursor->layout;
    matrix.scale = take_floats(cursor, parts[0] == INT8 ? padded : 0);
    matrix.bias = take_floats(cursor, padded);
    cursor->layout += 2 * MAX_PARTS;
    for (int i = 0; i < MAX_PARTS && tiles_left; i++) {
        int encoding = parts[2 * i], tiles = parts[2 * i + 1];
        if (encoding < 0 || encoding >= ENCODINGS || (encoding == INT8) != (parts[0] == INT8)) break;
        if (tiles < 1 || tiles > tiles_left || !row_bytes(encoding, inputs)) break;
        matrix.parts[i] = (Part){take(cursor, row_bytes(encoding, inputs) * tiles * TILE), encoding, tiles};
        tiles_left -= tiles;
    }
    if (tiles_left) cursor->fits = false;
    return matrix;
}

/* Its epsilon has a panel to itself, which keeps what follows aligned. */
static Norm take_norm(Cursor *cursor, int count, bool present) {
    if (!present) return (Norm){0};
    const float *eps = take_floats(cursor, PANEL), *weight = take_floats(cursor, count);
    return (Norm){weight, weight + count <= cursor->end ? *eps : 0};
}

/* The order is that of a step, and of `pack` in msr-llm's native/weights.py. */
bool decoder_map(Decoder *d, const char *weights, size_t bytes, const int32_t *layout) {
    const Sizes *s = &d->sizes;
    Cursor cursor = {weights, (const float *)(weights + bytes), layout, true};
    for (Layer *layer = d->layers; layer < d->layers + s->layers; layer++) {
        const Plan *p = &layer->plan;
        layer->attention_norm = take_norm(&cursor, s->hidden, true);
        layer->qkv = take_matrix(&cursor, (p->heads + 2 * p->kv_heads) * p->head_dim, s->hidden);
        layer->q_norm = take_norm(&cursor, p->head_dim, p->head_norms);
        layer->k_norm = take_norm(&cursor, p->head_dim, p->head_norms);
        layer->out = take_matrix(&cursor, s->hidden, p->heads * p->head_dim);
        layer->after_attention = take_norm(&cursor, s->hidden, p->after_attention);
        layer->mlp_norm = take_norm(&cursor, s->hidden, true);
        layer->gate_up = take_matrix(&cursor, 2 * p->intermediate, s->hidden);
        layer->down = take_matrix(&cursor, s->hidden, p->intermediate);
        layer->after_mlp = take_norm(&cursor, s->hidden, p->after_mlp);
    }
    d->final_norm = take_norm(&cursor, s->hidden, true);
    d->head = take_matrix(&cursor, s->vocab, s->hidden);
    return cursor.fits && cursor.weights == weights + bytes;
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static void *allocate(size_t bytes, bool *ok) {
    void *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
    if (!memory) *ok = false;
    return memory;
}

bool decoder_allocate(Decoder *d) {
    const Sizes *s = &d->sizes;
    size_t tokens = s->max_tokens, queries = 0, qkv = 0, inner = 0, turns = 0;
    for (const Layer *layer = d->layers; layer < d->layers + s->layers; layer++) {
        queries = larger(queries, layer->out.inputs);
        qkv = larger(qkv, layer->qkv.outputs);
        inner = larger(inner, layer->down.inputs);
    }
    for (int rope = 0; rope < s->ropes; rope++) turns += 2 * d->ropes[rope].count;
    bool ok = true;
    d->logits_stride = round_up(s->vocab, TILE);
    d->scratch_size = 4 * larger(larger(s->hidden, d->logits_stride), HEADS_AT_ONCE * d->row_blocks * BLOCK);
    d->scratch = allocate(s->threads * d->scratch_size, &ok);
    d->residual = allocate(tokens * s->hidden * sizeof(float), &ok);
    d->update = allocate(tokens * s->hidden * sizeof(float), &ok);
    d->turns = allocate(tokens * (turns + 1) * sizeof(float), &ok);
    d->qkv = allocate(tokens * qkv * sizeof(float), &ok);
    d->attended = allocate(tokens * queries * sizeof(float), &ok);
    d->inner = allocate(tokens * inner * sizeof(float), &ok);
    d->logits = allocate((size_t)s->max_wanted * d->logits_stride * sizeof(float), &ok);
    d->x_scale = allocate(tokens * sizeof(float), &ok);
    size_t widest = larger(larger(s->hidden, inner), queries);
    d->x = allocate(tokens * widest * sizeof(int16_t), &ok);
    d->groups = allocate(tokens * (widest / GROUP + 1) * sizeof(Group), &ok);
    d->samplers = calloc(s->rows, sizeof(Sampler));
    d->marks = calloc(s->rows, s->vocab);
    d->drawn = calloc(s->rows, s->vocab * sizeof(uint32_t));
    d->allowed = calloc(s->rows, mask_words(s->vocab) * sizeof(uint32_t));
    if (!ok || !d->samplers || !d->marks || !d->drawn || !d->allowed) return false;
    for (size_t row = 0; row < (size_t)s->rows; row++)
        d->samplers[row] = (Sampler){.penalty = 1,
                                     .marks = d->marks + row * s->vocab,
                                     .drawn = d->drawn + row * s->vocab,
                                     .allowed = d->allowed + row * mask_words(s->vocab)};
    for (size_t rope = 0, used = 0; rope < (size_t)s->ropes; used += tokens * 2 * d->ropes[rope++].count)
        d->ropes[rope].turns = d->turns + used;
    d->pool = pool_open(s->threads);
    return d->pool != NULL;
}

void decoder_free(Decoder *d) {
    if (d->pool) pool_close(d->pool);
    void *owned[] = {d->layers, d->ropes,  d->caches,   d->scratch, d->residual, d->update,
                     d->turns,  d->qkv,    d->attended, d->inner,   d->logits,   d->x_scale,
                     d->x,      d->groups, d->samplers, d->marks,   d->drawn,    d->allowed};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
}
