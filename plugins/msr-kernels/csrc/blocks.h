/* One tile of a product with weights in blocks.
 *
 * A tile holds each block of its outputs as planes of TILE values, one for each output: the fp16 scales, the
 * words of packed scales or the byte of an exponent, and then `bits` words for each group. So a vector's
 * lanes are outputs, and no sum runs across lanes. A group's word n holds inputs 4n to 4n + 3, a byte each.
 * Below 8 bits, four words hold the low nibbles of words n and n + 4, and later words the higher bits.
 *
 * The including file defines `dot`, which sums the products of `count` such words with their inputs, and
 * BYTE_OFFSET, which is 128 if it takes 8-bit weights as unsigned and else 0. Its `levels` turns each byte
 * into that entry of a table, plus `offset`.
 */

enum { MAX_GROUPS = 8, NEAR = 1024, FAR = 16384 };

/* Pages ahead, because mapped weights have small pages that are slow to look up. With AVX-512, one stage
 * straight into the first cache measured quicker than two. */
INLINE void fetch_ahead(const int8_t *w, size_t bytes) {
    UNROLL
    for (size_t line = 0; line < bytes; line += 64) {
        if (LANES < 16) __builtin_prefetch(w + FAR + line, 0, 2);
        __builtin_prefetch(w + (LANES < 16 ? NEAR : FAR / 2) + line);
    }
}

/* A weight is `scale * q - offset`. Q6_K has a pair for each half of a group, and the others for each group.
 */
typedef struct {
    _Alignas(64) float scale[2 * MAX_GROUPS][TILE], offset[2 * MAX_GROUPS][TILE];
} Scales;

INLINE Floats floats(Bits whole) { return __builtin_convertvector((Ints)whole, Floats); }

/* The bits of a weight once it is unpacked. */
INLINE int unpacked_bits(Encoding encoding) {
    return encoding == IQ4_NL || encoding == IQ4_XS ? 8 : encoding == MXFP4 ? 5 : BLOCK_TYPES[encoding].bits;
}

INLINE void read_scales(Encoding encoding, const int8_t *header, int lane, Scales *s) {
    BlockType type = BLOCK_TYPES[encoding];
    if (encoding == MXFP4) {
        /* The byte is a float's exponent. */
        Floats scale = (Floats)(load_bytes((const uint8_t *)header + lane) << 23) * 0.5f;
        store(s->scale[0] + lane, scale);
        store(s->offset[0] + lane, scale * (float)MXFP4_ZERO);
        return;
    }
    const Half *halves = (const Half *)header + lane;
    const uint32_t *words = (const uint32_t *)header + type.halves * TILE / 2 + lane;
    Floats first = load_halves(halves), second = load_halves(halves + (type.halves - 1) * TILE);
    if (type.groups == 1) {
        store(s->scale[0] + lane, first);
        float zero = unpacked_bits(encoding) == 8 ? BYTE_OFFSET : 1 << (type.bits - 1);
        if (encoding == Q4_1)
            store(s->offset[0] + lane, -second);
        else
            store(s->offset[0] + lane, first * zero);
    } else if (encoding == IQ4_XS) {
        /* Six bits each: a nibble of the word, and two bits of the second half. */
        Bits low = *(const Bits *)words,
             high = __builtin_convertvector(*(const Shorts *)(halves + TILE), Bits);
        UNROLL
        for (int i = 0; i < MAX_GROUPS; i++) {
            Floats scale = first * floats(((low >> 4 * i & 15) | (high >> 2 * i & 3) << 4) - 32);
            store(s->scale[i] + lane, scale);
            store(s->offset[i] + lane, scale * (float)BYTE_OFFSET);
        }
    } else if (encoding == Q6_K) {
        UNROLL
        for (int i = 0; i < 2 * MAX_GROUPS; i++) {
            Ints byte = (Ints)(*(const Bits *)(words + i / 4 * TILE) << (24 - i % 4 * 8)) >> 24;
            store(s->scale[i] + lane, first * floats((Bits)byte));
            store(s->offset[i] + lane, first * floats((Bits)byte) * 32);
        }
    } else {
        /* Six bits each. The last four groups' are split: a nibble of the third word, and two spare bits. */
        Bits a = *(const Bits *)words, b = *(const Bits *)(words + TILE),
             c = *(const Bits *)(words + 2 * TILE);
        Bits scales[2] = {a, (c & 0x0f0f0f0f) | (a >> 2 & 0x30303030)};
        Bits offsets[2] = {b, (c >> 4 & 0x0f0f0f0f) | (b >> 2 & 0x30303030)};
        UNROLL
        for (int i = 0; i < MAX_GROUPS; i++) {
            store(s->scale[i] + lane, first * floats(scales[i / 4] >> i % 4 * 8 & 63));
            store(s->offset[i] + lane, second * floats(offsets[i / 4] >> i % 4 * 8 & 63));
        }
    }
}

