/* A layer's attention: its heads are normalised, turned and cached, and then they read the cache. */
#include <math.h>
#include <string.h>

#include "pass.h"

static const AttentionPlan *plan_of(const Pass *pass) { return &pass->layer->plan.attention; }

/* From one head's queries to the next's. Any gate lies between. */
static int query_stride(const AttentionPlan *p) { return p->head_dim * (1 + p->gated); }

static Half *cache_of(const Layer *layer, int kv_head) {
    return layer->cache->data + layer->offset + kv_head * head_halves(&layer->plan.attention);
}

static const int32_t *blocks_of(const Pass *pass, int token) {
    return pass->layer->cache->table + entry_of(pass, token)->row * pass->decoder->row_blocks;
}

static void find_token_turns(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    for (const Rope *rope = d->ropes; rope < d->ropes + d->sizes.ropes; rope++) {
        float *turns = rope->turns + (size_t)token * 2 * rope->count;
        for (int i = 0; i < rope->count; i++) {
            float angle = pass->inputs->entries[token].turns[rope->axes[i]] * rope->frequencies[i];
            turns[i] = cosf(angle) * rope->gain;
            turns[rope->count + i] = sinf(angle) * rope->gain;
        }
    }
}

/* Once for all layers. A table of every position would cost a long `max_seq` memory and start time. */
void find_turns(const Pass *pass) { each_token(pass->decoder, find_token_turns, pass, pass->tokens); }

static void rotate(const Pass *pass, int token, float *restrict head, Norm norm, float gain) {
    const Decoder *d = pass->decoder;
    const Rope *rope = &d->ropes[plan_of(pass)->rope];
    int width = plan_of(pass)->head_dim, half = rope->count;
    const float *cos = rope->turns + (size_t)d->origins[token] * 2 * half, *sin = cos + half;
    normed(d, head, norm, width, head);
    for (int i = 0; i < half; i++) {
        float low = head[i], high = head[half + i];
        head[i] = (low * cos[i] - high * sin[i]) * gain;
        head[half + i] = (high * cos[i] + low * sin[i]) * gain;
    }
    for (int i = 2 * half; i < width; i++) head[i] *= gain;
}

static void cache_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const Layer *layer = pass->layer;
    const AttentionPlan *p = plan_of(pass);
    int width = p->head_dim, position = entry_of(pass, token)->position;
    float *keys = projected_of(pass, token) + p->heads * query_stride(p),
          *values = p->values_are_keys ? keys : keys + p->kv_heads * width;
    for (int head = 0; head < p->kv_heads; head++) {
        Half key[MAX_HEAD_DIM];
        float value[MAX_HEAD_DIM];
        Half *block =
            cache_of(layer, head) + blocks_of(pass, token)[position / BLOCK] * layer->cache->block_stride;
        d->kernels->narrow(normed(d, values + head * width, layer->v_norm, width, value), width,
                           block + (BLOCK + position % BLOCK) * width);
        rotate(pass, token, keys + head * width, layer->k_norm, 1);
        d->kernels->narrow(keys + head * width, width, key);
        for (int i = 0; i < width; i++) block[i * BLOCK + position % BLOCK] = key[i];
    }
}

void cache_tokens(const Pass *pass) {
    if (plan_of(pass)->shares == NONE) each_token(pass->decoder, cache_token, pass, pass->tokens);
}

/* The tasks of one token at one key-value head. */
static int bundles_of(const AttentionPlan *p) {
    return round_up(p->heads / p->kv_heads, HEADS_AT_ONCE) / HEADS_AT_ONCE;
}

/* A head with keys of its own would load each for one product, so neighbouring tokens share the loads. */
static bool joins_last(const Pass *pass, int token) {
    const AttentionPlan *p = plan_of(pass);
    if (p->heads != p->kv_heads || p->sees_ahead || pass->layer->sinks) return false;
    if (token % HEADS_AT_ONCE == 0 || token == pass->tokens) return false;
    const Entry *own = entry_of(pass, token), *last = entry_of(pass, token - 1);
    return own->row == last->row && own->position == last->position + 1 &&
           first_seen(own->position, p->window) == 0;
}

static void attend_bundle(const void *job, int index, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const Layer *layer = pass->layer;
    const AttentionPlan *p = plan_of(pass);
    /* Neighbouring tasks are a prompt's tokens at one head, which read the same keys. */
    int bundles = bundles_of(p), token = index / bundles % pass->tokens,
        kv_head = index / bundles / pass->tokens;
    if (joins_last(pass, token)) return;
    int tokens = 1;
    while (joins_last(pass, token + tokens)) tokens++;
    int group = p->heads / p->kv_heads, within = index % bundles * HEADS_AT_ONCE;
    int head = kv_head * group + within, heads = least(group - within, HEADS_AT_ONCE);
    const Entry *entry = entry_of(pass, token + tokens - 1);
    int first = first_seen(entry->position, p->window), width = p->head_dim, stride = query_stride(p);
    float *queries = projected_of(pass, token) + head * stride, *out = mixed_of(pass, token) + head * width;
    int count = heads * tokens, apart = tokens > 1 ? layer->out.inputs : width;
    if (tokens > 1) stride = layer->into.outputs;
    for (int n = 0; n < count; n++)
        rotate(pass, token + n % tokens, queries + n * stride, layer->q_norm, p->scale);
    d->kernels->attend(&(Attention){
        .queries = queries,
        .cache = cache_of(layer, kv_head),
        .blocks = blocks_of(pass, token) + first / BLOCK,
        .block_stride = layer->cache->block_stride,
        .heads = count,
        .head_dim = width,
        .start = first % BLOCK,
        .length = (p->sees_ahead ? entry->last_seen : entry->position) + 1 - first / BLOCK * BLOCK,
        .cap = p->cap,
        .scores = scratch_of(d, thread),
        .out = out,
        .stride = stride,
        .sinks = layer->sinks ? layer->sinks + head : NULL,
        .token_stride = tokens > 1 ? apart : 0,
    });
    for (int n = 0; p->gated && n < count; n++)
        d->kernels->gate((Gate){SIGMOID}, queries + n * stride + width, out + n * apart, width,
                         out + n * apart);
}

void attend_tokens(const Pass *pass) {
    const AttentionPlan *p = plan_of(pass);
    pool_run(pass->decoder->pool, attend_bundle, pass, pass->tokens * p->kv_heads * bundles_of(p));
}
