/* One pass of any mix of prompt tokens and decoded tokens through the model. */
#include <string.h>

#include "pass.h"

typedef struct {
    const Decoder *decoder;
    Norm norm;
    float gain;
} Update;

static void add_token(const void *job, int token, int thread) {
    const Update *u = job;
    const Decoder *d = u->decoder;
    size_t width = d->sizes.hidden;
    float *update = d->update + token * width;
    d->kernels->add(normed(d, update, u->norm, width, update), u->gain, width, d->residual + token * width);
}

static void add_update(const Pass *pass, Norm norm, float gain) {
    each_token(pass->decoder, add_token, &(Update){pass->decoder, norm, gain}, pass->tokens);
}

/* Ends a part of a layer: adds its last product to the stream, after any norm and a gain. */
static void project_back(const Pass *pass, float *input, const Matrix *matrix, Norm after, float gain) {
    Decoder *d = pass->decoder;
    bool direct = !after.weight && gain == 1;
    project(pass, matrix,
            (Projection){input, NO_NORM, direct ? ADD : STORE, direct ? d->residual : d->update,
                         d->sizes.hidden});
    if (!direct) add_update(pass, after, gain);
}

static void feed_forward(const Pass *pass) {
    Decoder *d = pass->decoder;
    const Layer *layer = pass->layer;
    const Plan *p = &layer->plan;
    if (p->mlp.width)
        project(pass, &layer->mlp.gate_up,
                (Projection){d->residual, layer->mlp_norm, GATE, d->inner, p->mlp.width, p->mlp.gate});
    if (!p->mixture.experts) return project_back(pass, d->inner, &layer->mlp.down, layer->after_mlp, p->gain);
    if (p->mlp.width)
        project(pass, &layer->mlp.down, (Projection){d->inner, NO_NORM, STORE, d->update, d->sizes.hidden});
    mix_experts(pass);
    add_update(pass, layer->after_mlp, p->gain);
}

/* Finishes the token's input for this layer, which only now is known to be needed, and gates it. */
static void gate_input(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const LayerInputs *own = &d->layer_inputs;
    size_t width = own->width,
           at = ((size_t)d->origins[token] * d->sizes.layers + (pass->layer - d->layers)) * width;
    float *input = d->own_inputs + at, *gates = d->inner + token * width;
    d->kernels->scale(input, width, own->product_gain, 0);
    d->kernels->add(pass->inputs->listed + at, 1, width, normed(d, input, own->norm, width, input));
    d->kernels->scale(input, width, own->gain, 0);
    d->kernels->gate(pass->layer->plan.input_gate.gate, gates, input, width, gates);
}

static void add_own_input(const Pass *pass) {
    Decoder *d = pass->decoder;
    const Mlp *part = &pass->layer->input_gate;
    project(pass, &part->gate_up, (Projection){d->residual, NO_NORM, STORE, d->inner, d->layer_inputs.width});
    each_token(d, gate_input, pass, pass->tokens);
    project_back(pass, d->inner, &part->down, pass->layer->after_input, 1);
}

static const float *level_of(const Pass *pass, int token, int level) {
    const Decoder *d = pass->decoder;
    return pass->inputs->embeds +
           ((size_t)d->origins[token] * pass->inputs->levels + level) * d->sizes.hidden;
}

static void end_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    size_t width = d->sizes.hidden;
    int depth = pass->layer - d->layers + 1;
    float *stream = d->residual + token * width;
    d->kernels->scale(stream, width, pass->layer->plan.stream_gain, 0);
    if (depth < pass->inputs->levels) d->kernels->add(level_of(pass, token, depth), 1, width, stream);
}

/* Leaves only the wanted tokens in the pass, with their rows of the stream and of `rows`. */
static void keep_wanted(Pass *pass, float *rows, size_t width) {
    Decoder *d = pass->decoder;
    size_t kept = 0, hidden = d->sizes.hidden;
    for (size_t token = 0; token < (size_t)pass->tokens; token++) {
        if (!entry_of(pass, token)->wanted) continue;
        memmove(rows + kept * width, rows + token * width, width * sizeof(float));
        memmove(d->residual + kept * hidden, d->residual + token * hidden, hidden * sizeof(float));
        d->origins[kept++] = d->origins[token];
    }
    pass->tokens = kept;
}

/* Once the `last` to write them has completed the cache and the states, the rest only leads to logits. */
static void run_layer(Pass *pass, bool last) {
    Decoder *d = pass->decoder;
    const Layer *layer = pass->layer;
    const Plan *p = &layer->plan;
    project(pass, &layer->into,
            (Projection){d->residual, layer->first_norm, STORE, d->projected, layer->into.outputs});
    if (p->attention.heads) {
        cache_tokens(pass);
        if (last) keep_wanted(pass, d->projected, layer->into.outputs);
        attend_tokens(pass);
    } else {
        carry_states(pass);
        if (last) keep_wanted(pass, d->mixed, layer->out.inputs);
    }
    if (!pass->tokens) return;
    project_back(pass, d->mixed, &layer->out, layer->after_first, p->gain);
    feed_forward(pass);
    if (p->input_gate.width) add_own_input(pass);
    if (p->stream_gain != 1 || layer - d->layers + 1 < pass->inputs->levels)
        each_token(d, end_token, pass, pass->tokens);
}

static void scale_logits(const void *job, int line, int thread) {
    const Decoder *d = job;
    d->kernels->scale(d->logits + (size_t)line * d->logits_stride, round_up(d->sizes.vocab, PANEL),
                      d->sizes.logit_gain, d->sizes.logit_cap);
}

void decoder_forward(Decoder *d, const Inputs *inputs) {
    const Sizes *s = &d->sizes;
    const Layer *end = d->layers + s->layers, *last = end - 1;
    const Matrix *own = &d->layer_inputs.product;
    Pass pass = {d, inputs, inputs->count, d->layers};
    while (last->plan.attention.heads && last->plan.attention.shares != NONE) last--;
    for (int token = 0; token < pass.tokens; token++) {
        d->origins[token] = token;
        memcpy(d->residual + (size_t)token * s->hidden, level_of(&pass, token, 0), s->hidden * sizeof(float));
    }
    find_turns(&pass);
    if (own->outputs)
        project(&pass, own, (Projection){d->residual, NO_NORM, STORE, d->own_inputs, own->outputs});
    for (; pass.tokens && pass.layer < end; pass.layer++) run_layer(&pass, pass.layer == last);
    if (!pass.tokens) return;
    project(&pass, &d->head, (Projection){d->residual, d->final_norm, STORE, d->logits, d->logits_stride});
    if (s->logit_gain != 1 || s->logit_cap) pool_run(d->pool, scale_logits, d, pass.tokens);
}
