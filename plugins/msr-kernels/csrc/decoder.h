/* A model, its cache and its samplers: everything that a step touches. */
#pragma once

#include "kernels.h"
#include "pool.h"

enum { MAX_HEAD_DIM = 512, MAX_AXES = 4, NONE = -1 };

typedef struct {
    int vocab, hidden;
    float logit_gain, logit_cap; /* a cap of 0 is none */
    int rows, max_seq, max_tokens, max_wanted, threads;
    int layers, ropes, caches;
} Sizes;

/* The plans say what a layer is, apart from its weights. That of a part which it lacks starts with 0. */
typedef struct {
    int32_t heads, kv_heads, head_dim, window; /* a window or a cap of 0 is none */
    int32_t rope;                              /* which of the decoder's */
    int32_t shares;                            /* the layer whose cache it reads, or NONE */
    int32_t gated, values_are_keys, sees_ahead;
    float scale, cap;
} AttentionPlan;

/* A convolution between two gates or, with heads, before a delta rule. */
typedef struct {
    int32_t channels, taps;
    int32_t key_heads, key_dim, value_heads, value_dim, tiled;
} StatePlan;

typedef struct {
    int32_t width;
    Gate gate;
} MlpPlan;

typedef struct {
    int32_t experts, chosen, normalise;
    int32_t gates_shared; /* whether the router has one more row, for the shared expert */
    int32_t format;       /* of the router */
} MixturePlan;

typedef struct {
    AttentionPlan attention;
    StatePlan state;
    MlpPlan mlp; /* beside a mixture, its shared expert */
    MixturePlan mixture;
    MlpPlan expert, input_gate;
    float gain, stream_gain;
} Plan;

/* `weight` is NULL where there is no norm. */
typedef struct {
    const float *weight;
    float eps;
} Norm;

/* Dimension i of a head turns with dimension i + count. Those from 2 * count on stay as they are. */
typedef struct {
    const float *frequencies;
    const uint8_t *axes; /* that of each frequency */
    int count;
    float gain;
    float *turns; /* for each entry of the pass: cosines, then sines */
} Rope;

/* The keys and values of the layers that have one window. */
typedef struct {
    Half *data;           /* [blocks][each layer's key-value heads][keys, then values] */
    const int32_t *table; /* [rows][row_blocks]: where each block of a row lies */
    int window, blocks;
    size_t block_stride;
} Cache;

/* A slot has one request's state in every layer that keeps one. */
typedef struct {
    float *data;
    int slots;
    size_t stride;
} States;

typedef struct {
    Matrix gate_up, down;
} Mlp;

typedef struct {
    Norm router_norm, experts_norm, after_experts, after_shared;
    const void *router;        /* in whole runs of SCORED rows */
    const float *bias, *gains; /* either may be NULL */
    Mlp *experts;
} Mixture;

typedef struct {
    Plan plan;
    Norm first_norm, after_first;
    Matrix into, out; /* before and after its attention, or what stands in its place */
    Norm q_norm, k_norm, v_norm, result_norm;
    const float *sinks, *taps, *tap_bias, *decay, *step_bias;
    Norm mlp_norm, after_mlp, after_input;
    Mlp mlp, input_gate;
    Mixture mixture;
    const Cache *cache;
    size_t offset; /* of its first head within a block, or of its state within a slot */
} Layer;

/* What gives each layer an input of its own, beside a table that the caller reads. */
typedef struct {
    int width; /* for each layer, or 0 */
    float product_gain, gain;
    Matrix product;
    Norm norm;
} LayerInputs;

/* The halves that one key-value head takes in a block. */
static inline size_t head_halves(const AttentionPlan *p) { return (size_t)2 * BLOCK * p->head_dim; }

/* The floats of a state: the convolution's last inputs, and then the heads' matrices. */
static inline size_t recent_floats(const StatePlan *p) { return (size_t)p->channels * (p->taps - 1); }
static inline size_t state_floats(const StatePlan *p) {
    return recent_floats(p) + (size_t)p->value_heads * p->key_dim * p->value_dim;
}

