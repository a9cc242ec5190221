/* One tile of a matrix product. The including file defines `sum_tile`, which gives INT8's integer sums. */

static TARGET void finish_token(const Product *product, int tile, int token, const float *sums) {
    float *y = product->y + (size_t)token * product->y_stride;
    int first = tile * TILE;
    const float *bias = product->matrix->bias + first;
    Epilogue epilogue = product->epilogue;
    if (epilogue >= GATE_SILU) {
        for (int i = 0; i < PANEL; i += LANES) {
            Floats gate = load(sums + i) + load(bias + i),
                   up = load(sums + PANEL + i) + load(bias + PANEL + i);
            gate = epilogue == GATE_SILU ? silu(gate) : epilogue == GATE_GELU ? gelu(gate) : gelu_tanh(gate);
            store(y + tile * PANEL + i, gate * up);
        }
        return;
    }
    for (int i = 0; i < TILE && first + i < product->matrix->outputs; i += LANES) {
        Floats value = load(sums + i) + load(bias + i);
        if (epilogue == ADD) value += load(y + first + i);
        store(y + first + i, value);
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
        for (int token = 0; token < tokens; token++) finish_token(product, tile, first + token, sums[token]);
    }
}
