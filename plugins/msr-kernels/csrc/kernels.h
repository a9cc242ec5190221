/* The arithmetic of a step, compiled once for each instruction set.
 *
 * Weights are int8 with a scale for each output, or come in GGUF's blocks. For the first, activations are
 * int16 with a scale for each token, which keeps their outliers without any grouping. For blocks they are
 * int8 with a scale for each group. All sums are taken a token at a time, in a fixed order, so no bit of a
 * token's result depends on what shares its pass.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PANEL = 16,        /* outputs stored together, as [inputs / 2][PANEL][2] */
    TILE = 2 * PANEL,  /* outputs of one task */
    TILE_TOKENS = 48,  /* tokens whose sums a task holds at once */
    BLOCK = 32,        /* positions cached together: keys as [head_dim][BLOCK], values as [BLOCK][head_dim] */
    GROUP = 32,        /* inputs that share an activation scale, for weights in blocks */
    MAX_PARTS = 4,     /* products of one input are one matrix, though their encodings may differ */
    HEADS_AT_ONCE = 4, /* query heads that share a reading of the cache */
    SCORED = 8,        /* rows of a router that are read together */
};

typedef uint16_t Half;
typedef enum { FP32, BF16, FP16 } Format;

/* New ones go last, since converted weights are kept with these numbers. */
typedef enum { INT8, Q4_0, Q4_1, Q8_0, Q4_K, Q5_K, Q6_K, Q5_0, IQ4_NL, IQ4_XS, MXFP4, ENCODINGS } Encoding;

/* One output's block: its scales, in 16-bit `halves`, 32-bit `words` and `bytes`, and its weights. */
typedef struct {
    int bits, groups, halves, words, bytes;
} BlockType;

static const BlockType BLOCK_TYPES[ENCODINGS] = {
    [Q4_0] = {4, 1, 1, 0},   [Q4_1] = {4, 1, 2, 0},     [Q8_0] = {8, 1, 1, 0}, [Q4_K] = {4, 8, 2, 3},
    [Q5_K] = {5, 8, 2, 3},   [Q6_K] = {6, 8, 1, 4},     [Q5_0] = {5, 1, 1, 0}, [IQ4_NL] = {4, 1, 1, 0},
    [IQ4_XS] = {4, 8, 2, 1}, [MXFP4] = {4, 1, 0, 0, 1},
};

/* What the four bits of an IQ4 weight stand for. */
static const int8_t IQ4_LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

/* Twice what those of an MXFP4 weight stand for, plus MXFP4_ZERO: unsigned is quickest to multiply. */
enum { MXFP4_ZERO = 12 };
static const int8_t MXFP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

static inline size_t header_bytes(BlockType type) { return 2 * type.halves + 4 * type.words + type.bytes; }

/* The bytes of one output's weights, or 0 if the inputs are not whole blocks. */
static inline size_t row_bytes(Encoding encoding, int inputs) {
    if (encoding == INT8) return inputs;
    BlockType type = BLOCK_TYPES[encoding];
    if (inputs % (type.groups * GROUP)) return 0;
    return inputs / (type.groups * GROUP) * (header_bytes(type) + type.groups * 4 * type.bits);
}

/* Lays GGUF's rows out in tiles, as blocks.h reads them. `tiles` starts as zeros. */
void pack_blocks(Encoding encoding, const uint8_t *rows, int outputs, int inputs, uint8_t *tiles);

typedef struct {
    const int8_t *weights;
    Encoding encoding;
    int tiles;
} Part;

/* Either all parts are INT8, or none is. */
typedef struct {
    Part parts[MAX_PARTS];
    const float *scale, *bias; /* `bias` may be NULL */
    int outputs, inputs;
} Matrix;

/* A group of one token's activations. The sums are of the scaled values: all, and each half. */
typedef struct {
    int8_t values[GROUP];
    float scale, sum, half_sums[2];
} Group;

typedef enum { SILU, GELU, GELU_TANH, CLAMPED, SIGMOID, ACTIVATIONS } Activation;

/* How one value gates another. The numbers are for CLAMPED. */
typedef struct {
    int32_t activation;
    float slope, limit;
} Gate;

/* With GATE, a tile's first panel gates its second, so the result is half as wide. */
typedef enum { STORE, ADD, GATE } Epilogue;

typedef struct {
    const Matrix *matrix;
    const int16_t *x;
    const float *x_scale;
    const Group *groups; /* [inputs / GROUP][tokens], in place of those two for weights in blocks */
    int tokens;
    Epilogue epilogue;
    float *y;
    int y_stride;
    Gate gate;
} Product;

