#include "team.h"

#include <stdatomic.h>
#include <stdint.h>

Parallel team_parallel;

/* A thread starts on its own run of tasks, which reads memory in order, and then helps with the others'. */
typedef struct {
    _Alignas(64) atomic_int next;
    int end;
} Run;

typedef struct {
    Task task;
    const void *job;
    Run *runs;
    int threads;
    atomic_int joined;
} Team;

static void work(void *argument) {
    Team *team = argument;
    int thread = atomic_fetch_add(&team->joined, 1);
    for (int offset = 0; offset < team->threads; offset++) {
        Run *run = &team->runs[(thread + offset) % team->threads];
        for (int index; (index = atomic_fetch_add(&run->next, 1)) < run->end;)
            team->task(team->job, index, thread);
    }
}

void team_run(int threads, Task task, const void *job, int count) {
    if (threads <= 1 || count <= 1 || !team_parallel) {
        for (int index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    Run runs[threads];
    for (int64_t thread = 0; thread < threads; thread++) {
        atomic_init(&runs[thread].next, count * thread / threads);
        runs[thread].end = count * (thread + 1) / threads;
    }
    team_parallel(work, &(Team){task, job, runs, threads}, threads, 0);
}
