/* The memory that a decoder works in. */
#include <stdlib.h>

#include "decoder.h"

/* What one token takes at most in any layer. In a mixture it has a line for each expert that it chooses. */
typedef struct {
    size_t projected, mixed, routes, lines, inner, results, rounded;
    size_t line; /* the widest input of a product */
} Widths;

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }
static void reach(size_t *width, size_t wanted) { *width = larger(*width, wanted); }

static Widths widths_of(const Decoder *d) {
    size_t hidden = d->sizes.hidden;
    Widths w = {.lines = 1};
    for (const Layer *layer = d->layers; layer < d->layers + d->sizes.layers; layer++) {
        const Plan *p = &layer->plan;
        reach(&w.projected, layer->into.outputs);
        reach(&w.mixed, larger(hidden, layer->out.inputs));
        reach(&w.inner, larger(p->mlp.width, p->input_gate.width));
        reach(&w.line, larger(w.mixed, larger(p->mlp.width, p->input_gate.width)));
        if (!p->mixture.experts) continue;
        size_t chosen = p->mixture.chosen;
        reach(&w.routes, router_rows(&p->mixture));
        reach(&w.lines, chosen);
        reach(&w.inner, chosen * p->expert.width);
        reach(&w.results, chosen * hidden);
        reach(&w.line, p->expert.width);
    }
    w.rounded = larger(w.line, larger(w.inner, w.results));
    return w;
}

/* Gives the size of the workspace. Until there is one, the places that it sets mean nothing. */
static size_t share_out(Decoder *d, const Widths *w) {
    const Sizes *s = &d->sizes;
    size_t tokens = s->max_tokens, lines = tokens * w->lines, used = 0;
#define PLACE(name, count) \
    (name = (void *)((uintptr_t)d->workspace + used), used = (used + (count) * sizeof *name + 63) / 64 * 64)
    PLACE(d->scratch, s->threads * d->scratch_size);
    PLACE(d->origins, tokens);
    PLACE(d->starts, tokens + 1);
    PLACE(d->expert_lines, w->routes);
    PLACE(d->runs, lines);
    PLACE(d->chosen, lines);
    PLACE(d->lines, lines);
    PLACE(d->run_of, lines);
    PLACE(d->shares, lines);
    PLACE(d->x_scale, lines);
    PLACE(d->residual, tokens * s->hidden);
    PLACE(d->update, tokens * s->hidden);
    PLACE(d->own_inputs, tokens * s->layers * d->layer_inputs.width);
    PLACE(d->projected, tokens * w->projected);
    PLACE(d->mixed, tokens * w->mixed);
    PLACE(d->routes, tokens * w->routes);
    PLACE(d->inner, tokens * w->inner);
    PLACE(d->results, tokens * w->results);
    PLACE(d->x, tokens * w->rounded);
    PLACE(d->groups, tokens * (w->rounded / GROUP));
    PLACE(d->logits, (size_t)s->max_wanted * d->logits_stride);
    for (Rope *rope = d->ropes; rope < d->ropes + s->ropes; rope++)
        PLACE(rope->turns, tokens * 2 * rope->count);
    return used;
}

bool decoder_allocate(Decoder *d) {
    const Sizes *s = &d->sizes;
    Widths widths = widths_of(d);
    d->logits_stride = round_up(s->vocab, TILE);
    /* A line, candidates to draw from, or some heads' scores. */
    d->scratch_size =
        4 * larger(larger(widths.line, d->logits_stride), HEADS_AT_ONCE * d->row_blocks * BLOCK);
    d->workspace = aligned_alloc(64, share_out(d, &widths));
    d->samplers = calloc(s->rows, sizeof(Sampler));
    d->marks = calloc(s->rows, s->vocab);
    d->drawn = calloc(s->rows, s->vocab * sizeof(uint32_t));
    d->allowed = calloc(s->rows, mask_words(s->vocab) * sizeof(uint32_t));
    if (!d->workspace || !d->samplers || !d->marks || !d->drawn || !d->allowed) return false;
    share_out(d, &widths);
    for (size_t row = 0; row < (size_t)s->rows; row++)
        d->samplers[row] = (Sampler){.penalty = 1,
                                     .marks = d->marks + row * s->vocab,
                                     .drawn = d->drawn + row * s->vocab,
                                     .allowed = d->allowed + row * mask_words(s->vocab)};
    d->pool = pool_open(s->threads);
    return d->pool != NULL;
}

void decoder_free(Decoder *d) {
    if (d->pool) pool_close(d->pool);
    for (int layer = 0; d->layers && layer < d->sizes.layers; layer++) free(d->layers[layer].mixture.experts);
    void *owned[] = {d->layers,   d->ropes, d->caches, d->workspace,
                     d->samplers, d->marks, d->drawn,  d->allowed};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
}
