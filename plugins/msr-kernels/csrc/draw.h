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

static TARGET int draw(float *logits, int count, const Draw *rules, int32_t *scratch) {
    float top = largest(logits, count);
    if (!isfinite(top)) return -1;
    if (rules->temperature == 0) {
        int token = 0;
        while (logits[token] != top) token++;
        return token;
    }
    if (!isfinite(exponentiate(logits, count, top, 1 / rules->temperature))) return -1;
    Candidates c = {logits, scratch, count};
    for (int token = 0; token < count; token++) c.tokens[token] = token;
    if (rules->top_k > 0) keep_heaviest(&c, rules->top_k, false);
    if (rules->top_p < 1) keep_heaviest(&c, rules->top_p * measure(&c, 0, true), true);
    double left = rules->uniform * measure(&c, 0, true);
    for (int i = 0; i < c.count; i++)
        if ((left -= c.weights[i]) < 0) return c.tokens[i];
    /* Rounding left a sliver of the total unclaimed, which goes to the likeliest. */
    drop_below(&c, 1);
    return c.tokens[0];
}
