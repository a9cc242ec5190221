/* One pass of any mix of prompt tokens and decoded tokens through the model. */
#include <math.h>
#include <string.h>

#include "decoder.h"

/* Work on fewer tokens than this is quicker done than shared. */
enum { TOKENS_WORTH_SHARING = 4 };

typedef struct {
    Decoder *decoder;
    const Entry *entries;
    int tokens, layer;
} Pass;

typedef struct {
    Decoder *decoder;
    const float *input, *norm;
    Product product;
} Projection;

static void each_token(Decoder *d, Task task, const void *job, int tokens) {
    if (tokens >= TOKENS_WORTH_SHARING)
        pool_run(d->pool, task, job, tokens);
    else
        for (int token = 0; token < tokens; token++) task(job, token, 0);
}

static void quantize_token(const void *job, int token, int thread) {
    const Projection *p = job;
    Decoder *d = p->decoder;
    size_t width = p->product.matrix->inputs;
    const float *input = p->input + token * width;
    if (p->norm) {
        d->kernels->norm(input, p->norm, d->sizes.eps, width, scratch_of(d, thread));
        input = scratch_of(d, thread);
    }
    if (p->product.matrix->parts->encoding == INT8)
        d->x_scale[token] = d->kernels->quantize(input, width, d->x + token * width);
    else
        d->kernels->quantize_groups(input, width, d->groups + token, p->product.tokens);
}

static void multiply_tile(const void *job, int tile, int thread) {
    const Projection *p = job;
    p->decoder->kernels->multiply(&p->product, tile);
}

static void project(const Pass *pass, const float *input, const float *norm, const Matrix *matrix,
                    Epilogue epilogue, float *y, int y_stride) {
    Decoder *d = pass->decoder;
    Product product = {matrix, d->x, d->x_scale, d->groups, pass->tokens, epilogue, y, y_stride};
    Projection job = {d, input, norm, product};
    each_token(d, quantize_token, &job, pass->tokens);
    pool_run(d->pool, multiply_tile, &job, round_up(matrix->outputs, TILE) / TILE);
}

static Half *cache_of(const Pass *pass, int kv_head) {
    const Decoder *d = pass->decoder;
    size_t head = (size_t)pass->layer * d->sizes.kv_heads + kv_head;
    return d->cache + head * 2 * BLOCK * d->sizes.head_dim;
}

static const int32_t *blocks_of(const Pass *pass, int token) {
    return pass->decoder->blocks + pass->entries[token].row * pass->decoder->row_blocks;
}

static void rotate(const Decoder *d, float *restrict head, const float *norm, int position, float gain) {
    int width = d->sizes.head_dim, half = width / 2;
    const float *cos = d->rope + (size_t)position * width, *sin = cos + half;
    if (norm) d->kernels->norm(head, norm, d->sizes.eps, width, head);
    for (int i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = (low * cos[i] - high * sin[i]) * gain;
        head[half + i] = (high * cos[i] + low * sin[i]) * gain;
    }
}

static float *heads_of(const Pass *pass, int token) {
    return pass->decoder->qkv + (size_t)token * pass->decoder->layers->qkv.outputs;
}

static void remember_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const Sizes *s = &d->sizes;
    const Layer *layer = &d->layers[pass->layer];
    int width = s->head_dim, position = pass->entries[token].position;
    float *queries = heads_of(pass, token), *keys = queries + s->heads * width,
          *values = keys + s->kv_heads * width;
    for (int head = 0; head < s->heads; head++)
        rotate(d, queries + head * width, layer->q_norm, position, 1 / sqrtf(width));
    for (int head = 0; head < s->kv_heads; head++) {
        Half key[MAX_HEAD_DIM];
        Half *block = cache_of(pass, head) + blocks_of(pass, token)[position / BLOCK] * d->block_stride;
        rotate(d, keys + head * width, layer->k_norm, position, 1);
        d->kernels->narrow(keys + head * width, width, key);
        for (int i = 0; i < width; i++) block[i * BLOCK + position % BLOCK] = key[i];
        d->kernels->narrow(values + head * width, width, block + (BLOCK + position % BLOCK) * width);
    }
}

static void attend_group(const void *job, int index, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const Sizes *s = &d->sizes;
    /* Neighbouring tasks are a prompt's tokens at one head, which read the same keys. */
    int token = index % pass->tokens, kv_head = index / pass->tokens, group = s->heads / s->kv_heads;
    int offset = kv_head * group * s->head_dim;
    d->kernels->attend(&(Attention){
        .queries = heads_of(pass, token) + offset,
        .cache = cache_of(pass, kv_head),
        .blocks = blocks_of(pass, token),
        .block_stride = d->block_stride,
        .heads = group,
        .head_dim = s->head_dim,
        .length = pass->entries[token].position + 1,
        .scores = scratch_of(d, thread),
        .out = d->attended + (size_t)token * s->heads * s->head_dim + offset,
    });
}

/* Moves the rows of the wanted tokens to the front, and gives their number. */
static int keep_wanted(const Pass *pass, float *rows, size_t width) {
    int kept = 0;
    for (int token = 0; token < pass->tokens; token++)
        if (pass->entries[token].wanted)
            memmove(rows + kept++ * width, rows + token * width, width * sizeof(float));
    return kept;
}

void decoder_forward(Decoder *d, const Entry *entries, int count, const float *embeds) {
    const Sizes *s = &d->sizes;
    Pass pass = {d, entries, count, 0};
    memcpy(d->residual, embeds, (size_t)count * s->hidden * sizeof(float));
    for (; pass.layer < s->layers; pass.layer++) {
        const Layer *layer = &d->layers[pass.layer];
        project(&pass, d->residual, layer->attention_norm, &layer->qkv, STORE, d->qkv, layer->qkv.outputs);
        each_token(d, remember_token, &pass, count);
        pool_run(d->pool, attend_group, &pass, count * s->kv_heads);
        if (pass.layer == s->layers - 1) {
            /* The cache is now complete, and the rest only leads to logits. */
            keep_wanted(&pass, d->attended, layer->out.inputs);
            if (!(pass.tokens = keep_wanted(&pass, d->residual, s->hidden))) return;
        }
        project(&pass, d->attended, NULL, &layer->out, ADD, d->residual, s->hidden);
        project(&pass, d->residual, layer->mlp_norm, &layer->gate_up, GATE, d->inner, s->intermediate);
        project(&pass, d->inner, NULL, &layer->down, ADD, d->residual, s->hidden);
    }
    project(&pass, d->residual, d->final_norm, &d->head, STORE, d->logits, d->logits_stride);
}
