/* Applies each row's sampling rules to its logits. */
#include <math.h>

#include "decoder.h"

/* Few tokens have marks, so they are looked for this many at a time. */
enum { RUN = 128 };

typedef struct {
    Decoder *decoder;
    const Choice *choices;
    int32_t *tokens;
} Job;

static uint64_t scramble(uint64_t x) {
    /* SplitMix64's output function. */
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static double uniform(const Sampler *sampler) {
    return (scramble(scramble(sampler->seed) + (sampler->count + 1) * 0x9e3779b97f4a7c15u) >> 11) * 0x1p-53;
}

/* Bars the tokens that the mask leaves out, and tells whether it leaves any that does not end the reply. */
static bool apply_mask(const Sampler *sampler, float *logits, int vocab) {
    bool goes_on = false;
    for (int first = 0; first < vocab; first += 32) {
        uint32_t word = sampler->allowed[first / 32];
        int count = vocab - first < 32 ? vocab - first : 32;
        if (word == UINT32_MAX && goes_on) continue;
        for (int bit = 0; bit < count; bit++)
            logits[first + bit] = word >> bit & 1 ? logits[first + bit] : -INFINITY;
        for (int bit = 0; word && !goes_on && bit < count; bit++)
            goes_on = word >> bit & 1 && !(sampler->marks[first + bit] & ENDS);
    }
    return goes_on;
}

/* For a token with a mark, which each one that was drawn has. `rules` are the marks that count. */
static float penalised(const Sampler *sampler, int token, int rules, float logit) {
    int marks = sampler->marks[token] & rules;
    if (marks & ENDS) return -INFINITY;
    if (marks) logit = logit < 0 ? logit * sampler->penalty : logit / sampler->penalty;
    if (counts_draws(sampler) && sampler->drawn[token])
        logit -= sampler->presence + sampler->frequency * sampler->drawn[token];
    return logit;
}

static void sample_row(const void *argument, int index, int thread) {
    const Job *job = argument;
    Decoder *d = job->decoder;
    Sampler *sampler = &d->samplers[job->choices[index].row];
    float *logits = d->logits + (size_t)job->choices[index].line * d->logits_stride;
    int vocab = d->sizes.vocab;
    bool may_go_on = !sampler->masked || apply_mask(sampler, logits, vocab);
    int rules =
        (sampler->penalty != 1 ? SEEN : 0) | (may_go_on && sampler->count < sampler->min_tokens ? ENDS : 0);
    for (int first = 0; (rules || counts_draws(sampler)) && first < vocab; first += RUN) {
        int end = vocab - first < RUN ? vocab : first + RUN;
        uint8_t any = 0;
        for (int token = first; token < end; token++) any |= sampler->marks[token];
        for (int token = first; any && token < end; token++)
            if (sampler->marks[token]) logits[token] = penalised(sampler, token, rules, logits[token]);
    }
    for (int token = vocab; token < d->logits_stride; token++) logits[token] = -INFINITY;
    Draw draw = {sampler->temperature, sampler->top_p, sampler->top_k, uniform(sampler)};
    int token = job->tokens[index] = d->kernels->draw(logits, d->logits_stride, &draw, scratch_of(d, thread));
    if (token >= 0) sampler->marks[token] |= SEEN;
    if (token >= 0 && counts_draws(sampler)) sampler->drawn[token]++;
    sampler->masked = false;
    sampler->count++;
}

void decoder_sample(Decoder *d, const Choice *choices, int count, int32_t *tokens) {
    pool_run(d->pool, sample_row, &(Job){d, choices, tokens}, count);
}
