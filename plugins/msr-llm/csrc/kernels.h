/* The arithmetic of a step, compiled once for each instruction set.
 *
 * Weights are int8 with a scale for each output. Activations are int16 with a scale for each token, which
 * keeps their outliers without any grouping and makes a matrix product an exact integer sum. Everything else
 * is done a token at a time, so no bit of a token's result depends on what shares its pass.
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
    HEADS_AT_ONCE = 4, /* query heads that share a reading of the cache */
};

typedef uint16_t Half;
typedef enum { FP32, BF16, FP16 } Format;

typedef struct {
    const int8_t *weights;
    const float *scale, *bias;
    int outputs, inputs;
} Matrix;

/* With GATE, a tile's first panel is the gate of its second, and the result is half as wide. */
typedef enum { STORE, ADD, GATE } Epilogue;

typedef struct {
    const Matrix *matrix;
    const int16_t *x;
    const float *x_scale;
    int tokens;
    Epilogue epilogue;
    float *y;
    int y_stride;
} Product;

typedef struct {
    const float *queries; /* [heads][head_dim], already scaled */
    const Half *cache;    /* the first block of their key-value head */
    size_t block_stride;
    int heads, head_dim, length;
    float *scores; /* scratch: HEADS_AT_ONCE times the length in whole blocks */
    float *out;
} Attention;

typedef struct {
    float temperature; /* 0 is greedy */
    float top_p;
    int top_k;
    double uniform;
} Draw;

typedef struct {
    const char *name;
    bool (*supported)(void);
    void (*pack)(const void *rows, Format format, int outputs, int inputs, int8_t *weights, float *scale);
    void (*widen)(const void *row, Format format, int count, float *out);
    void (*narrow)(const float *x, int count, Half *out);
    void (*norm)(const float *x, const float *weight, float eps, int count, float *out);
    float (*quantize)(const float *x, int count, int16_t *out);
    void (*multiply)(const Product *product, int tile);
    void (*attend)(const Attention *attention);
    /* Overwrites `count` logits, a whole number of panels. Gives -1 if they are not finite. */
    int (*draw)(float *logits, int count, const Draw *draw, int32_t *scratch);
} Kernels;

extern const Kernels plain_kernels;
#if defined(__x86_64__)
extern const Kernels avx2_kernels, avx512_kernels;
#endif

static inline int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }
