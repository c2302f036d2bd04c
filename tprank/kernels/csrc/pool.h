/* The threads of one rank. One caller at a time: the GIL sees to that, except in a replay or at load. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* `thread` is below pool_threads(), and no two tasks that run at once have the same. */
typedef void (*pool_task)(void *context, ptrdiff_t index, int thread);

/* Sets the number of threads, the caller included. Returns 0, or an errno value if one could not start. */
int pool_resize(int threads);

/* The threads that `pool_run` would use. Within a task that is only the task's own. */
int pool_threads(void);

/* Runs task(context, index, thread) for every index below `count`, and returns when all have finished. */
void pool_run(pool_task task, void *context, ptrdiff_t count);

/* At least `bytes` of cache-aligned memory, valid until this thread's next call; NULL if there is none. */
void *pool_scratch(size_t bytes);

/* Names the memory that is read next, in equal shares: a thread that waits prefetches the start of its own. The memory
   need not outlive this. */
void pool_read_ahead(const char *from, ptrdiff_t bytes);

double seconds_now(void);

/* One turn of a wait that began at `start`: a short spin at first, later the core is offered to others.
   Returns the seconds waited so far. */
double relax(double start);
