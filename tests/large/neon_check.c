/* Runs the NEON kernels and the plain ones on the same random inputs, and prints how far apart they are. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

enum { INPUTS = 512, OUTPUTS = 2 * TILE, MOST_TOKENS = 51, WIDTH = 64, LENGTH = 70 };

static float random_float(void) { return rand() / (float)RAND_MAX - 0.5f; }

static float distance(const float *ours, const float *theirs, int count) {
    float error = 0, size = 0;
    for (int i = 0; i < count; i++) error += fabsf(ours[i] - theirs[i]), size += fabsf(theirs[i]);
    return error / size;
}

static void product(const Kernels *kernels, Encoding encoding, const Gate *gate, int tokens, float *y) {
    static _Alignas(64) int8_t weights[2 * OUTPUTS * INPUTS];
    static float x[INPUTS], scale[OUTPUTS], bias[OUTPUTS], x_scale[MOST_TOKENS];
    static int16_t whole[MOST_TOKENS * INPUTS];
    static Group groups[MOST_TOKENS * INPUTS / GROUP];
    srand(encoding);
    for (size_t i = 0; i < sizeof weights; i++) weights[i] = rand() % 255 - 127;
    /* Every block of a tile opens with its fp16 scales, which must be numbers. */
    BlockType type = BLOCK_TYPES[encoding];
    size_t block = encoding == INT8 ? sizeof weights : TILE * row_bytes(encoding, type.groups * GROUP);
    for (size_t at = 0; at + block <= sizeof weights; at += block)
        for (int i = 0; i < type.halves * TILE; i++) ((Half *)(weights + at))[i] = 0x2000 + rand() % 0x800;
    for (size_t at = 0; type.bytes && at + block <= sizeof weights; at += block)
        for (int i = 0; i < TILE; i++) weights[at + i] = 120 + rand() % 8;
    for (int i = 0; i < OUTPUTS; i++) scale[i] = random_float(), bias[i] = random_float();
    for (int token = 0; token < tokens; token++) {
        for (int i = 0; i < INPUTS; i++) x[i] = random_float();
        x_scale[token] = kernels->quantize(x, INPUTS, whole + token * INPUTS);
        kernels->quantize_groups(x, INPUTS, groups + token, tokens);
    }
    Matrix matrix = {{{weights, encoding, OUTPUTS / TILE}}, scale, bias, OUTPUTS, INPUTS};
    Product p = {&matrix, whole, x_scale, groups, tokens, STORE, y, OUTPUTS};
    if (gate) p.epilogue = GATE, p.y_stride = OUTPUTS / 2, p.gate = *gate;
    for (int tile = 0; tile < OUTPUTS / TILE; tile++) kernels->multiply(&p, tile);
}

static void attention(const Kernels *kernels, int start, float cap, float *out) {
    static float queries[3 * WIDTH], values[3 * 2 * BLOCK * WIDTH], scores[HEADS_AT_ONCE * 3 * BLOCK];
    static Half cache[3 * 2 * BLOCK * WIDTH];
    srand(0);
    for (int i = 0; i < 3 * WIDTH; i++) queries[i] = random_float();
    for (int i = 0; i < 3 * 2 * BLOCK * WIDTH; i++) values[i] = random_float();
    kernels->narrow(values, 3 * 2 * BLOCK * WIDTH, cache);
    int32_t blocks[] = {2, 0, 1};
    kernels->attend(&(Attention){queries, cache, blocks, 2 * BLOCK * WIDTH, 3, WIDTH, start, LENGTH, cap,
                                 scores, out, WIDTH, start ? (float[]){1, 2, 3} : NULL});
}

/* A convolution and then a delta rule over five tokens, and a router's scores of the result. */
static void states(const Kernels *kernels, float *out) {
    enum { TOKENS = 5, CHANNELS = 3 * WIDTH };
    static float x[TOKENS * CHANNELS], taps[4 * CHANNELS], router[SCORED * WIDTH];
    float recent[3 * CHANNELS] = {0}, matrix[WIDTH * WIDTH] = {0};
    srand(0);
    for (int i = 0; i < TOKENS * CHANNELS; i++) x[i] = random_float();
    for (int i = 0; i < 4 * CHANNELS; i++) taps[i] = random_float();
    for (int i = 0; i < SCORED * WIDTH; i++) router[i] = random_float();
    kernels->convolve(&(Convolution){x, NULL, NULL, x, CHANNELS, CHANNELS, TOKENS, CHANNELS, taps, NULL, 4,
                                     CHANNELS, recent, recent});
    kernels->delta(&(Delta){x, x + WIDTH, x + 2 * WIDTH, x, x + 1, out + SCORED, CHANNELS, WIDTH, TOKENS,
                            WIDTH, WIDTH, -0.2f, 0.1f, matrix, matrix});
    kernels->score_rows(router, FP32, out + SCORED, WIDTH, out);
}

int main(void) {
    static float ours[MOST_TOKENS * OUTPUTS], theirs[MOST_TOKENS * OUTPUTS];
    if (!neon_kernels.supported()) return puts("unsupported") < 0;
    for (Encoding encoding = INT8; encoding < ENCODINGS; encoding++) {
        for (int tokens = 1; tokens <= MOST_TOKENS; tokens += 25) {
            product(&neon_kernels, encoding, NULL, tokens, ours);
            product(&plain_kernels, encoding, NULL, tokens, theirs);
            printf("%g\n", distance(ours, theirs, tokens * OUTPUTS));
        }
    }
    for (Gate gate = {SILU, 1.7f, 0.5f}; gate.activation < ACTIVATIONS; gate.activation++) {
        product(&neon_kernels, Q5_0, &gate, 2, ours);
        product(&plain_kernels, Q5_0, &gate, 2, theirs);
        printf("%g\n", distance(ours, theirs, OUTPUTS));
    }
    for (int windowed = 0; windowed < 2; windowed++) {
        attention(&neon_kernels, 13 * windowed, 0.5f * windowed, ours);
        attention(&plain_kernels, 13 * windowed, 0.5f * windowed, theirs);
        printf("%g\n", distance(ours, theirs, 3 * WIDTH));
    }
    states(&neon_kernels, ours);
    states(&plain_kernels, theirs);
    printf("%g\n", distance(ours, theirs, SCORED + 5 * WIDTH));
}
