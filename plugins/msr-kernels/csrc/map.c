/* Where a decoder's weights lie. The order is that of a step, and of msr-llm's native/plan.py. */
#include "decoder.h"

typedef struct {
    const char *weights, *end;
    const int32_t *layout, *layout_end;
    bool fits;
} Cursor;

static int next(Cursor *cursor) {
    if (cursor->layout < cursor->layout_end) return *cursor->layout++;
    cursor->fits = false;
    return 0;
}

/* Everything starts on a cache line. */
static const void *take(Cursor *cursor, size_t bytes) {
    const char *start = cursor->weights;
    bytes += -bytes % 64;
    if (bytes > (size_t)(cursor->end - start))
        cursor->fits = false;
    else
        cursor->weights += bytes;
    return start;
}

static const void *take_any(Cursor *cursor, size_t bytes) {
    return next(cursor) ? take(cursor, bytes) : NULL;
}
static const float *take_floats(Cursor *cursor, size_t count) {
    return take_any(cursor, count * sizeof(float));
}

static const void *needed(Cursor *cursor, const void *taken) {
    if (!taken) cursor->fits = false;
    return taken;
}

/* Its epsilon follows its weights. */
static Norm take_norm(Cursor *cursor, int count) {
    const float *weight = take_floats(cursor, count + 1);
    return (Norm){weight, weight && cursor->fits ? weight[count] : 0};
}

static Matrix take_matrix(Cursor *cursor, int outputs, int inputs) {
    int padded = round_up(outputs, TILE), tiles_left = padded / TILE;
    Matrix matrix = {.outputs = outputs, .inputs = inputs};
    matrix.bias = take_floats(cursor, padded);
    matrix.scale = take_floats(cursor, padded);
    for (int i = 0; i < MAX_PARTS; i++) {
        int encoding = next(cursor), tiles = next(cursor);
        if (!tiles_left) continue;
        if (encoding < 0 || encoding >= ENCODINGS || (encoding == INT8) != (matrix.scale != NULL)) break;
        if (tiles < 1 || tiles > tiles_left || !row_bytes(encoding, inputs)) break;
        matrix.parts[i] = (Part){take(cursor, row_bytes(encoding, inputs) * tiles * TILE), encoding, tiles};
        tiles_left -= tiles;
    }
    if (tiles_left) cursor->fits = false;
    return matrix;
}

static void take_mlp(Cursor *cursor, Mlp *mlp, int hidden, int outputs, int width) {
    mlp->gate_up = take_matrix(cursor, outputs, hidden);
    mlp->down = take_matrix(cursor, hidden, width);
}

static void take_attention(Cursor *cursor, Layer *layer, int hidden) {
    const AttentionPlan *p = &layer->plan.attention;
    int remembered = p->shares != NONE ? 0 : p->kv_heads * (p->values_are_keys ? 1 : 2);
    layer->into = take_matrix(cursor, (p->heads * (1 + p->gated) + remembered) * p->head_dim, hidden);
    layer->q_norm = take_norm(cursor, p->head_dim);
    layer->k_norm = take_norm(cursor, p->head_dim);
    layer->v_norm = take_norm(cursor, p->head_dim);
    layer->sinks = take_floats(cursor, p->heads);
    layer->out = take_matrix(cursor, hidden, p->heads * p->head_dim);
}

static void take_state(Cursor *cursor, Layer *layer, int hidden) {
    const StatePlan *p = &layer->plan.state;
    int results = p->value_heads ? p->value_heads * p->value_dim : p->channels;
    int outputs = p->value_heads ? p->channels + results + 2 * p->value_heads : 3 * p->channels;
    layer->into = take_matrix(cursor, round_up(outputs, PANEL), hidden);
    layer->taps = needed(cursor, take_floats(cursor, (size_t)p->taps * p->channels));
    if (p->value_heads) {
        layer->decay = needed(cursor, take_floats(cursor, p->value_heads));
        layer->step_bias = needed(cursor, take_floats(cursor, p->value_heads));
        layer->result_norm = take_norm(cursor, p->value_dim);
    } else {
        layer->tap_bias = take_floats(cursor, p->channels);
    }
    layer->out = take_matrix(cursor, hidden, results);
}

static void take_mixture(Cursor *cursor, Mixture *mixture, const Plan *plan, int hidden) {
    const MixturePlan *p = &plan->mixture;
    mixture->router_norm = take_norm(cursor, hidden);
    needed(cursor, mixture->router_norm.weight);
    mixture->router =
        needed(cursor, take_any(cursor, (size_t)router_rows(p) * hidden * (p->format == FP32 ? 4 : 2)));
    mixture->bias = take_floats(cursor, p->experts);
    mixture->gains = take_floats(cursor, p->experts);
    mixture->experts_norm = take_norm(cursor, hidden);
    const int32_t *layout = cursor->layout;
    for (int expert = 0; expert < p->experts; expert++) {
        cursor->layout = layout;
        take_mlp(cursor, &mixture->experts[expert], hidden, 2 * plan->expert.width, plan->expert.width);
    }
    mixture->after_experts = take_norm(cursor, hidden);
    mixture->after_shared = take_norm(cursor, hidden);
}

static void take_layer(Cursor *cursor, Layer *layer, int hidden) {
    const Plan *p = &layer->plan;
    layer->first_norm = take_norm(cursor, hidden);
    if (p->attention.heads)
        take_attention(cursor, layer, hidden);
    else
        take_state(cursor, layer, hidden);
    layer->after_first = take_norm(cursor, hidden);
    if (p->mlp.width) {
        layer->mlp_norm = take_norm(cursor, hidden);
        take_mlp(cursor, &layer->mlp, hidden, 2 * p->mlp.width, p->mlp.width);
    }
    if (p->mixture.experts) take_mixture(cursor, &layer->mixture, p, hidden);
    layer->after_mlp = take_norm(cursor, hidden);
    if (p->input_gate.width) {
        take_mlp(cursor, &layer->input_gate, hidden, p->input_gate.width, p->input_gate.width);
        layer->after_input = take_norm(cursor, hidden);
    }
}

bool decoder_map(Decoder *d, const char *weights, size_t bytes, const int32_t *layout, size_t count) {
    const Sizes *s = &d->sizes;
    Cursor cursor = {weights, weights + bytes, layout, layout + count, true};
    LayerInputs *own = &d->layer_inputs;
    if (own->width) {
        own->product = take_matrix(&cursor, s->layers * own->width, s->hidden);
        own->norm = take_norm(&cursor, own->width);
    }
    for (Layer *layer = d->layers; layer < d->layers + s->layers; layer++)
        take_layer(&cursor, layer, s->hidden);
    d->final_norm = take_norm(&cursor, s->hidden);
    d->head = take_matrix(&cursor, s->vocab, s->hidden);
    return cursor.fits && cursor.weights == cursor.end && cursor.layout == cursor.layout_end;
}
