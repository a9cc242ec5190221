/* Attention to keys and values that never change, as an encoder's, held as int8 weights for `sum_tile`.
 *
 * Both are rounded about their mean, which a softmax ignores in the keys and passes on in the values. Each of
 * the keys' channels is also scaled to one range, and the queries, which have 16 bits, make up for that.
 *
 * With W for the width in whole tiles, a head holds W gains of the queries and W means of the values. Then
 * each chunk has a scale for each key, a scale for each channel of the values, the keys, and the values.
 */

enum { QUERIES_AT_ONCE = 24 };

typedef struct {
    float *key_scales, *value_scales;
    int8_t *keys, *values;
    int count, padded;
} Chunk;

INLINE Chunk chunk_at(const Context *c, const int8_t *head, int first) {
    int wide = round_up(c->width, TILE), count = c->positions - first < CHUNK ? c->positions - first : CHUNK;
    int padded = round_up(count, TILE);
    float *scales = (float *)(head + context_bytes(first, c->width));
    int8_t *keys = (int8_t *)(scales + padded + wide);
    return (Chunk){scales, scales + padded, keys, keys + padded * wide, count, padded};
}

INLINE void mean_of(const Context *c, const float *rows, size_t stride, float *restrict mean) {
    memset(mean, 0, round_up(c->width, TILE) * sizeof(float));
    for (size_t at = 0; at < (size_t)c->positions; at++)
        for (int i = 0; i < c->width; i++) mean[i] += rows[at * stride + i];
    for (int i = 0; i < c->width; i++) mean[i] /= c->positions;
}

static TARGET void remember(const Context *c, const float *keys, size_t key_stride, const float *values,
                            size_t value_stride, int8_t *head) {
    int width = c->width, wide = round_up(width, TILE);
    float *gains = (float *)head, *value_mean = gains + wide, key_mean[wide], shrink[wide];
    mean_of(c, keys, key_stride, key_mean);
    mean_of(c, values, value_stride, value_mean);
    memset(gains, 0, wide * sizeof(float));
    for (size_t at = 0; at < (size_t)c->positions; at++)
        for (int i = 0; i < width; i++) {
            float size = fabsf(keys[at * key_stride + i] - key_mean[i]);
            gains[i] = size > gains[i] ? size : gains[i];
        }
    for (int i = 0; i < width; i++) {
        shrink[i] = 1 / (gains[i] + 1e-30f);
        /* The mean carries a key that is not finite into the scores, where rounding would hide it. */
        gains[i] = gains[i] / sqrtf(width) + 0 * key_mean[i];
    }
    for (int first = 0; first < c->positions; first += CHUNK) {
        Chunk chunk = chunk_at(c, head, first);
        for (int start = 0; start < chunk.padded; start += TILE) {
            float rows[TILE][wide];
            memset(rows, 0, sizeof rows);
            for (int at = 0; at < TILE && start + at < chunk.count; at++) {
                const float *key = keys + (first + start + at) * key_stride;
                for (int i = 0; i < width; i++) rows[at][i] = (key[i] - key_mean[i]) * shrink[i];
            }
            pack(rows, FP32, TILE, wide, chunk.keys + start * wide, chunk.key_scales + start);
        }
        for (int start = 0; start < wide; start += TILE) {
            float rows[TILE][chunk.padded];
            memset(rows, 0, sizeof rows);
            for (int at = 0; at < chunk.count; at++) {
                const float *value = values + (first + at) * value_stride + start;
                for (int i = 0; i < TILE && start + i < width; i++)
                    rows[i][at] = value[i] - value_mean[start + i];
            }
            pack(rows, FP32, TILE, chunk.padded, chunk.values + start * chunk.padded,
                 chunk.value_scales + start);
        }
    }
}

/* One query's softmax so far. Its sums are in units of e^top. */
typedef struct {
    float scale, top, total;
} Running;

