/* A model, its cache and its samplers: everything that a step touches. */
#pragma once

#include "kernels.h"
#include "pool.h"

enum { MAX_HEAD_DIM = 512 };

typedef struct {
    int vocab, hidden;
    float logit_gain, logit_cap; /* a cap of 0 is none */
    int rows, max_seq, max_tokens, max_wanted, threads;
    int layers, ropes, caches;
} Sizes;

/* What a layer is, apart from its weights. A window or a cap of 0 is none. */
typedef struct {
    int32_t heads, kv_heads, head_dim, intermediate, window;
    int32_t rope;                                   /* which of the decoder's */
    int32_t activation;                             /* counted from GATE_SILU */
    int32_t head_norms, after_attention, after_mlp; /* whether it has these norms */
    float scale, cap, gain;
} Plan;

/* `weight` is NULL where there is no norm. */
typedef struct {
    const float *weight;
    float eps;
} Norm;

/* Dimension i of a head turns with dimension i + count. Those from 2 * count on stay as they are. */
typedef struct {
    const float *frequencies;
    int count;
    float gain;
    float *turns; /* for each token of the pass: cosines, then sines */
} Rope;

/* The keys and values of the layers that have one window. */
typedef struct {
    Half *data;           /* [blocks][each layer's key-value heads][keys, then values] */
    const int32_t *table; /* [rows][row_blocks]: where each block of a row lies */
    int window, blocks;
    size_t block_stride;
} Cache;

typedef struct {
    Plan plan;
    Norm attention_norm, q_norm, k_norm, after_attention, mlp_norm, after_mlp;
    Matrix qkv, out, gate_up, down;
    const Cache *cache;
    size_t cache_offset; /* of its first head, within a block */
} Layer;

/* The halves that one key-value head takes in a block. */
static inline size_t head_halves(const Plan *plan) { return (size_t)2 * BLOCK * plan->head_dim; }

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

/* One token of a pass. */
typedef struct {
    int32_t row, position, wanted;
} Entry;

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
    Norm final_norm;
    Matrix head;
    size_t row_blocks;
    Sampler *samplers;
    uint8_t *marks;
    uint32_t *drawn, *allowed;
    /* Activations, a row for each token. */
    float *residual, *update, *turns, *qkv, *attended, *inner, *logits, *x_scale;
    int16_t *x;
    Group *groups;
    int logits_stride;
    void *scratch; /* for each thread */
    size_t scratch_size;
} Decoder;

/* Points a decoder whose layers have their plans at the weights, and tells whether those and the layout fit.
 * The layout has MAX_PARTS pairs of an encoding and a count of tiles for each matrix. */
bool decoder_map(Decoder *decoder, const char *weights, size_t bytes, const int32_t *layout);
/* For a decoder that is mapped, and has its ropes. */
bool decoder_allocate(Decoder *decoder);
void decoder_free(Decoder *decoder);

/* Leaves a row of `logits` for each wanted entry. */
void decoder_forward(Decoder *decoder, const Entry *entries, int count, const float *embeds);
/* Turns lines of those logits into tokens, and spoils them. */
void decoder_sample(Decoder *decoder, const Choice *choices, int count, int32_t *tokens);

static inline void *scratch_of(const Decoder *decoder, int thread) {
    return (char *)decoder->scratch + thread * decoder->scratch_size;
}