INLINE void unpack(Encoding encoding, const uint32_t *planes, Bits *w) {
    int bits = BLOCK_TYPES[encoding].bits;
    UNROLL
    for (int n = 0; n < 8; n++) {
        if (bits == 8) {
            w[n] = *(const Bits *)(planes + n * TILE) ^ BYTE_OFFSET * 0x01010101u;
            continue;
        }
        w[n] = *(const Bits *)(planes + n % 4 * TILE) >> n / 4 * 4 & 0x0f0f0f0f;
        if (unpacked_bits(encoding) == 8) w[n] = levels(w[n], IQ4_LEVELS, BYTE_OFFSET);
        if (encoding == MXFP4) w[n] = levels(w[n], MXFP4_LEVELS, 0);
        if (bits == 4) continue;
        Bits high = *(const Bits *)(planes + (bits == 5 ? 4 : 4 + n / 4) * TILE);
        int at = bits == 5 ? n : n % 4 * 2;
        w[n] |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & (bits == 5 ? 0x10101010 : 0x30303030);
    }
}

/* Adds one group's products. The weights are unpacked once, and stay in registers for all the tokens. */
INLINE void add_group(Encoding encoding, const uint32_t *planes, const Scales *s, int group, int lane,
                      const Group *x, int tokens, float (*sums)[TILE]) {
    int bits = unpacked_bits(encoding), halved = encoding == Q6_K, index = group << halved;
    Bits w[VECTORS][8];
    UNROLL
    for (int v = 0; v < VECTORS; v++) unpack(encoding, planes + lane + v * LANES, w[v]);
    for (const Group *end = x + tokens; x < end; x++, sums++) {
        UNROLL
        for (int v = 0; v < VECTORS; v++) {
            int at = lane + v * LANES;
            Floats sum = load(*sums + at);
            Floats scaled = floats(dot(w[v], x->values, 8 >> halved, bits)) * load(s->scale[index] + at);
            if (halved) {
                scaled += floats(dot(w[v] + 4, x->values + 16, 4, bits)) * load(s->scale[index + 1] + at);
                sum -= load(s->offset[index] + at) * x->half_sums[0];
                sum -= load(s->offset[index + 1] + at) * x->half_sums[1];
            } else if (bits < 8 || BYTE_OFFSET) {
                sum -= load(s->offset[index] + at) * x->sum;
            }
            store(*sums + at, sum + scaled * x->scale);
        }
    }
}

INLINE void sum_encoded(Encoding encoding, const int8_t *w, const Group *x, int stride, int inputs,
                        int tokens, float (*sums)[TILE]) {
    BlockType type = BLOCK_TYPES[encoding];
    size_t header = header_bytes(type) * TILE, group_bytes = 4 * type.bits * TILE;
    Scales scales;
    memset(sums, 0, tokens * sizeof *sums);
    for (int first = 0; first < inputs; first += type.groups * GROUP) {
        fetch_ahead(w, header);
        for (int lane = 0; lane < TILE; lane += LANES) read_scales(encoding, w, lane, &scales);
        w += header;
        for (int group = 0; group < type.groups; group++, w += group_bytes, x += stride) {
            fetch_ahead(w, group_bytes);
            for (int lane = 0; lane < TILE; lane += VECTORS * LANES)
                add_group(encoding, (const uint32_t *)w, &scales, group, lane, x, tokens, sums);
        }
    }
}

static TARGET __attribute__((noinline)) void sum_blocks(Encoding encoding, const int8_t *w, const Group *x,
                                                        int stride, int inputs, int tokens,
                                                        float (*sums)[TILE]) {
#define ENCODED(name) \
    case name: return sum_encoded(name, w, x, stride, inputs, tokens, sums);
    switch (encoding) {
        ENCODED(Q4_0)
        ENCODED(Q4_1)
        ENCODED(Q8_0)
        ENCODED(Q4_K)
        ENCODED(Q5_K)
        ENCODED(Q6_K)
        ENCODED(Q5_0)
        ENCODED(IQ4_NL)
        ENCODED(IQ4_XS)
        ENCODED(MXFP4)
        default: break;
    }
}

static TARGET void widen(Encoding encoding, const int8_t *tiles, int output, int inputs, float *out) {
    BlockType type = BLOCK_TYPES[encoding];
    int own = output % TILE, lane = own / LANES * LANES;
    const int8_t *w = tiles + (output - own) * row_bytes(encoding, inputs);
    bool is_signed = unpacked_bits(encoding) == 8 && !BYTE_OFFSET;
    Scales s;
    for (float *end = out + inputs; out < end;) {
        read_scales(encoding, w, lane, &s);
        w += header_bytes(type) * TILE;
        for (int group = 0; group < type.groups; group++, w += 4 * type.bits * TILE) {
            Bits words[8];
            unpack(encoding, (const uint32_t *)w + lane, words);
            for (int i = 0; i < GROUP; i++) {
                uint8_t q = words[i / 4][own - lane] >> i % 4 * 8;
                int index = encoding == Q6_K ? 2 * group + i / 16 : group;
                *out++ = s.scale[index][own] * (is_signed ? (int8_t)q : q) - s.offset[index][own];
            }
        }
    }
}
