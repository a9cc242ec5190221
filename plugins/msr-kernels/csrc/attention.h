/* Attention, for the queries that share a key-value head. */

/* The block that holds a position. Past the last, it is the last. */
INLINE const Half *block_at(const Attention *a, int position) {
    return a->cache + a->blocks[(position < a->length ? position : a->length - 1) / BLOCK] * a->block_stride;
}

INLINE void score(const Attention *a, const float *queries, int heads, int padded) {
    int width = a->head_dim;
    for (int first = 0; first < a->length; first += 2 * LANES) {
        const Half *block = block_at(a, first), *keys = block + first % BLOCK;
        ptrdiff_t ahead = first % BLOCK ? width * BLOCK : block_at(a, first + BLOCK) - block;
        Floats sums[HEADS_AT_ONCE][2] = {0};
        for (int i = 0; i < width; i++, keys += BLOCK) {
            /* Blocks lie far apart, where the processor would not look ahead by itself. */
            __builtin_prefetch(keys + ahead, 0, 2);
            Floats low = load_halves(keys), high = load_halves(keys + LANES);
            UNROLL
            for (int head = 0; head < heads; head++) {
                sums[head][0] += queries[head * a->stride + i] * low;
                sums[head][1] += queries[head * a->stride + i] * high;
            }
        }
        UNROLL
        for (int head = 0; head < heads; head++) {
            store(a->scores + head * padded + first, sums[head][0]);
            store(a->scores + head * padded + first + LANES, sums[head][1]);
        }
    }
}

/* Weighs `vectors` vectors of every value, from dimension `offset` on. */
INLINE void mix(const Attention *a, int heads, int padded, int offset, int vectors, const float *gains,
                float *out) {
    int width = a->head_dim, apart = a->token_stride ? a->token_stride : width;
    Floats sums[HEADS_AT_ONCE][4] = {0};
    for (int first = 0; first < a->length; first += BLOCK) {
        const Half *block = block_at(a, first), *values = block + width * BLOCK + offset;
        ptrdiff_t ahead = block_at(a, first + BLOCK) - block;
        int end = first + BLOCK < a->length ? first + BLOCK : a->length;
        int position = first ? first : a->start;
        for (values += (position - first) * width; position < end; position++, values += width) {
            __builtin_prefetch(values + ahead);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                Floats value = load_halves(values + v * LANES);
                UNROLL
                for (int head = 0; head < heads; head++)
                    sums[head][v] += a->scores[head * padded + position] * value;
            }
        }
    }
    UNROLL
    for (int head = 0; head < heads; head++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            store(out + head * apart + offset + v * LANES, sums[head][v] * gains[head]);
    }
}

INLINE void attend_heads(const Attention *a, int first, int heads) {
    int width = a->head_dim, padded = round_up(a->length, BLOCK), offset = 0;
    float gains[HEADS_AT_ONCE], *out = a->out + first * width;
    score(a, a->queries + first * a->stride, heads, padded);
    for (int head = 0; head < heads; head++) {
        float *scores = a->scores + head * padded;
        for (int i = 0; a->cap && i < a->length; i += LANES)
            store(scores + i, capped(load(scores + i), a->cap));
        for (int position = 0; position < a->start; position++) scores[position] = -INFINITY;
        int seen = a->length - (a->token_stride ? heads - 1 - head : 0);
        for (int position = seen; position < padded; position++) scores[position] = -INFINITY;
        float top = largest(scores, padded), sink = a->sinks ? a->sinks[first + head] : -INFINITY;
        top = sink > top ? sink : top;
        gains[head] = 1 / (exponentiate(scores, padded, top, 1) + exponential(splat(sink - top))[0]);
    }
    int vectors = heads <= 2 || LANES == 16 ? 4 : 2; /* as many sums as fit the registers */
    for (; offset + vectors * LANES <= width; offset += vectors * LANES)
        mix(a, heads, padded, offset, vectors, gains, out);
    for (; offset < width; offset += LANES) mix(a, heads, padded, offset, 1, gains, out);
}

static TARGET void attend(const Attention *attention) {
    Attention a = *attention;
    for (int first = 0; first < a.heads; first += HEADS_AT_ONCE) {
        /* A constant count lets the compiler keep the sums in registers. */
        switch (a.heads - first) {
            case 1: attend_heads(&a, first, 1); break;
            case 2: attend_heads(&a, first, 2); break;
            case 3: attend_heads(&a, first, 3); break;
            default: attend_heads(&a, first, 4);
        }
    }
}
