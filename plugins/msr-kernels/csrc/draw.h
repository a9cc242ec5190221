/* Draws a token. Cut-offs are found by bisection, which is far quicker than sorting a vocabulary. */

typedef struct {
    float *weights; /* from 0 to 1, padded with zeros to whole vectors */
    int32_t *tokens;
    int count;
} Candidates;

/* The number, or the total weight, of the candidates that weigh at least `least`. */
static TARGET float measure(const Candidates *c, float least, bool by_weight) {
    Floats sum = {0};
    for (int i = 0; i < c->count; i += LANES) {
        Floats weights = load(c->weights + i);
        sum += where(weights >= least, by_weight ? weights : splat(1), splat(0));
    }
    return lane_sum(sum);
}

static TARGET void drop_below(Candidates *c, float least) {
    int kept = 0;
    for (int i = 0, count = c->count; i < count; i++) {
        if (c->weights[i] < least) continue;
        c->weights[kept] = c->weights[i];
        c->tokens[kept++] = c->tokens[i];
    }
    for (c->count = kept; kept % LANES; kept++) c->weights[kept] = 0;
}

/* Keeps the fewest heaviest candidates whose measure reaches `goal`, and any that tie with them. */
static TARGET void keep_heaviest(Candidates *c, float goal, bool by_weight) {
    /* Positive floats are ordered as their bits are. */
    union {
        float value;
        uint32_t bits;
    } low = {0x1p-100f}, high = {2}, middle;
    for (int round = 1; high.bits - low.bits > 1; round++) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        if (middle.value <= 1 && measure(c, middle.value, by_weight) >= goal)
            low = middle;
        else
            high = middle;
        if (round % 6 == 0) drop_below(c, low.value);
    }
    drop_below(c, low.value);
}

/* No more than the k-th largest logit: the least of the maxima of k or more runs. Sets `top`, the largest. */
static TARGET float floor_of_top(const float *logits, int count, int k, float *top) {
    int run = k > 0 ? count / LANES / k * LANES : 0;
    if (!run) return *top = largest(logits, count), -INFINITY;
    float least = INFINITY;
    *top = -INFINITY;
    for (int first = 0; first < count; first += run) {
        float best = largest(logits + first, count - first < run ? count - first : run);
        if (first < k * run) least = fminf(least, best);
        *top = fmaxf(*top, best);
    }
    return least;
}

/* Moves the logits that are not below `least` to the front. Of a large vocabulary, most vectors have none. */
static TARGET Candidates gather(float *logits, int count, float least, int32_t *tokens) {
    int kept = 0;
    for (int first = 0; first < count; first += PANEL) {
        int below = 0;
        for (int i = 0; i < PANEL; i++) below += logits[first + i] < least;
        for (int token = first; below < PANEL && token < first + PANEL; token++) {
            logits[kept] = logits[token];
            tokens[kept] = token;
            kept += !(logits[kept] < least);
        }
    }
    for (int i = kept; i % LANES; i++) logits[i] = -INFINITY;
    return (Candidates){logits, tokens, kept};
}

static TARGET int draw(float *logits, int count, const Draw *rules, int32_t *scratch) {
    bool greedy = rules->temperature == 0;
    float top, least = floor_of_top(logits, count, greedy ? 1 : rules->top_k, &top);
    if (!isfinite(top)) return -1;
    Candidates c = gather(logits, count, least, scratch);
    if (!isfinite(exponentiate(logits, round_up(c.count, LANES), top, greedy ? 1 : 1 / rules->temperature)))
        return -1;
    if (greedy) return c.tokens[0];
    if (rules->top_k > 0) keep_heaviest(&c, rules->top_k, false);
    if (rules->top_p < 1) keep_heaviest(&c, rules->top_p * measure(&c, 0, true), true);
    double left = rules->uniform * measure(&c, 0, true);
    for (int i = 0; i < c.count; i++)
        if ((left -= c.weights[i]) < 0) return c.tokens[i];
    /* Rounding left a sliver of the total unclaimed, which goes to the likeliest. */
    drop_below(&c, 1);
    return c.tokens[0];
}
