#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Waits within a step are a few microseconds. A longer one suggests that the awaited thread has no core. */
#define SPIN_NS 10000
/* Long enough to bridge the Python between two steps. */
#define YIELD_NS 200000

/* A thread starts on its own run of tasks, which reads memory in order, and then helps with the others'. */
typedef struct {
    _Alignas(64) _Atomic uint64_t range; /* the end in the high half, the next task in the low half */
    Pool *pool;
    pthread_t thread;
} Share;

typedef struct {
    _Alignas(64) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Counter;

struct Pool {
    Counter jobs, finished;
    Task task;
    const void *job;
    atomic_bool closing;
    int threads;
    Share shares[];
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void advance(Counter *counter, unsigned by) {
    atomic_fetch_add(&counter->value, by);
    if (atomic_load(&counter->sleepers)) {
        pthread_mutex_lock(&counter->lock);
        pthread_mutex_unlock(&counter->lock);
        pthread_cond_broadcast(&counter->changed);
    }
}

static bool reached(Counter *counter, unsigned target) {
    return (int)(atomic_load(&counter->value) - target) >= 0;
}

static void await(Counter *counter, unsigned target) {
    if (reached(counter, target)) return;
    for (int64_t start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        for (int spin = 0; spin < 16; spin++) {
            if (reached(counter, target)) return;
            relax();
        }
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&counter->lock);
    atomic_fetch_add(&counter->sleepers, 1);
    while (!reached(counter, target)) pthread_cond_wait(&counter->changed, &counter->lock);
    atomic_fetch_sub(&counter->sleepers, 1);
    pthread_mutex_unlock(&counter->lock);
}

static int claim(Share *share) {
    uint64_t range = atomic_load(&share->range);
    while ((uint32_t)range < range >> 32)
        if (atomic_compare_exchange_weak(&share->range, &range, range + 1)) return (int)(uint32_t)range;
    return -1;
}

static void work(Pool *pool, int thread) {
    unsigned done = 0;
    for (int offset = 0; offset < pool->threads; offset++) {
        Share *share = &pool->shares[(thread + offset) % pool->threads];
        /* The job is read after the claim: it cannot end, and so cannot change, until this task is counted.
         */
        for (int index; (index = claim(share)) >= 0; done++) pool->task(pool->job, index, thread);
    }
    if (done) advance(&pool->finished, done);
}

static void *serve(void *argument) {
    Share *share = argument;
    Pool *pool = share->pool;
    for (unsigned seen = 0;;) {
        await(&pool->jobs, seen + 1);
        seen = atomic_load(&pool->jobs.value);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, (int)(share - pool->shares));
    }
}

void pool_run(Pool *pool, Task task, const void *job, int count) {
    if (pool->threads == 1 || count <= 1) {
        for (int index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    unsigned target = atomic_load(&pool->finished.value) + (unsigned)count;
    pool->task = task;
    pool->job = job;
    for (uint64_t thread = 0, first = 0; thread < (uint64_t)pool->threads; thread++) {
        uint64_t end = (count * (thread + 1) + pool->threads - 1) / pool->threads;
        atomic_store_explicit(&pool->shares[thread].range, end << 32 | first, memory_order_release);
        first = end;
    }
    advance(&pool->jobs, 1);
    work(pool, 0);
    await(&pool->finished, target);
}

static void stop(Pool *pool, int started) {
    atomic_store(&pool->closing, true);
    advance(&pool->jobs, 1);
    for (int thread = 1; thread < started; thread++) pthread_join(pool->shares[thread].thread, NULL);
    pthread_mutex_destroy(&pool->jobs.lock);
    pthread_cond_destroy(&pool->jobs.changed);
    pthread_mutex_destroy(&pool->finished.lock);
    pthread_cond_destroy(&pool->finished.changed);
    free(pool);
}

Pool *pool_open(int threads) {
    size_t size = sizeof(Pool) + threads * sizeof(Share);
    Pool *pool = aligned_alloc(64, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pthread_mutex_init(&pool->jobs.lock, NULL);
    pthread_cond_init(&pool->jobs.changed, NULL);
    pthread_mutex_init(&pool->finished.lock, NULL);
    pthread_cond_init(&pool->finished.changed, NULL);
    pool->threads = threads;
    for (int thread = 1; thread < threads; thread++) {
        Share *share = &pool->shares[thread];
        share->pool = pool;
        if (pthread_create(&share->thread, NULL, serve, share)) {
            stop(pool, thread);
            return NULL;
        }
    }
    return pool;
}

void pool_close(Pool *pool) { stop(pool, pool->threads); }