/* Rounds a chunk's weights for its own largest, and gives what they count for beside the earlier chunks'. */
INLINE float weigh(const float *scores, int count, Running *running, float *mixed, int wide,
                   int16_t *weights) {
    float top = fmaxf(largest(scores, count), -1e30f), share = 1;
    Floats sum = {0};
    for (int i = 0; i < count; i += LANES) {
        Floats weight = exponential(load(scores + i) - top);
        sum += weight;
        *(Shorts *)(weights + i) = __builtin_convertvector(nearest(weight * 32767), Shorts);
    }
    float ratio = exponential(splat(-fabsf(top - running->top)))[0];
    if (top > running->top) {
        for (int i = 0; i < wide; i += LANES) store(mixed + i, load(mixed + i) * ratio);
        running->total *= ratio;
        running->top = top;
    } else {
        share = ratio;
    }
    running->total += lane_sum(sum) * share;
    return share / 32767;
}

INLINE void recall_some(const Context *c, const int8_t *head, const Queries *q, size_t offset, int count) {
    int wide = round_up(c->width, TILE);
    const float *gains = (const float *)head, *mean = gains + wide;
    _Alignas(64) int32_t whole[QUERIES_AT_ONCE][TILE];
    _Alignas(64) int16_t rounded[count][wide], weights[QUERIES_AT_ONCE * CHUNK];
    _Alignas(64) float scores[QUERIES_AT_ONCE][CHUNK + TILE], mixed[count][wide], shares[QUERIES_AT_ONCE];
    Running running[QUERIES_AT_ONCE];
    memset(mixed, 0, sizeof mixed);
    for (int n = 0; n < count; n++) {
        for (int i = 0; i < c->width; i++) mixed[n][i] = q->queries[(offset + n) * q->stride + i] * gains[i];
        running[n] = (Running){quantize(mixed[n], wide, rounded[n]), -1e30f, 0};
    }
    memset(mixed, 0, sizeof mixed);
    for (int first = 0; first < c->positions; first += CHUNK) {
        Chunk chunk = chunk_at(c, head, first);
        for (int start = 0; start < chunk.padded; start += TILE) {
            sum_tile(chunk.keys + start * wide, rounded[0], wide, count, whole);
            for (int n = 0; n < count; n++)
                for (int i = 0; i < TILE; i += LANES)
                    store(scores[n] + start + i, floats(*(const Bits *)(whole[n] + i)) * running[n].scale *
                                                     load(chunk.key_scales + start + i));
        }
        for (int n = 0; n < count; n++) {
            if (q->bias)
                for (int i = 0; i < chunk.count; i++)
                    scores[n][i] += q->bias[(offset + n) * q->bias_stride + first + i];
            for (int i = chunk.count; i < chunk.padded; i++) scores[n][i] = -INFINITY;
            shares[n] =
                weigh(scores[n], chunk.padded, running + n, mixed[n], wide, weights + n * chunk.padded);
        }
        for (int start = 0; start < wide; start += TILE) {
            sum_tile(chunk.values + start * chunk.padded, weights, chunk.padded, count, whole);
            for (int n = 0; n < count; n++)
                for (int i = 0; i < TILE; i += LANES) {
                    Floats sum = floats(*(const Bits *)(whole[n] + i)) * load(chunk.value_scales + start + i);
                    store(mixed[n] + start + i, load(mixed[n] + start + i) + sum * shares[n]);
                }
        }
    }
    for (int n = 0; n < count; n++)
        for (int i = 0; i < c->width; i++)
            q->out[(offset + n) * q->out_stride + i] = mixed[n][i] / running[n].total + mean[i];
}

static TARGET void recall(const Context *c, const int8_t *head, const Queries *q) {
    for (int first = 0; first < q->count; first += QUERIES_AT_ONCE)
        recall_some(c, head, q, first,
                    q->count - first < QUERIES_AT_ONCE ? q->count - first : QUERIES_AT_ONCE);
}
