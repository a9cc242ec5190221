/* From GGUF's blocks to the tiles that blocks.h reads. No weight or scale changes, and none grows. */
#include <string.h>

#include "kernels.h"

/* Where a block's fields start. */
static const struct {
    int halves, words, weights;
} FIELDS[ENCODINGS] = {
    [Q4_0] = {0, 0, 2},   [Q4_1] = {0, 0, 4},     [Q8_0] = {0, 0, 2}, [Q4_K] = {0, 4, 16},
    [Q5_K] = {0, 4, 48},  [Q6_K] = {208, 192, 0}, [Q5_0] = {0, 0, 6}, [IQ4_NL] = {0, 0, 2},
    [IQ4_XS] = {0, 4, 8}, [MXFP4] = {0, 0, 1},
};

static void read_group(Encoding encoding, const uint8_t *restrict block, int group, uint8_t *restrict q) {
    const uint8_t *low = block + FIELDS[encoding].weights;
    if (encoding == Q8_0) {
        memcpy(q, low, GROUP);
    } else if (encoding == Q6_K) {
        const uint8_t *high = block + 128 + group / 4 * 32;
        low += group / 4 * 64 + group % 2 * 32;
        for (int i = 0; i < GROUP; i++)
            q[i] = (low[i] >> (group & 2) * 2 & 15) | (high[i] >> group % 4 * 2 & 3) << 4;
    } else if (encoding == Q4_K || encoding == Q5_K) {
        for (int i = 0; i < GROUP; i++) q[i] = low[group / 2 * 32 + i] >> group % 2 * 4 & 15;
        if (encoding == Q5_K)
            for (int i = 0; i < GROUP; i++) q[i] |= (block[16 + i] >> group & 1) << 4;
    } else {
        low += group * 16;
        for (int i = 0; i < 16; i++) q[i] = low[i] & 15, q[16 + i] = low[i] >> 4;
        if (encoding == Q5_0) {
            uint32_t fifths;
            memcpy(&fifths, block + 2, sizeof fifths);
            for (int i = 0; i < GROUP; i++) q[i] |= (fifths >> i & 1) << 4;
        }
    }
}

static void write_group(int bits, const uint8_t *q, uint8_t *planes) {
    uint32_t w[8], words[8] = {0};
    memcpy(w, q, GROUP);
    for (int n = 0; n < 8; n++) {
        if (bits == 8) words[n] = w[n];
        if (bits < 8) words[n % 4] |= (w[n] & 0x0f0f0f0f) << n / 4 * 4;
        if (bits == 5) words[4] |= (w[n] >> 4 & 0x01010101) << n;
        if (bits == 6) words[4 + n / 4] |= (w[n] >> 4 & 0x03030303) << n % 4 * 2;
    }
    for (int n = 0; n < bits; n++) memcpy(planes + 4 * TILE * n, words + n, 4);
}

void pack_blocks(Encoding encoding, const uint8_t *rows, int outputs, int inputs, uint8_t *tiles) {
    BlockType type = BLOCK_TYPES[encoding];
    size_t row = row_bytes(encoding, inputs), size = row_bytes(encoding, type.groups * GROUP);
    for (size_t output = 0; output < (size_t)outputs; output++) {
        size_t lane = output % TILE;
        uint8_t *to = tiles + (output - lane) * row, q[GROUP];
        for (const uint8_t *end = rows + row; rows < end; rows += size) {
            for (int i = 0; i < type.halves; i++, to += 2 * TILE)
                memcpy(to + 2 * lane, rows + FIELDS[encoding].halves + 2 * i, 2);
            for (int i = 0; i < type.words; i++, to += 4 * TILE)
                memcpy(to + 4 * lane, rows + FIELDS[encoding].words + 4 * i, 4);
            for (int i = 0; i < type.bytes; i++, to += TILE) to[lane] = rows[i];
            for (int group = 0; group < type.groups; group++, to += 4 * TILE * type.bits) {
                read_group(encoding, rows, group, q);
                write_group(type.bits, q, to + 4 * lane);
            }
        }
    }
}
