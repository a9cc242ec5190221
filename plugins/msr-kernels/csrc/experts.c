/* A mixture of experts. Tokens are sorted by the experts that they choose, so each of those is read once. */
#include <math.h>
#include <string.h>

#include "pass.h"

/* Tokens that stay in the second cache while every row of the router reads them. */
enum { ROUTED_AT_ONCE = 16 };

static const MixturePlan *plan_of(const Pass *pass) { return &pass->layer->plan.mixture; }

static float *routes_of(const Pass *pass, int token) {
    return pass->decoder->routes + (size_t)token * router_rows(plan_of(pass));
}

static void normalise_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    size_t width = d->sizes.hidden;
    Norm norm = pass->layer->mixture.router_norm;
    d->kernels->norm(d->residual + token * width, norm.weight, norm.eps, width, d->mixed + token * width);
}

static void score_experts(const void *job, int index, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const MixturePlan *p = plan_of(pass);
    size_t width = d->sizes.hidden;
    int tasks = router_rows(p) / SCORED, row = index % tasks * SCORED, first = index / tasks * ROUTED_AT_ONCE;
    const char *rows = (const char *)pass->layer->mixture.router + row * width * (p->format == FP32 ? 4 : 2);
    for (int token = first; token < least(first + ROUTED_AT_ONCE, pass->tokens); token++)
        d->kernels->score_rows(rows, p->format, d->mixed + token * width, width,
                               routes_of(pass, token) + row);
}

static void choose_experts(const void *job, int token, int thread) {
    const Pass *pass = job;
    const MixturePlan *p = plan_of(pass);
    const Mixture *mixture = &pass->layer->mixture;
    float *scores = routes_of(pass, token), *shares = pass->decoder->shares + token * p->chosen, total = 0;
    int32_t *chosen = pass->decoder->chosen + token * p->chosen;
    for (int expert = 0; expert < p->experts; expert++) {
        if (mixture->bias) scores[expert] += mixture->bias[expert];
        /* The best so far are kept in order. Scores that are not numbers still choose some. */
        int place = least(expert, p->chosen);
        for (; place && scores[expert] > scores[chosen[place - 1]]; place--)
            if (place < p->chosen) chosen[place] = chosen[place - 1];
        if (place < p->chosen) chosen[place] = expert;
    }
    float top = scores[*chosen];
    for (int n = 0; n < (p->normalise ? p->chosen : p->experts); n++)
        total += expf(scores[p->normalise ? chosen[n] : n] - top);
    for (int n = 0; n < p->chosen; n++)
        shares[n] = expf(scores[chosen[n]] - top) / total * (mixture->gains ? mixture->gains[chosen[n]] : 1);
}

/* Gives each choice a line, and each expert that was chosen a run of them. Returns the number of runs. */
static int sort_choices(const Pass *pass) {
    Decoder *d = pass->decoder;
    const MixturePlan *p = plan_of(pass);
    int32_t *next = memset(d->expert_lines, 0, p->experts * sizeof *next);
    int choices = pass->tokens * p->chosen, runs = 0;
    for (int choice = 0; choice < choices; choice++) next[d->chosen[choice]]++;
    for (int expert = 0, first = 0; expert < p->experts; expert++) {
        int count = next[expert];
        if (count) d->runs[runs++] = (Run){&pass->layer->mixture.experts[expert].gate_up, first, count};
        next[expert] = first;
        first += count;
    }
    for (int choice = 0; choice < choices; choice++) d->lines[choice] = next[d->chosen[choice]]++;
    return runs;
}

/* In the order of the token's own choices, so that no bit depends on the other tokens. */
static void sum_token(const void *job, int token, int thread) {
    const Pass *pass = job;
    const Decoder *d = pass->decoder;
    const MixturePlan *p = plan_of(pass);
    size_t width = d->sizes.hidden;
    bool has_shared = pass->layer->plan.mlp.width;
    float *update = d->update + token * width, *sum = has_shared ? scratch_of(d, thread) : update;
    memset(sum, 0, width * sizeof(float));
    for (int choice = token * p->chosen; choice < (token + 1) * p->chosen; choice++)
        d->kernels->add(d->results + d->lines[choice] * width, d->shares[choice], width, sum);
    normed(d, sum, pass->layer->mixture.after_experts, width, sum);
    if (!has_shared) return;
    normed(d, update, pass->layer->mixture.after_shared, width, update);
    if (p->gates_shared)
        d->kernels->scale(update, width, 1 / (1 + expf(-routes_of(pass, token)[p->experts])), 0);
    d->kernels->add(sum, 1, width, update);
}

void mix_experts(const Pass *pass) {
    Decoder *d = pass->decoder;
    const Mixture *mixture = &pass->layer->mixture;
    const MixturePlan *p = plan_of(pass);
    const MlpPlan *expert = &pass->layer->plan.expert;
    int tokens = pass->tokens;
    each_token(d, normalise_token, pass, tokens);
    pool_run(d->pool, score_experts, pass,
             round_up(tokens, ROUTED_AT_ONCE) / ROUTED_AT_ONCE * (router_rows(p) / SCORED));
    each_token(d, choose_experts, pass, tokens);
    int runs = sort_choices(pass);
    project_runs(
        d, &(Projection){d->residual, mixture->experts_norm, GATE, d->inner, expert->width, expert->gate,
                         .rows = tokens, .runs = runs, .lines = d->lines, .copies = p->chosen});
    /* An Mlp starts with its `gate_up`. */
    for (Run *run = d->runs; run < d->runs + runs; run++) run->matrix = &((const Mlp *)run->matrix)->down;
    project_runs(d, &(Projection){d->inner, NO_NORM, STORE, d->results, d->sizes.hidden,
                                  .rows = tokens * p->chosen, .runs = runs, .copies = 1});
    each_token(d, sum_token, pass, tokens);
}
