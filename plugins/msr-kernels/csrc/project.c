/* Shares products among the threads, which round the inputs by rows and then multiply by tiles. */
#include <string.h>

#include "pass.h"

enum {
    TOKENS_WORTH_SHARING = 4, /* work on fewer than this is quicker done than shared */
    BAND = 2 * TILE_TOKENS,   /* lines that stay in the second cache while every tile reads them */
};

typedef struct {
    Decoder *decoder;
    const Projection *projection;
    int tiles;
} Job;

void each_token(const Decoder *d, Task task, const void *job, int tokens) {
    if (tokens >= TOKENS_WORTH_SHARING)
        pool_run(d->pool, task, job, tokens);
    else
        for (int token = 0; token < tokens; token++) task(job, token, 0);
}

/* A run's groups lie together, as [inputs / GROUP][count]. */
static Group *groups_of(const Decoder *d, const Run *run) {
    return d->groups + (size_t)run->first * (run->matrix->inputs / GROUP);
}

static void round_row(const void *given, int row, int thread) {
    const Job *job = given;
    const Projection *p = job->projection;
    Decoder *d = job->decoder;
    size_t width = d->runs->matrix->inputs;
    const int32_t *lines = p->lines ? p->lines + row * p->copies : &row;
    const float *x = normed(d, p->input + row * width, p->norm, width, scratch_of(d, thread));
    if (d->runs->matrix->parts->encoding == INT8) {
        int16_t *first = d->x + *lines * width;
        d->x_scale[*lines] = d->kernels->quantize(x, width, first);
        for (int copy = 1; copy < p->copies; copy++) {
            memcpy(d->x + lines[copy] * width, first, width * sizeof *first);
            d->x_scale[lines[copy]] = d->x_scale[*lines];
        }
        return;
    }
    const Run *run = &d->runs[d->run_of[*lines]];
    Group *first = groups_of(d, run) + *lines - run->first;
    d->kernels->quantize_groups(x, width, first, run->count);
    for (int copy = 1; copy < p->copies; copy++) {
        const Run *other = &d->runs[d->run_of[lines[copy]]];
        Group *to = groups_of(d, other) + lines[copy] - other->first;
        for (size_t group = 0; group < width / GROUP; group++)
            to[group * other->count] = first[group * run->count];
    }
}

static void multiply_tile(const void *given, int index, int thread) {
    const Job *job = given;
    const Projection *p = job->projection;
    const Decoder *d = job->decoder;
    const Run *run = &d->runs[index / job->tiles];
    size_t first = run->first;
    Product product = {
        .matrix = run->matrix,
        .x = d->x + first * run->matrix->inputs,
        .x_scale = d->x_scale + first,
        .groups = groups_of(d, run),
        .tokens = run->count,
        .epilogue = p->epilogue,
        .y = p->y + first * p->y_stride,
        .y_stride = p->y_stride,
        .gate = p->gate,
    };
    d->kernels->multiply(&product, index % job->tiles);
}

void project_runs(Decoder *d, const Projection *p) {
    Job job = {d, p, round_up(d->runs->matrix->outputs, TILE) / TILE};
    for (int run = 0; run < p->runs; run++)
        for (int line = 0; line < d->runs[run].count; line++) d->run_of[d->runs[run].first + line] = run;
    each_token(d, round_row, &job, p->rows);
    pool_run(d->pool, multiply_tile, &job, p->runs * job.tiles);
}

void project(const Pass *pass, const Matrix *matrix, Projection p) {
    p.rows = pass->tokens, p.runs = round_up(p.rows, BAND) / BAND, p.lines = NULL, p.copies = 1;
    for (int run = 0, first = 0; run < p.runs; run++) {
        int count = (p.rows - first) / (p.runs - run);
        pass->decoder->runs[run] = (Run){matrix, first, count};
        first += count;
    }
    project_runs(pass->decoder, &p);
}
