/* A fork-join thread pool in which the caller works too, and never waits for a worker that holds no task. */
#pragma once

typedef struct Pool Pool;

/* `thread` is below the pool's thread count, and names the caller's scratch memory. */
typedef void (*Task)(const void *job, int index, int thread);

/* NULL if memory or threads ran out. */
Pool *pool_open(int threads);
void pool_run(Pool *pool, Task task, const void *job, int count);
void pool_close(Pool *pool);
