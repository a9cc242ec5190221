/* One pass of any mix of prompt tokens and decoded tokens through the model. */
#include <math.h>
#include <string.h>

#include "decoder.h"

/* Work on fewer tokens than this is quicker done than shared. */
enum { TOKENS_WORTH_SHARING = 4 };

typedef struct {
    Decoder *decoder;
    const Entry *entries;
    int tokens;
    const Layer *layer;
} Pass;

typedef struct {
    Decoder *decoder;
    const float *input;
    Norm norm;
    Product product;
} Projection;

typedef struct {
    Decoder *decoder;
    Norm norm;
    float gain;
} Update;

static const Norm NO_NORM;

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
    if (p->norm.weight) {
        d->kernels->norm(input, p->norm.weight, p->norm.eps, width, scratch_of(d, thread));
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

static void project(const Pass *pass, const float *input, Norm norm, const Matrix *matrix, Epilogue epilogue,
                    float *y, int y_stride) {
    Decoder *d = pass->decoder;
    Product product = {matrix, d->x, d->x_scale, d->groups, pass->tokens, epilogue, y, y_stride};
    Projection job = {d, input, norm, product};
    each_token(d, quantize_token, &job, pass->tokens);
    pool_run(d->pool, multiply_tile, &job, round_up(matrix->outputs, TILE) / TILE);
}

static void add_token(const void *job, int token, int thread) {
    const Update *u = job;
    const Decoder *d = u->decoder;
    size_t width = d->sizes.hidden;
    float *restrict update = d->update + token * width, *restrict residual = d->residual + token * width;
    if (u->norm.weight) d->kernels->norm(update, u->norm.weight, u->norm.eps, width, update);
    for (size_t i = 0; i < width; i++) residual[i] += update[i] * u->gain;
}

/* Ends a half of a layer: adds its last product to the stream, after any norm and the layer's gain. */
static void project_back(const Pass *pass, const float *input, const Matrix *matrix, Norm after) {
    Decoder *d = pass->decoder;
    Update update = {d, after, pass->layer->plan.gain};
    bool direct = !after.weight && update.gain == 1;
    project(pass, input, NO_NORM, matrix, direct ? ADD : STORE, direct ? d->residual : d->update,
            d->sizes.hidden);
    if (!direct) each_token(d, add_token, &update, pass->tokens);
}

static Half *cache_of(const Layer *layer, int kv_head) {
    return layer->cache->data + layer->cache_offset + kv_head * head_halves(&layer->plan);
}

static const int32_t *blocks_of(const Pass *pass, int token) {
    return pass->layer->cache->table + pass->entries[token].row * pass->decoder->row_blocks;
}

/* Once for all layers. A table of every position would cost a long `max_seq` memory and start time. */
static void find_turns(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    for (const Rope *rope = d->ropes; rope < d->ropes + d->sizes.ropes; rope++) {
        float *turns = rope->turns + (size_t)token * 2 * rope->count;
        for (int i = 0; i < rope->count; i++) {
            float angle = pass->entries[token].position * rope->frequencies[i];
            turns[i] = cosf(angle) * rope->gain;
            turns[rope->count + i] = sinf(angle) * rope->gain;
        }
    }
}

static void rotate(const Pass *pass, int token, float *restrict head, Norm norm, float gain) {
    const Decoder *d = pass->decoder;
    const Rope *rope = &d->ropes[pass->layer->plan.rope];
    int width = pass->layer->plan.head_dim, half = rope->count;
    const float *cos = rope->turns + (size_t)token * 2 * half, *sin = cos + half;
    if (norm.weight) d->kernels->norm(head, norm.weight, norm.eps, width, head);
    for (int i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = (low * cos[i] - high * sin[i]) * gain;
        head[half + i] = (high * cos[i] + low * sin[i]) * gain;
    }
    for (int i = 2 * half; i < width; i++) head[i] *= gain;
}

static float *heads_of(const Pass *pass, int token) {
    return pass->decoder->qkv + (size_t)token * pass->layer->qkv.outputs;
}

static void remember_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Kernels *kernels = pass->decoder->kernels;
    const Layer *layer = pass->layer;
    const Plan *p = &layer->plan;
    int width = p->head_dim, position = pass->entries[token].position;
    float *queries = heads_of(pass, token), *keys = queries + p->heads * width,
          *values = keys + p->kv_heads * width;
    for (int head = 0; head < p->heads; head++)
        rotate(pass, token, queries + head * width, layer->q_norm, p->scale);
    for (int head = 0; head < p->kv_heads; head++) {
        Half key[MAX_HEAD_DIM];
        Half *block =
            cache_of(layer, head) + blocks_of(pass, token)[position / BLOCK] * layer->cache->block_stride;
        rotate(pass, token, keys + head * width, layer->k_norm, 1);
        kernels->narrow(keys + head * width, width, key);
        for (int i = 0; i < width; i++) block[i * BLOCK + position % BLOCK] = key[i];
        kernels->narrow(values + head * width, width, block + (BLOCK + position % BLOCK) * width);
    }
}

