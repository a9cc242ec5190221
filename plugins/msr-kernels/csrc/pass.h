/* What the parts of a pass share. forward.c runs them in order. */
#pragma once

#include "decoder.h"

typedef struct {
    Decoder *decoder;
    const Inputs *inputs;
    int tokens; /* those that are still in it */
    const Layer *layer;
} Pass;

static const Norm NO_NORM;

static inline const Entry *entry_of(const Pass *pass, int token) {
    return pass->inputs->entries + pass->decoder->origins[token];
}

static inline float *projected_of(const Pass *pass, int token) {
    return pass->decoder->projected + (size_t)token * pass->layer->into.outputs;
}

static inline float *mixed_of(const Pass *pass, int token) {
    return pass->decoder->mixed + (size_t)token * pass->layer->out.inputs;
}

/* Gives where the result is: `out`, or `x` itself if there is no norm. */
static inline float *normed(const Decoder *d, float *x, Norm norm, int count, float *out) {
    if (!norm.weight) return x;
    d->kernels->norm(x, norm.weight, norm.eps, count, out);
    return out;
}

/* project.c */

/* Products of matrices of one shape, each with a run of the lines. The runs are the decoder's. */
typedef struct {
    float *input;
    Norm norm;
    Epilogue epilogue;
    float *y;
    int y_stride;
    Gate gate;
    int rows, runs;
    const int32_t *lines; /* [rows][copies]: the lines that each row of the input makes; NULL for its own */
    int copies;
} Projection;

/* For work that is small for each token. */
void each_token(const Decoder *decoder, Task task, const void *job, int tokens);
void project_runs(Decoder *decoder, const Projection *projection);
/* One matrix's product with each token of the pass. It sets the fields from `rows` on. */
void project(const Pass *pass, const Matrix *matrix, Projection projection);

/* attend.c: from `projected` to the cache, and then from both to `mixed`. */
void find_turns(const Pass *pass);
void cache_tokens(const Pass *pass);
void attend_tokens(const Pass *pass);

/* carry.c: from `projected` and the states to `mixed` and new states. */
void carry_states(const Pass *pass);

/* experts.c: from the stream, and any shared expert's result in `update`, to their sum in `update`. */
void mix_experts(const Pass *pass);
