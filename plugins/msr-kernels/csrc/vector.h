/* Vectors of LANES floats. The including file defines LANES, and TARGET as its functions' attribute. */
#include <math.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

/* Adding this leaves a small float's nearest integer in the low bits. */
#define ROUNDER 12582912.0f

INLINE Floats load(const float *from) { return *(const Floats *)from; }
INLINE void store(float *to, Floats value) { *(Floats *)to = value; }
INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)(((Ints)yes & mask) | ((Ints)no & ~mask));
}
INLINE Floats larger(Floats a, Floats b) { return where(a > b, a, b); }
INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
INLINE Ints nearest(Floats x) { return (Ints)((Bits)(x + ROUNDER) - (Bits)splat(ROUNDER)); }

/* Four bytes of activations, to be multiplied by the four weights in each lane. */
INLINE int32_t four_bytes(const int8_t *x) {
    int32_t bytes;
    memcpy(&bytes, x, sizeof bytes);
    return bytes;
}

/* Each lane changes places with the one that is `distance` away, a power of two. */
INLINE Floats swapped(Floats x, int distance) {
#if defined(__clang__)
    Floats other;
    UNROLL
    for (int lane = 0; lane < LANES; lane++) other[lane] = x[lane ^ distance];
    return other;
#else
    static const int32_t ORDER[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return __builtin_shuffle(x, *(const Ints *)ORDER ^ distance);
#endif
}

INLINE float lane_sum(Floats x) {
    UNROLL
    for (int step = 1; step <= __builtin_ctz(LANES); step++) x += swapped(x, LANES >> step);
    return x[0];
}

INLINE float lane_max(Floats x) {
    UNROLL
    for (int step = 1; step <= __builtin_ctz(LANES); step++) x = larger(swapped(x, LANES >> step), x);
    return x[0];
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, and Taylor's series for e^r. Results too small to matter are 0. */
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < -60.0f;
    x = where(vanishes, splat(0), where(x > 80.0f, splat(80), x));
    Ints n = nearest(x * 1.44269504f);
    Floats whole = __builtin_convertvector(n, Floats);
    Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series =
        1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return where(vanishes, splat(0), series * (Floats)((Bits)(n + 127) << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }
INLINE Floats silu(Floats x) { return x / (1 + exponential(-x)); }

/* 1 + tanh(u) is twice the logistic function of 2u. */
INLINE Floats gelu_tanh(Floats x) {
    return x / (1 + exponential(x * (-1.59576912f - 0.0713548163f * x * x)));
}

/* The normal distribution's tail is by Abramowitz and Stegun's formula 26.2.17, to within 1e-7. */
INLINE Floats gelu(Floats x) {
    Floats t = 1 / (1 + 0.2316419f * magnitude(x));
    Floats series = t * (0.319381530f +
                         t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    Floats tail = series * 0.398942280f * exponential(x * x * -0.5f);
    return x * where(x > 0, 1 - tail, tail);
}

INLINE Floats gated(Gate how, Floats gate, Floats x) {
    switch (how.activation) {
        case SILU: return silu(gate) * x;
        case GELU: return gelu(gate) * x;
        case GELU_TANH: return gelu_tanh(gate) * x;
        case SIGMOID: return sigmoid(gate) * x;
        default: break;
    }
    /* In this order, what is not a number stays so. */
    Floats limit = splat(how.limit);
    gate = where(gate > limit, limit, gate);
    x = where(x > limit, limit, where(x < -limit, -limit, x));
    return gate * sigmoid(gate * how.slope) * (x + 1);
}

/* cap * tanh(x / cap) */
INLINE Floats capped(Floats x, float cap) { return cap - 2 * cap / (1 + exponential(x * (2 / cap))); }

INLINE float largest(const float *x, int count) {
    Floats best = load(x);
    for (int i = LANES; i < count; i += LANES) best = larger(load(x + i), best);
    return lane_max(best);
}

/* Replaces each x by e^((x - top) * gain), and gives their sum. */
INLINE float exponentiate(float *x, int count, float top, float gain) {
    Floats sum = {0};
    for (int i = 0; i < count; i += LANES) {
        Floats value = exponential((load(x + i) - top) * gain);
        store(x + i, value);
        sum += value;
    }
    return lane_sum(sum);
}