static void attend_group(const void *job, int index, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const Plan *p = &pass->layer->plan;
    /* Neighbouring tasks are a prompt's tokens at one head, which read the same keys. */
    int token = index % pass->tokens, kv_head = index / pass->tokens, group = p->heads / p->kv_heads;
    int offset = kv_head * group * p->head_dim, position = pass->entries[token].position;
    int first = first_seen(position, p->window);
    d->kernels->attend(&(Attention){
        .queries = heads_of(pass, token) + offset,
        .cache = cache_of(pass->layer, kv_head),
        .blocks = blocks_of(pass, token) + first / BLOCK,
        .block_stride = pass->layer->cache->block_stride,
        .heads = group,
        .head_dim = p->head_dim,
        .start = first % BLOCK,
        .length = position + 1 - first / BLOCK * BLOCK,
        .cap = p->cap,
        .scores = scratch_of(d, thread),
        .out = d->attended + (size_t)token * p->heads * p->head_dim + offset,
    });
}

static void scale_logits(const void *job, int line, int thread) {
    const Decoder *d = job;
    d->kernels->scale(d->logits + (size_t)line * d->logits_stride, round_up(d->sizes.vocab, PANEL),
                      d->sizes.logit_gain, d->sizes.logit_cap);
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
    const Layer *last = d->layers + s->layers - 1;
    Pass pass = {d, entries, count, d->layers};
    memcpy(d->residual, embeds, (size_t)count * s->hidden * sizeof(float));
    each_token(d, find_turns, &pass, count);
    for (; pass.layer <= last; pass.layer++) {
        const Layer *layer = pass.layer;
        project(&pass, d->residual, layer->attention_norm, &layer->qkv, STORE, d->qkv, layer->qkv.outputs);
        each_token(d, remember_token, &pass, count);
        pool_run(d->pool, attend_group, &pass, count * layer->plan.kv_heads);
        if (layer == last) {
            /* The cache is now complete, and the rest only leads to logits. */
            keep_wanted(&pass, d->attended, layer->out.inputs);
            if (!(pass.tokens = keep_wanted(&pass, d->residual, s->hidden))) return;
        }
        project_back(&pass, d->attended, &layer->out, layer->after_attention);
        project(&pass, d->residual, layer->mlp_norm, &layer->gate_up, GATE_SILU + layer->plan.activation,
                d->inner, layer->down.inputs);
        project_back(&pass, d->inner, &layer->down, layer->after_mlp);
    }
    project(&pass, d->residual, d->final_norm, &d->head, STORE, d->logits, d->logits_stride);
    if (s->logit_gain != 1 || s->logit_cap) pool_run(d->pool, scale_logits, d, pass.tokens);
}
