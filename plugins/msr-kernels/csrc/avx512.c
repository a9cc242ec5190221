#if defined(__x86_64__)
#include <immintrin.h>

#define KERNELS avx512_kernels
#define NAME "avx512-vnni"
#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#include "vector.h"

enum { ROWS = 8, VECTORS = 2, BYTE_OFFSET = 128 };

static bool supported(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

INLINE Floats load_halves(const Half *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

/* Sums both panels for `rows` tokens, while fetching `pace` bytes from `ahead` for each 64 that it reads. */
INLINE void sum_rows(const int8_t *w, const int16_t *x, size_t inputs, int rows, int32_t (*sums)[TILE],
                     const int8_t *ahead, size_t pace) {
    __m512i low[ROWS], high[ROWS];
    UNROLL
    for (int row = 0; row < rows; row++) low[row] = high[row] = _mm512_setzero_si512();
    for (const int16_t *end = x + inputs; x < end; x += 2, w += 2 * PANEL, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        __m512i w_low = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)w));
        __m512i w_high = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i *)(w + PANEL * inputs)));
        UNROLL
        for (int row = 0; row < rows; row++) {
            int32_t bits;
            memcpy(&bits, x + row * inputs, sizeof bits);
            __m512i pair = _mm512_set1_epi32(bits);
            low[row] = _mm512_dpwssd_epi32(low[row], w_low, pair);
            high[row] = _mm512_dpwssd_epi32(high[row], w_high, pair);
            /* Stops the compiler from copying the sums between registers. */
            __asm__("" : "+v"(low[row]), "+v"(high[row]));
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        _mm512_storeu_si512(sums[row], low[row]);
        _mm512_storeu_si512(sums[row] + PANEL, high[row]);
    }
}

static TARGET __attribute__((noinline)) void sum_tile(const int8_t *w, const int16_t *x, size_t inputs,
                                                      int tokens, int32_t (*sums)[TILE]) {
    int passes = (tokens + ROWS - 1) / ROWS;
    size_t pace = 64 / passes;
    /* The passes over one tile share the fetching of the next, so that memory is never idle. */
    const int8_t *ahead = w + TILE * inputs;
    for (int pass = 0, first = 0; pass < passes; pass++, ahead += pace * inputs / 2) {
        int rows = (tokens - first) / (passes - pass);
#define CASE(n) \
    case n: sum_rows(w, x + first * inputs, inputs, n, sums + first, ahead, pace); break;
        switch (rows) {
            CASE(1)
            CASE(2)
            CASE(3)
            CASE(4)
            CASE(5)
            CASE(6)
            CASE(7)
            CASE(8)
        }
        first += rows;
    }
}

INLINE Bits dot(const Bits *w, const int8_t *x, int count, int bits) {
    __m512i total = _mm512_setzero_si512();
    UNROLL
    for (int n = 0; n < count; n++)
        total = _mm512_dpbusd_epi32(total, (__m512i)w[n], _mm512_set1_epi32(four_bytes(x + 4 * n)));
    return (Bits)total;
}

INLINE Bits load_bytes(const uint8_t *from) {
    return (Bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE Bits levels(Bits nibbles, const int8_t *entries, int offset) {
    Bits table =
        (Bits)_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)entries)) ^ offset * 0x01010101u;
    return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
}

#include "assemble.h"
#endif
