/* One tile of a matrix product. The including file defines `sum_tile`, which gives INT8's integer sums. */

INLINE void finish(const Product *product, int tile, int first, int tokens, float (*sums)[TILE]) {
    const Matrix *matrix = product->matrix;
    int column = tile * TILE;
    for (int token = 0; token < tokens; token++) {
        float *y = product->y + (size_t)(first + token) * product->y_stride, *sum = sums[token];
        for (int i = 0; matrix->bias && i < TILE; i += LANES)
            store(sum + i, load(sum + i) + load(matrix->bias + column + i));
        if (product->epilogue == GATE) {
            for (int i = 0; i < PANEL; i += LANES)
                store(y + tile * PANEL + i, gated(product->gate, load(sum + i), load(sum + PANEL + i)));
            continue;
        }
        for (int i = 0; i < TILE && column + i < matrix->outputs; i += LANES) {
            Floats value = load(sum + i);
            if (product->epilogue == ADD) value += load(y + column + i);
            store(y + column + i, value);
        }
    }
}

static TARGET void sum_int8(const Product *product, const int8_t *weights, int tile, int first, int tokens,
                            float (*sums)[TILE]) {
    size_t inputs = product->matrix->inputs;
    const float *scale = product->matrix->scale + tile * TILE;
    _Alignas(64) int32_t whole[TILE_TOKENS][TILE];
    sum_tile(weights, product->x + first * inputs, inputs, tokens, whole);
    for (int token = 0; token < tokens; token++)
        for (int i = 0; i < TILE; i += LANES)
            store(sums[token] + i, floats(*(const Bits *)(whole[token] + i)) *
                                       product->x_scale[first + token] * load(scale + i));
}

static TARGET void multiply(const Product *product, int tile) {
    const Part *part = product->matrix->parts;
    int inputs = product->matrix->inputs, own = tile;
    while (own >= part->tiles) own -= part++->tiles;
    const int8_t *weights = part->weights + own * row_bytes(part->encoding, inputs) * TILE;
    _Alignas(64) float sums[TILE_TOKENS][TILE];
    for (int first = 0; first < product->tokens; first += TILE_TOKENS) {
        int tokens = product->tokens - first < TILE_TOKENS ? product->tokens - first : TILE_TOKENS;
        if (part->encoding == INT8)
            sum_int8(product, weights, tile, first, tokens, sums);
        else
            sum_blocks(part->encoding, weights, product->groups + first, product->tokens, inputs, tokens,
                       sums);
        finish(product, tile, first, tokens, sums);
    }
}
