/* For any processor: 128-bit vectors, which the compiler maps to NEON, SSE2 or scalar code. */
#define KERNELS plain_kernels
#define NAME "plain"
#define LANES 4
#define TARGET
#include "vector.h"

enum { VECTORS = 1, BYTE_OFFSET = 0 };

static bool supported(void) { return true; }

INLINE Floats load_halves(const Half *from) {
    Bits bits = __builtin_convertvector(*(const Shorts *)from, Bits);
    return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

static void sum_tile(const int8_t *weights, const int16_t *x, size_t inputs, int tokens,
                     int32_t (*sums)[TILE]) {
    for (int panel = 0; panel < TILE; panel += PANEL) {
        for (int token = 0; token < tokens; token++) {
            const int8_t *w = weights + panel * inputs;
            int32_t sum[PANEL] = {0};
            for (const int16_t *pair = x + token * inputs, *end = pair + inputs; pair < end; pair += 2) {
                _Pragma("GCC unroll 1") /* unrolled early, it would not become a vector loop */
                    for (int i = 0; i < PANEL; i++) sum[i] += w[2 * i] * pair[0] + w[2 * i + 1] * pair[1];
                w += 2 * PANEL;
            }
            memcpy(sums[token] + panel, sum, sizeof sum);
        }
    }
}

INLINE Bits dot(const Bits *w, const int8_t *x, int count, int bits) {
    Ints total = {0};
    for (int n = 0; n < count; n++)
        for (int byte = 0; byte < 4; byte++)
            total += ((Ints)(w[n] << (24 - 8 * byte)) >> 24) * x[4 * n + byte];
    return (Bits)total;
}

INLINE Bits load_bytes(const uint8_t *from) { return (Bits){from[0], from[1], from[2], from[3]}; }

INLINE Bits levels(Bits nibbles, const int8_t *entries, int offset) {
    int8_t bytes[sizeof nibbles];
    memcpy(bytes, &nibbles, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = entries[bytes[i]];
    memcpy(&nibbles, bytes, sizeof bytes);
    return nibbles;
}

#include "assemble.h"
