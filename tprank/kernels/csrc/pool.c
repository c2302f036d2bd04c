#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_THREADS = 1024 };
static const double SPIN_SECONDS = 10e-6;
static const double AWAKE_SECONDS = 2e-3; /* longer than the gap between two steps */

static struct {
    pool_task task;
    void *context;
    ptrdiff_t count;
    _Alignas(64) _Atomic ptrdiff_t unclaimed;
    _Alignas(64) _Atomic ptrdiff_t unfinished;
    _Alignas(64) _Atomic int sleepers;
    _Atomic bool closing;
    int threads;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t handles[MAX_THREADS];
} pool = {.threads = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

double relax(double start) {
    double waited = seconds_now() - start;
    if (waited > SPIN_SECONDS) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return waited;
}

/* A job is read only after one of its tasks is claimed, so it can't be replaced meanwhile. The caller waits for
   tasks, not for threads: a thread that has no core delays nobody. */
static void run_tasks(int thread) {
    ptrdiff_t left = pool.unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
        pool.task(pool.context, pool.count - left, thread);
        pool.unfinished--;
        left = pool.unclaimed;
    }
}

static bool idle(void) { return pool.unclaimed == 0 && !pool.closing; }

static void *serve(void *thread) {
    while (!pool.closing) {
        run_tasks((int)(intptr_t)thread);
        double start = seconds_now();
        while (idle()) {
            if (relax(start) < AWAKE_SECONDS) continue;
            pthread_mutex_lock(&pool.lock);
            pool.sleepers++;
            if (idle()) pthread_cond_wait(&pool.wake, &pool.lock);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.lock);
            break;
        }
    }
    return NULL;
}

static void wake_all(void) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
}

void pool_run(pool_task task, void *context, ptrdiff_t count) {
    if (pool.threads == 1 || count == 1) {
        for (ptrdiff_t index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    pool.task = task;
    pool.context = context;
    pool.count = count;
    pool.unfinished = count;
    pool.unclaimed = count;
    if (pool.sleepers) wake_all();
    run_tasks(0);
    for (double start = seconds_now(); pool.unfinished;) relax(start);
}

int pool_threads(void) { return pool.threads; }

int pool_resize(int threads) {
    if (threads < 1 || threads > MAX_THREADS) return EINVAL;
    pool.closing = true;
    wake_all();
    while (pool.threads > 1) pthread_join(pool.handles[--pool.threads], NULL);
    pool.closing = false;

    /* New threads inherit the mask: signals are for the interpreter's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = 0;
    while (pool.threads < threads && !error) {
        error = pthread_create(&pool.handles[pool.threads], NULL, serve, (void *)(intptr_t)pool.threads);
        pool.threads += !error;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

void *pool_scratch(size_t bytes) {
    static void *memory;
    static size_t size;
    if (bytes > size || !memory) {
        free(memory);
        size = (2 * bytes / 64 + 1) * 64;
        memory = aligned_alloc(64, size);
    }
    return memory;
}