typedef struct {
    const float *queries;  /* already scaled */
    const Half *cache;     /* their key-value head, in the cache's first block */
    const int32_t *blocks; /* where each block lies, from the first that they see */
    size_t block_stride;
    int heads, head_dim;
    int start, length; /* they see the positions from `start`, which is below BLOCK, up to `length` */
    float cap;         /* a soft cap on the scores, or 0 */
    float *scores;     /* scratch: HEADS_AT_ONCE times the length in whole blocks */
    float *out;
    int stride;         /* from one head's queries to the next's */
    const float *sinks; /* a score for each head that has no value, or NULL */
    /* If not 0, the heads are one head of up to HEADS_AT_ONCE tokens in a row, whose results lie this far
     * apart. The last sees up to `length`, and each other one position less than the next. */
    int token_stride;
} Attention;

/* Some channels of one request's next tokens, each convolved with its own past. */
typedef struct {
    const float *x, *before,
        *after;              /* the gates multiply the inputs and the results; without them, SiLU follows */
    float *y;                /* may be `x` */
    size_t stride, y_stride; /* from one token to the next */
    int tokens, width;
    const float *taps, *bias; /* [tap_count][channels], the oldest first; `bias` may be NULL */
    int tap_count;
    size_t channels;
    const float *source; /* the inputs before these, [tap_count - 1][channels] */
    float *target;       /* the same after them; may be `source` */
} Convolution;

/* One value head of a gated delta rule, for one request's next tokens. */
typedef struct {
    const float *queries, *keys, *values, *strengths, *steps;
    float *y;
    size_t stride, y_stride;
    int tokens, key_dim, value_dim;
    float decay, step_bias;
    const float *source; /* the head's matrix, in a layout of the instruction set's own */
    float *target;       /* may be `source` */
} Delta;

typedef struct {
    float temperature; /* 0 is greedy */
    float top_p;
    int top_k;
    double uniform;
} Draw;

/* One head's keys and values that never change. context.h has their layout. */
typedef struct {
    int positions, width;
} Context;

/* Positions that are weighed at once. Their sums fit 32 bits: 512 * 127 * 32767 < 2^31. */
enum { CHUNK = 512 };

typedef struct {
    const float *queries, *bias; /* `bias` may be NULL */
    float *out;
    size_t stride, bias_stride, out_stride;
    int count;
} Queries;

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*pack)(const void *rows, Format format, int outputs, int inputs, int8_t *weights, float *scale);
    void (*narrow)(const float *x, int count, Half *out);
    void (*norm)(const float *x, const float *weight, float eps, int count, float *out);
    float (*quantize)(const float *x, int count, int16_t *out);
    void (*quantize_groups)(const float *x, int count, Group *out, int stride);
    void (*multiply)(const Product *product, int tile);
    void (*attend)(const Attention *attention);
    void (*convolve)(const Convolution *convolution);
    void (*delta)(const Delta *delta);
    /* `out` may be either input. */
    void (*gate)(Gate gate, const float *gates, const float *x, int count, float *out);
    /* The products of SCORED rows of floats with one token. */
    void (*score_rows)(const void *rows, Format format, const float *x, int inputs, float *out);
    /* Overwrites `count` logits, a whole number of panels. Gives -1 if they are not finite. */
    int (*draw)(float *logits, int count, const Draw *draw, int32_t *scratch);
    /* Multiplies by `gain`, and then applies a soft cap unless that is 0. */
    void (*scale)(float *x, int count, float gain, float cap);
    /* Adds `gain` times `x` to `sum`. */
    void (*add)(const float *x, float gain, int count, float *sum);
    /* One output's weights as floats, from a matrix of blocks in tiles. */
    void (*widen)(Encoding encoding, const int8_t *tiles, int output, int inputs, float *out);
    void (*remember)(const Context *context, const float *keys, size_t key_stride, const float *values,
                     size_t value_stride, int8_t *head);
    void (*recall)(const Context *context, const int8_t *head, const Queries *queries);
} Kernels;

extern const Kernels plain_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels;
#elif defined(__aarch64__)
extern const Kernels neon_kernels;
#endif

static inline int least(int a, int b) { return a < b ? a : b; }
static inline int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

static inline size_t context_bytes(int positions, int width) {
    size_t wide = round_up(width, TILE), chunks = round_up(positions, CHUNK) / CHUNK;
    return 4 * wide * (2 + chunks) + round_up(positions, TILE) * (4 + 2 * wide);
}
