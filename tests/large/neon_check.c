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

static void product(const Kernels *kernels, Encoding encoding, int tokens, float *y) {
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
    for (int i = 0; i < OUTPUTS; i++) scale[i] = random_float(), bias[i] = random_float();
    for (int token = 0; token < tokens; token++) {
        for (int i = 0; i < INPUTS; i++) x[i] = random_float();
        x_scale[token] = kernels->quantize(x, INPUTS, whole + token * INPUTS);
        kernels->quantize_groups(x, INPUTS, groups + token, tokens);
    }
    Matrix matrix = {{{weights, encoding, OUTPUTS / TILE}}, scale, bias, OUTPUTS, INPUTS};
    for (int tile = 0; tile < OUTPUTS / TILE; tile++)
        kernels->multiply(&(Product){&matrix, whole, x_scale, groups, tokens, STORE, y, OUTPUTS}, tile);
}

static void attention(const Kernels *kernels, float *out) {
    static float queries[3 * WIDTH], values[3 * 2 * BLOCK * WIDTH], scores[HEADS_AT_ONCE * 3 * BLOCK];
    static Half cache[3 * 2 * BLOCK * WIDTH];
    srand(0);
    for (int i = 0; i < 3 * WIDTH; i++) queries[i] = random_float();
    for (int i = 0; i < 3 * 2 * BLOCK * WIDTH; i++) values[i] = random_float();
    kernels->narrow(values, 3 * 2 * BLOCK * WIDTH, cache);
    kernels->attend(
        &(Attention){queries, cache, (int32_t[]){2, 0, 1}, 2 * BLOCK * WIDTH, 3, WIDTH, LENGTH, scores, out});
}

int main(void) {
    static float ours[MOST_TOKENS * OUTPUTS], theirs[MOST_TOKENS * OUTPUTS];
    if (!neon_kernels.supported()) return puts("unsupported") < 0;
    for (Encoding encoding = INT8; encoding < ENCODINGS; encoding++) {
        for (int tokens = 1; tokens <= MOST_TOKENS; tokens += 25) {
            product(&neon_kernels, encoding, tokens, ours);
            product(&plain_kernels, encoding, tokens, theirs);
            printf("%g\n", distance(ours, theirs, tokens * OUTPUTS));
        }
    }
    attention(&neon_kernels, ours);
    attention(&plain_kernels, theirs);
    printf("%g\n", distance(ours, theirs, 3 * WIDTH));
}
