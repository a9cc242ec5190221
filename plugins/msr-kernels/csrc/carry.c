/* A layer that keeps a state. A task takes some channels, or a head, through all of a request's tokens. */
#include <string.h>

#include "pass.h"

enum { CHANNELS_AT_ONCE = 512 };

typedef struct {
    const Pass *pass;
    int requests;
} Job;

/* Tokens whose state goes from one slot into another, and then stays there. */
typedef struct {
    int first, tokens;
    const float *source; /* NULL for zeros */
    float *target;
} Stretch;

static Stretch stretch_from(const Pass *pass, int first, int end) {
    const States *states = &pass->decoder->states;
    const Entry *entry = entry_of(pass, first);
    int tokens = 1;
    while (first + tokens < end && entry_of(pass, first + tokens)->source == entry->target &&
           entry_of(pass, first + tokens)->target == entry->target)
        tokens++;
    float *data = states->data + pass->layer->offset;
    return (Stretch){first, tokens, entry->source == NONE ? NULL : data + entry->source * states->stride,
                     data + entry->target * states->stride};
}

static void convolve_stretch(const Pass *pass, Stretch s, int channel) {
    const Layer *layer = pass->layer;
    const StatePlan *p = &layer->plan.state;
    size_t channels = p->channels;
    float *x = projected_of(pass, s.first) + channel;
    Convolution c = {
        .x = x,
        .y = x,
        .stride = layer->into.outputs,
        .y_stride = layer->into.outputs,
        .tokens = s.tokens,
        .width = least(CHANNELS_AT_ONCE, channels - channel),
        .taps = layer->taps + channel,
        .bias = layer->tap_bias ? layer->tap_bias + channel : NULL,
        .tap_count = p->taps,
        .channels = channels,
        .source = (s.source ? s.source : s.target) + channel,
        .target = s.target + channel,
    };
    if (!p->value_heads) {
        c.before = x, c.after = x + channels, c.x = x + 2 * channels;
        c.y = mixed_of(pass, s.first) + channel, c.y_stride = channels;
    }
    for (int tap = 0; !s.source && tap < p->taps - 1; tap++)
        memset(c.target + tap * channels, 0, c.width * sizeof(float));
    pass->decoder->kernels->convolve(&c);
}

static void learn_stretch(const Pass *pass, Stretch s, int head) {
    const Decoder *d = pass->decoder;
    const Layer *layer = pass->layer;
    const StatePlan *p = &layer->plan.state;
    int key_head = p->tiled ? head % p->key_heads : head / (p->value_heads / p->key_heads),
        width = p->value_dim;
    size_t size = p->key_dim * width, offset = recent_floats(p) + head * size;
    const float *x = projected_of(pass, s.first), *gates = x + p->channels,
                *strengths = gates + p->value_heads * width;
    Delta delta = {
        .queries = x + key_head * p->key_dim,
        .keys = x + (p->key_heads + key_head) * p->key_dim,
        .values = x + 2 * p->key_heads * p->key_dim + head * width,
        .strengths = strengths + head,
        .steps = strengths + p->value_heads + head,
        .y = mixed_of(pass, s.first) + head * width,
        .stride = layer->into.outputs,
        .y_stride = layer->out.inputs,
        .tokens = s.tokens,
        .key_dim = p->key_dim,
        .value_dim = width,
        .decay = layer->decay[head],
        .step_bias = layer->step_bias[head],
        .source = (s.source ? s.source : s.target) + offset,
        .target = s.target + offset,
    };
    if (!s.source) memset(delta.target, 0, size * sizeof(float));
    d->kernels->delta(&delta);
    for (int token = 0; token < s.tokens; token++) {
        float *y = delta.y + token * delta.y_stride;
        normed(d, y, layer->result_norm, width, y);
        d->kernels->gate((Gate){SILU}, gates + token * delta.stride + head * width, y, width, y);
    }
}

static void each_stretch(const Pass *pass, int request, void (*work)(const Pass *, Stretch, int), int part) {
    const int32_t *starts = pass->decoder->starts + request;
    for (int first = starts[0]; first < starts[1];) {
        Stretch stretch = stretch_from(pass, first, starts[1]);
        work(pass, stretch, part);
        first += stretch.tokens;
    }
}

static void convolve_channels(const void *given, int index, int thread) {
    const Job *job = given;
    each_stretch(job->pass, index % job->requests, convolve_stretch,
                 index / job->requests * CHANNELS_AT_ONCE);
}

static void learn_head(const void *given, int index, int thread) {
    const Job *job = given;
    int heads = job->pass->layer->plan.state.value_heads;
    each_stretch(job->pass, index / heads, learn_stretch, index % heads);
}

void carry_states(const Pass *pass) {
    Decoder *d = pass->decoder;
    const StatePlan *p = &pass->layer->plan.state;
    Job job = {pass, 0};
    for (int token = 0; token < pass->tokens; token++)
        if (!token || entry_of(pass, token)->row != entry_of(pass, token - 1)->row)
            d->starts[job.requests++] = token;
    d->starts[job.requests] = pass->tokens;
    pool_run(d->pool, convolve_channels, &job,
             job.requests * (round_up(p->channels, CHANNELS_AT_ONCE) / CHANNELS_AT_ONCE));
    pool_run(d->pool, learn_head, &job, job.requests * p->value_heads);
}
