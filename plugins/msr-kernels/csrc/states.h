/* The arithmetic of layers that keep a state. Each token goes through the same code, alone or in a prompt. */

static TARGET void convolve(const Convolution *given) {
    Convolution c = *given;
    const float *recent = c.source;
    size_t last = (c.tap_count - 1) * c.channels;
    for (size_t token = 0; token < (size_t)c.tokens; token++, recent = c.target) {
        for (int i = 0; i < c.width; i += LANES) {
            size_t at = token * c.stride + i;
            Floats newer = load(c.x + at);
            if (c.before) newer *= load(c.before + at);
            Floats sum = newer * load(c.taps + last + i);
            for (size_t tap = last; tap;) {
                tap -= c.channels;
                Floats older = load(recent + tap + i);
                sum += older * load(c.taps + tap + i);
                store(c.target + tap + i, newer);
                newer = older;
            }
            if (c.bias) sum += load(c.bias + i);
            if (c.after)
                sum *= load(c.after + at);
            else
                sum = silu(sum);
            store(c.y + token * c.y_stride + i, sum);
        }
    }
}

/* A head's matrix lies in strips of columns, as [key_dim][vectors * LANES]. A strip learns by itself, so it
 * stays in the first cache for this many tokens. */
enum { STRIP = 4, DELTA_TOKENS = 64 };

/* What a token's update needs besides its vectors. The gains give its query and its key their lengths. */
typedef struct {
    float kept, strength, query_gain, key_gain, overlap;
} Lesson;

INLINE Lesson lesson_of(const Delta *d, size_t at) {
    Floats queries = {0}, keys = {0}, overlap = {0};
    for (int i = 0; i < d->key_dim; i += LANES) {
        Floats query = load(d->queries + at + i), key = load(d->keys + at + i);
        queries += query * query, keys += key * key, overlap += query * key;
    }
    float step = d->steps[at] + d->step_bias;
    return (Lesson){
        .kept = expf(d->decay * (step > 20 ? step : log1pf(expf(step)))),
        .strength = 1 / (1 + expf(-d->strengths[at])),
        .query_gain = 1 / sqrtf((lane_sum(queries) + 1e-6f) * d->key_dim),
        .key_gain = 1 / sqrtf(lane_sum(keys) + 1e-6f),
        .overlap = lane_sum(overlap),
    };
}

INLINE void fetch_lines(const float *from, size_t bytes) {
    UNROLL
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)from + line, 0, 2);
}

/* One reading gives what the matrix recalls for both the key and the query, and a second updates it. */
INLINE void learn(const Delta *d, size_t token, Lesson lesson, int column, int vectors, const float *from,
                  float *to, const float *ahead) {
    const float *queries = d->queries + token * d->stride, *keys = d->keys + token * d->stride;
    int width = vectors * LANES, rows = d->key_dim;
    Floats recalled[STRIP] = {0}, answer[STRIP] = {0}, news[STRIP];
    for (int i = 0; i < rows; i++) {
        fetch_lines(ahead + i * width / 2, width / 2 * sizeof(float));
        UNROLL
        for (int v = 0; v < vectors; v++) {
            Floats held = load(from + i * width + v * LANES);
            recalled[v] += held * keys[i], answer[v] += held * queries[i];
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++) {
        int at = column + v * LANES;
        news[v] = (load(d->values + token * d->stride + at) - recalled[v] * (lesson.kept * lesson.key_gain)) *
                  (lesson.strength * lesson.key_gain);
        store(d->y + token * d->y_stride + at,
              (answer[v] * lesson.kept + news[v] * lesson.overlap) * lesson.query_gain);
    }
    for (int i = 0; i < rows; i++) {
        fetch_lines(ahead + (rows + i) * width / 2, width / 2 * sizeof(float));
        Floats key = splat(keys[i]);
        UNROLL
        for (int v = 0; v < vectors; v++)
            store(to + i * width + v * LANES,
                  load(from + i * width + v * LANES) * lesson.kept + news[v] * key);
    }
}

INLINE void learn_strip(const Delta *d, int first, int tokens, const Lesson *lessons, int column,
                        int vectors) {
    size_t offset = (size_t)column * d->key_dim;
    const float *from = (first ? d->target : d->source) + offset,
                *ahead = from + vectors * LANES * d->key_dim;
    for (int token = 0; token < tokens; token++, from = d->target + offset)
        learn(d, first + token, lessons[token], column, vectors, from, d->target + offset, ahead);
}

static TARGET void delta(const Delta *given) {
    Delta d = *given;
    Lesson lessons[DELTA_TOKENS];
    for (int first = 0; first < d.tokens; first += DELTA_TOKENS) {
        int tokens = least(DELTA_TOKENS, d.tokens - first), column = 0;
        for (int token = 0; token < tokens; token++)
            lessons[token] = lesson_of(&d, (first + token) * d.stride);
        for (; column + STRIP * LANES <= d.value_dim; column += STRIP * LANES)
            learn_strip(&d, first, tokens, lessons, column, STRIP);
        for (; column < d.value_dim; column += LANES) learn_strip(&d, first, tokens, lessons, column, 1);
    }
}
