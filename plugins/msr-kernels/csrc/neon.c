#if defined(__aarch64__)
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#endif

#define KERNELS neon_kernels
#define NAME "neon-dotprod"
#define LANES 4
#if defined(__ARM_FEATURE_DOTPROD)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#include "vector.h"

enum { ROWS = 2, VECTORS = 2, BYTE_OFFSET = 0 };

static bool supported(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

INLINE Floats load_halves(const Half *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

/* `sum` plus each lane's four weights times the four inputs in lane `n` of `x`. */
INLINE int32x4_t add_products(int32x4_t sum, int8x16_t w, int8x16_t x, int n) {
    return n == 0   ? vdotq_laneq_s32(sum, w, x, 0)
           : n == 1 ? vdotq_laneq_s32(sum, w, x, 1)
           : n == 2 ? vdotq_laneq_s32(sum, w, x, 2)
                    : vdotq_laneq_s32(sum, w, x, 3);
}

/* Dot products take bytes, so an input is split into 256 * high + low + 128, both signed. */
INLINE void sum_panel(const int8_t *w, const int16_t *x, size_t inputs, int rows, int32_t *sums) {
    int32x4_t low[ROWS][4] = {0}, high[ROWS][4] = {0}, weight_sums[4] = {0};
    for (const int16_t *end = x + inputs; x < end; x += 16) {
        int8x16x2_t bytes[ROWS];
        UNROLL
        for (int row = 0; row < rows; row++) {
            bytes[row] = vld2q_s8((const int8_t *)(x + row * inputs));
            bytes[row].val[0] ^= -128;
        }
        UNROLL
        for (int n = 0; n < 4; n++, w += 4 * PANEL) {
            UNROLL
            for (int v = 0; v < 4; v++) {
                const int16_t *pairs = (const int16_t *)w + v / 2 * 8;
                int16x8_t first = vld1q_s16(pairs), second = vld1q_s16(pairs + PANEL);
                int8x16_t four = (int8x16_t)(v % 2 ? vzip2q_s16(first, second) : vzip1q_s16(first, second));
                weight_sums[v] = vdotq_s32(weight_sums[v], four, vdupq_n_s8(1));
                UNROLL
                for (int row = 0; row < rows; row++) {
                    low[row][v] = add_products(low[row][v], four, bytes[row].val[0], n);
                    high[row][v] = add_products(high[row][v], four, bytes[row].val[1], n);
                }
            }
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int v = 0; v < 4; v++)
            *(Bits *)(sums + row * TILE + v * LANES) =
                ((Bits)high[row][v] << 8) + (Bits)low[row][v] + ((Bits)weight_sums[v] << 7);
    }
}

static TARGET void sum_tile(const int8_t *weights, const int16_t *x, size_t inputs, int tokens,
                            int32_t (*sums)[TILE]) {
    for (int panel = 0; panel < TILE; panel += PANEL) {
        const int8_t *w = weights + panel * inputs;
        int first = 0;
        for (; first + ROWS <= tokens; first += ROWS)
            sum_panel(w, x + first * inputs, inputs, ROWS, sums[first] + panel);
        if (first < tokens) sum_panel(w, x + first * inputs, inputs, 1, sums[first] + panel);
    }
}

INLINE Bits dot(const Bits *w, const int8_t *x, int count, int bits) {
    int32x4_t total = {0};
    UNROLL
    for (int n = 0; n < count; n++)
        total = add_products(total, (int8x16_t)w[n], vld1q_s8(x + n / 4 * 16), n % 4);
    return (Bits)total;
}

INLINE Bits load_bytes(const uint8_t *from) { return (Bits){from[0], from[1], from[2], from[3]}; }

INLINE Bits levels(Bits nibbles, const int8_t *entries, int offset) {
    return (Bits)vqtbl1q_s8(vld1q_s8(entries), (uint8x16_t)nibbles);
}

#include "assemble.h"
#endif