static inline int router_rows(const MixturePlan *p) { return round_up(p->experts + p->gates_shared, SCORED); }

/* The first position that a token sees. */
static inline int first_seen(int position, int window) {
    return window && position >= window ? position - window + 1 : 0;
}

enum { SEEN = 1, ENDS = 2 };

typedef struct {
    float temperature, top_p, penalty, presence, frequency;
    int top_k;
    long long min_tokens, count;
    unsigned long long seed;
    uint8_t *marks;    /* SEEN and ENDS, for each token of the vocabulary */
    uint32_t *drawn;   /* how often the reply holds each token, kept only under a penalty that needs it */
    uint32_t *allowed; /* a bit for each token */
    bool masked;       /* whether `allowed` holds for the next draw */
} Sampler;

static inline bool counts_draws(const Sampler *sampler) { return sampler->presence || sampler->frequency; }
static inline size_t mask_words(int vocab) { return ((size_t)vocab + 31) / 32; }

/* One token of a pass. Those of one row follow each other. */
typedef struct {
    int32_t row, position, wanted;
    int32_t last_seen;       /* in a layer that sees ahead */
    int32_t source, target;  /* the slots of the state before it, NONE for zeros, and after it */
    int32_t turns[MAX_AXES]; /* its rotary position */
} Entry;

typedef struct {
    const Entry *entries;
    int count, levels;
    const float *embeds; /* [count][levels][hidden]: level n is added to the stream after n layers */
    const float *listed; /* [count][layers][width]: the lines of the table of LayerInputs */
} Inputs;

/* Lines of a product's input that meet one matrix. */
typedef struct {
    const Matrix *matrix;
    int first, count;
} Run;

/* A token to be drawn from a line of the last pass's logits, by a row's sampler. */
typedef struct {
    int32_t line, row;
} Choice;

typedef struct {
    Sizes sizes;
    const Kernels *kernels;
    Pool *pool;
    Layer *layers;
    Rope *ropes;
    Cache *caches;
    States states;
    LayerInputs layer_inputs;
    Norm final_norm;
    Matrix head;
    size_t row_blocks;
    Sampler *samplers;
    uint8_t *marks;
    uint32_t *drawn, *allowed;
    char *workspace; /* holds all that follows */
    /* Activations, a row for each token. */
    float *residual, *update, *own_inputs, *projected, *mixed, *routes, *logits;
    int32_t *origins; /* each token's entry */
    int32_t *starts;  /* where each request's tokens start */
    /* A line for each token or, in a mixture, for each pair of a token and an expert. */
    float *inner, *results, *shares, *x_scale;
    int16_t *x;
    Group *groups;
    int32_t *chosen, *lines, *run_of;
    int32_t *expert_lines; /* for each expert */
    Run *runs;
    int logits_stride;
    char *scratch; /* for each thread */
    size_t scratch_size;
} Decoder;

/* Points a decoder whose layers have their plans at the weights, and tells whether those and the layout fit.
 * For each norm, vector or bias the layout says whether it is there, and for each matrix it has MAX_PARTS
 * pairs of an encoding and a count of tiles. A layer's experts all have the layout of the first. */
bool decoder_map(Decoder *decoder, const char *weights, size_t bytes, const int32_t *layout, size_t count);
/* For a decoder that is mapped, and has its ropes. */
bool decoder_allocate(Decoder *decoder);
void decoder_free(Decoder *decoder);

/* Leaves a row of `logits` for each wanted entry. */
void decoder_forward(Decoder *decoder, const Inputs *inputs);
/* Turns lines of those logits into tokens, and spoils them. */
void decoder_sample(Decoder *decoder, const Choice *choices, int count, int32_t *tokens);

static inline void *scratch_of(const Decoder *decoder, int thread) {
    return decoder->scratch + thread * decoder->scratch_size;
}
