/* Shares tasks among torch's OpenMP threads. Between its operators they spin, so others would lack cores. */
#pragma once

#include "pool.h"

/* `GOMP_parallel`, which GNU's, LLVM's and Intel's OpenMP all have. Until it is set, the caller works alone.
 */
typedef void (*Parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
extern Parallel team_parallel;

/* `threads` should be 1 or torch's count, since OpenMP ends and starts threads whenever that changes. */
void team_run(int threads, Task task, const void *job, int count);
