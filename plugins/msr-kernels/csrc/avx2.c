#if defined(__x86_64__)
#include <immintrin.h>

#define KERNELS avx2_kernels
#define NAME "avx2"
#define LANES 8
#define TARGET __attribute__((target("avx2,fma,f16c")))
#include "vector.h"

enum { ROWS = 6, LOOK_AHEAD = 2048, VECTORS = 1, BYTE_OFFSET = 0 };

/* Every processor with AVX2 and FMA has F16C, which not every compiler can ask about. */
static bool supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

INLINE Floats load_halves(const Half *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

/* Sums a panel for `rows` tokens, while fetching `pace` bytes from `ahead` for each cache line it reads. */
INLINE void sum_panel(const int8_t *w, const int16_t *x, size_t inputs, int rows, int32_t *sums,
                      const int8_t *ahead, size_t pace) {
    __m256i low[ROWS], high[ROWS];
    UNROLL
    for (int row = 0; row < rows; row++) low[row] = high[row] = _mm256_setzero_si256();
    for (const int16_t *end = x + inputs; x < end; ahead += pace) {
        __builtin_prefetch(ahead);
        UNROLL
        for (int twice = 0; twice < 2; twice++, x += 2, w += 2 * PANEL) {
            __m256i w_low = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)w));
            __m256i w_high = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)w + 1));
            UNROLL
            for (int row = 0; row < rows; row++) {
                int32_t bits;
                memcpy(&bits, x + row * inputs, sizeof bits);
                __m256i pair = _mm256_set1_epi32(bits);
                low[row] = _mm256_add_epi32(low[row], _mm256_madd_epi16(w_low, pair));
                high[row] = _mm256_add_epi32(high[row], _mm256_madd_epi16(w_high, pair));
                /* Stops the compiler from regrouping the sums, which would spill them. */
                __asm__("" : "+x"(low[row]), "+x"(high[row]));
            }
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        _mm256_storeu_si256((__m256i *)(sums + row * TILE), low[row]);
        _mm256_storeu_si256((__m256i *)(sums + row * TILE) + 1, high[row]);
    }
}

static TARGET __attribute__((noinline)) void sum_tile(const int8_t *weights, const int16_t *x, size_t inputs,
                                                      int tokens, int32_t (*sums)[TILE]) {
    int passes = (tokens + ROWS - 1) / ROWS;
    size_t pace = 64 / passes;
    for (int panel = 0; panel < TILE; panel += PANEL) {
        const int8_t *w = weights + panel * inputs;
        /* The passes over one panel share the fetching of the next, so that memory is never idle. */
        const int8_t *ahead = w + (passes == 1 ? LOOK_AHEAD : PANEL * inputs);
        for (int pass = 0, first = 0; pass < passes; pass++, ahead += pace * inputs / 4) {
            int rows = (tokens - first) / (passes - pass);
#define CASE(n) \
    case n: sum_panel(w, x + first * inputs, inputs, n, sums[first] + panel, ahead, pace); break;
            switch (rows) {
                CASE(1)
                CASE(2)
                CASE(3)
                CASE(4)
                CASE(5)
                CASE(6)
            }
            first += rows;
        }
    }
}

INLINE Bits dot(const Bits *w, const int8_t *x, int count, int bits) {
    /* This many pairs of products fit 16 bits. */
    int run = bits == 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1;
    __m256i total = _mm256_setzero_si256(), pairs = total;
    UNROLL
    for (int n = 0; n < count; n++) {
        __m256i weights = (__m256i)w[n], inputs = _mm256_set1_epi32(four_bytes(x + 4 * n));
        /* One factor must be unsigned, so a weight's sign moves to its input. */
        if (bits == 8) inputs = _mm256_sign_epi8(inputs, weights), weights = _mm256_abs_epi8(weights);
        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights, inputs));
        if (n % run < run - 1) continue;
        total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        pairs = _mm256_setzero_si256();
    }
    return (Bits)total;
}

INLINE Bits load_bytes(const uint8_t *from) {
    return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

INLINE Bits levels(Bits nibbles, const int8_t *entries, int offset) {
    __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)entries));
    return (Bits)_mm256_shuffle_epi8(table, (__m256i)nibbles);
}

#include "assemble.h"
#endif
