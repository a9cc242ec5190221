/* Conversions, norms and quantisation of one row, whose length is a whole number of panels. */

INLINE Floats load_as(const void *row, Format format, size_t index) {
    if (format == FP32) return load((const float *)row + index);
    const Half *from = (const Half *)row + index;
    if (format == FP16) return load_halves(from);
    return (Floats)(__builtin_convertvector(*(const Shorts *)from, Bits) << 16);
}

static TARGET void narrow(const float *x, int count, Half *out) {
    for (int i = 0; i < count; i += LANES) {
        Floats value = load(x + i), size = magnitude(value);
        size = where(size < 65504.0f, size, splat(65504));
        /* Scaling gives the float a half's exponent, subnormals included; what remains is to round. */
        Bits bits = (Bits)(size * 0x1p-112f);
        bits = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
        *(Shorts *)(out + i) = __builtin_convertvector(bits | ((Bits)value >> 16 & 0x8000), Shorts);
    }
}

static TARGET void norm(const float *x, const float *weight, float eps, int count, float *out) {
    Floats squares = {0};
    for (int i = 0; i < count; i += LANES) squares += load(x + i) * load(x + i);
    float gain = 1 / sqrtf(lane_sum(squares) / count + eps);
    for (int i = 0; i < count; i += LANES) store(out + i, load(x + i) * gain * load(weight + i));
}

static TARGET void scale_row(float *x, int count, float gain, float cap) {
    for (int i = 0; i < count; i += LANES) {
        Floats value = load(x + i) * gain;
        if (cap) value = capped(value, cap);
        store(x + i, value);
    }
}

static TARGET void add_row(const float *x, float gain, int count, float *sum) {
    for (int i = 0; i < count; i += LANES) store(sum + i, load(sum + i) + load(x + i) * gain);
}

static TARGET void gate_row(Gate gate, const float *gates, const float *x, int count, float *out) {
    for (int i = 0; i < count; i += LANES) store(out + i, gated(gate, load(gates + i), load(x + i)));
}

INLINE void score_as(const void *rows, Format format, const float *x, size_t inputs, float *out) {
    Floats sums[SCORED] = {0};
    for (size_t i = 0; i < inputs; i += LANES) {
        UNROLL
        for (int row = 0; row < SCORED; row++)
            sums[row] += load_as(rows, format, row * inputs + i) * load(x + i);
    }
    UNROLL
    for (int row = 0; row < SCORED; row++) out[row] = lane_sum(sums[row]);
}

static TARGET void score_rows(const void *rows, Format format, const float *x, int inputs, float *out) {
    if (format == BF16)
        score_as(rows, BF16, x, inputs, out);
    else
        score_as(rows, FP32, x, inputs, out);
}

static TARGET float quantize(const float *x, int count, int16_t *out) {
    Floats top = {0}, sum = {0};
    for (int i = 0; i < count; i += LANES) {
        top = larger(top, magnitude(load(x + i)));
        sum += magnitude(load(x + i));
    }
    /* The second bound keeps any sum of products with int8 weights inside 32 bits: 127 * 16e6 < 2^31. */
    float by_top = lane_max(top) / 32767 + 1e-30f, by_sum = lane_sum(sum) / 16e6f;
    float scale = by_top > by_sum ? by_top : by_sum, gain = 1 / scale;
    for (int i = 0; i < count; i += LANES)
        *(Shorts *)(out + i) = __builtin_convertvector(nearest(load(x + i) * gain), Shorts);
    return scale;
}

static TARGET void quantize_groups(const float *x, int count, Group *out, int stride) {
    for (const float *end = x + count; x < end; x += GROUP, out += stride) {
        Floats top = {0}, sums[2] = {0};
        for (int i = 0; i < GROUP; i += LANES) top = larger(top, magnitude(load(x + i)));
        float scale = out->scale = lane_max(top) / 127 + 1e-30f, gain = 1 / scale;
        int32_t whole[GROUP];
        UNROLL
        for (int i = 0; i < GROUP; i += LANES) {
            /* Not the integers, so that a value that is not a number still shows in the result. */
            sums[2 * i / GROUP] += load(x + i) * gain + ROUNDER - ROUNDER;
            *(Ints *)(whole + i) = nearest(load(x + i) * gain);
        }
        for (int i = 0; i < GROUP; i++) out->values[i] = (int8_t)whole[i];
        for (int half = 0; half < 2; half++) out->half_sums[half] = lane_sum(sums[half]) * scale;
        out->sum = out->half_sums[0] + out->half_sums[1];
    }
}

static TARGET void pack(const void *rows, Format format, int outputs, int inputs, int8_t *weights,
                        float *scale) {
    for (size_t output = 0; output < (size_t)outputs; output++) {
        Floats top = {0};
        for (int i = 0; i < inputs; i += LANES)
            top = larger(top, magnitude(load_as(rows, format, output * inputs + i)));
        float step = scale[output] = fmaxf(lane_max(top) / 127, 1e-30f);
        int8_t *column = weights + output / PANEL * PANEL * inputs + output % PANEL * 2;
        for (int i = 0; i < inputs; i += LANES) {
            Ints values = nearest(load_as(rows, format, output * inputs + i) / step);
            UNROLL
            for (int lane = 0; lane < LANES; lane++)
                column[(i + lane) / 2 * 2 * PANEL + lane % 2] = (int8_t)values[lane];
        }
    }
}
