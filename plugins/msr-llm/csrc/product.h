/* One tile of a matrix product. The including file defines `sum_tile`, which gives the integer sums. */

INLINE Floats scaled(const Matrix *matrix, const int32_t *sums, int output, float x_scale) {
    Floats sum = __builtin_convertvector(*(const Ints *)sums, Floats);
    return sum * x_scale * load(matrix->scale + output) + load(matrix->bias + output);
}

static TARGET void finish_token(const Product *product, int tile, int token, const int32_t *sums) {
    const Matrix *matrix = product->matrix;
    float *y = product->y + (size_t)token * product->y_stride, x_scale = product->x_scale[token];
    int first = tile * TILE;
    if (product->epilogue == GATE) {
        for (int i = 0; i < PANEL; i += LANES) {
            Floats gate = scaled(matrix, sums + i, first + i, x_scale);
            Floats up = scaled(matrix, sums + PANEL + i, first + PANEL + i, x_scale);
            store(y + tile * PANEL + i, gate / (1 + exponential(-gate)) * up);
        }
        return;
    }
    for (int i = 0; i < TILE && first + i < matrix->outputs; i += LANES) {
        Floats value = scaled(matrix, sums + i, first + i, x_scale);
        if (product->epilogue == ADD) value += load(y + first + i);
        store(y + first + i, value);
    }
}

static TARGET void multiply(const Product *product, int tile) {
    size_t inputs = product->matrix->inputs;
    const int8_t *weights = product->matrix->weights + tile * inputs * TILE;
    _Alignas(64) int32_t sums[TILE_TOKENS][TILE];
    for (int first = 0; first < product->tokens; first += TILE_TOKENS) {
        int tokens = product->tokens - first < TILE_TOKENS ? product->tokens - first : TILE_TOKENS;
        sum_tile(weights, product->x + first * inputs, inputs, tokens, sums);
        for (int token = 0; token < tokens; token++) finish_token(product, tile, first + token, sums[token]);
    }
}
