/* A model, its cache and its samplers: everything that a step touches. */
#pragma once

#include "kernels.h"
#include "pool.h"

enum { MAX_HEAD_DIM = 256 };

typedef struct {
    int vocab, hidden, intermediate, layers, heads, kv_heads, head_dim;
    float eps;
    int head_norms; /* whether queries and keys are normalised */
    int rows, max_seq, max_tokens, max_wanted, cache_blocks, threads;
} Sizes;

typedef struct {
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
    Matrix qkv, out, gate_up, down;
} Layer;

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
    const float *final_norm;
    Matrix head;
    const float *rope;     /* [max_seq][cosines, then sines] */
    Half *cache;           /* [cache_blocks][layers * kv_heads, made odd][keys, then values] */
    const int32_t *blocks; /* [rows][row_blocks]: where each block of a row lies in the cache */
    size_t block_stride, row_blocks;
    Sampler *samplers;
    uint8_t *marks;
    uint32_t *drawn, *allowed;
    /* Activations, a row for each token. */
    float *residual, *qkv, *attended, *inner, *logits, *x_scale;
    int16_t *x;
    Group *groups;
    int logits_stride;
    void *scratch; /* for each thread */
    size_t scratch_size;
} Decoder;

/* Points the decoder at the weights, and gives the number of bytes that it expects there, or 0 if the layout
 * does not fit. That has MAX_PARTS pairs of an encoding and a count of tiles for each matrix. */
size_t decoder_map(Decoder *decoder, const char *weights, const int32_t *layout);
bool decoder_allocate(Decoder *decoder);
void decoder_free(Decoder *decoder);

/* Leaves a row of `logits` for each wanted entry. */
void decoder_forward(Decoder *decoder, const Entry *entries, int count, const float *embeds);
/* Turns lines of those logits into tokens, and spoils them. */
void decoder_sample(Decoder *decoder, const Choice *choices, int count, int32_t *tokens);

static inline void *scratch_of(const Decoder *decoder, int thread) {
    return (char *)decoder->scratch + thread * decoder->scratch_size;
}
