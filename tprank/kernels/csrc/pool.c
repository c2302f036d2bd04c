#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

enum {
    MAX_THREADS = 1024,
    NEIGHBOURS = 3,          /* whose tasks a thread takes when its own are done */
    MOST_AHEAD = 384 * 1024, /* bytes that a waiting thread prefetches: well within a second-level cache */
    AHEAD_AT_ONCE = 2048,    /* between two looks at what it waits for */
    LINE = 64,
};
static const double SPIN_SECONDS = 10e-6;
static const double AWAKE_SECONDS = 2e-3; /* longer than the gap between two steps */

/* A job's number and its count of tasks; or how many of a thread's share of them were taken, from each end. */
typedef struct {
    _Alignas(8) uint32_t number;
    uint16_t count, stolen;
} tally;

static bool same_job(tally a, tally b) { return a.number == b.number; }

typedef struct {
    _Alignas(64) _Atomic tally claimed; /* of its share; none, if the number is an earlier job's */
    _Alignas(64) void *scratch;
    size_t scratch_bytes;
    pthread_t handle;
} worker;

static struct {
    _Atomic tally job;
    pool_task task;
    void *context;
    ptrdiff_t first; /* of the caller's tasks, of which a job has no more than a tally can count */
    _Alignas(64) const char *_Atomic ahead;
    _Atomic ptrdiff_t ahead_bytes;
    _Alignas(64) _Atomic ptrdiff_t unfinished;
    _Alignas(64) _Atomic int sleepers;
    _Atomic bool closing;
    _Atomic int threads;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    worker workers[MAX_THREADS];
} pool = {.threads = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static _Thread_local int own_thread; /* 0 for any caller */
static _Thread_local bool is_in_task;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

void pool_read_ahead(const char *from, ptrdiff_t bytes) {
    if (from == pool.ahead) return;
    atomic_store_explicit(&pool.ahead_bytes, bytes, memory_order_relaxed);
    atomic_store_explicit(&pool.ahead, from, memory_order_relaxed);
}

static void read_ahead(void) {
    static _Thread_local const char *last;
    static _Thread_local ptrdiff_t done;
    const char *from = pool.ahead;
    const ptrdiff_t share = pool.ahead_bytes / pool.threads;
    if (from != last) last = from, done = 0;
    for (const ptrdiff_t stop = done + AHEAD_AT_ONCE; done < stop && done < share && done < MOST_AHEAD; done += LINE)
        __builtin_prefetch(from + own_thread * share + done, 0, 2);
}

double relax(double start) {
    read_ahead();
    double waited = seconds_now() - start;
    if (waited > SPIN_SECONDS) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    return waited;
}

static ptrdiff_t share_start(tally job, ptrdiff_t share) {
    const int threads = pool.threads;
    return (job.count * share + threads - 1) / threads;
}

/* The first task that is left of a thread's share, or for a thief the last; or -1. A job that has such a task is not
   over, so its fields may be read. */
static ptrdiff_t claim(tally job, int share, bool steals) {
    const ptrdiff_t first = share_start(job, share), stop = share_start(job, share + 1);
    _Atomic tally *claimed = &pool.workers[share].claimed;
    for (tally seen = *claimed; same_job(pool.job, job);) {
        tally taken = same_job(seen, job) ? seen : (tally){.number = job.number};
        if (taken.count + taken.stolen >= stop - first) break;
        const ptrdiff_t index = steals ? stop - ++taken.stolen : first + taken.count++;
        if (atomic_compare_exchange_weak(claimed, &seen, taken)) return index;
    }
    return -1;
}

/* A thread's own share comes first. So it reads one run of a matmul's weights, and the rows that it wrote itself. The
   caller goes on to all others, and waits for tasks, not for threads: a thread that has no core delays nobody. */
static void run_tasks(tally job) {
    const int thread = own_thread, shares = thread && pool.threads > NEIGHBOURS ? 1 + NEIGHBOURS : pool.threads;
    ptrdiff_t done = 0;
    is_in_task = true;
    for (int nth = 0; nth < shares && (!nth || pool.unfinished > done); nth++)
        for (ptrdiff_t index; (index = claim(job, (thread + nth) % pool.threads, nth)) >= 0; done++)
            pool.task(pool.context, pool.first + index, thread);
    is_in_task = false;
    if (done) pool.unfinished -= done;
}

static bool idle(tally last) { return same_job(pool.job, last) && !pool.closing; }

static void *serve(void *thread) {
    own_thread = (int)(intptr_t)thread;
    for (tally last = {0}; !pool.closing; run_tasks(last = pool.job)) {
        for (const double start = seconds_now(); idle(last);) {
            if (relax(start) < AWAKE_SECONDS) continue;
            pthread_mutex_lock(&pool.lock);
            pool.sleepers++;
            if (idle(last)) pthread_cond_wait(&pool.wake, &pool.lock);
            pool.sleepers--;
            pthread_mutex_unlock(&pool.lock);
        }
    }
    return NULL;
}

static void wake_all(void) {
    pthread_mutex_lock(&pool.lock);
    pthread_cond_broadcast(&pool.wake);
    pthread_mutex_unlock(&pool.lock);
}

static tally publish(pool_task task, void *context, ptrdiff_t first, uint16_t count) {
    const tally last = pool.job, job = {last.number + 1, count, 0};
    atomic_store_explicit(&pool.unfinished, count, memory_order_relaxed);
    pool.task = task, pool.context = context, pool.first = first;
    pool.job = job;
    if (pool.sleepers) wake_all();
    return job;
}

void pool_run(pool_task task, void *context, ptrdiff_t count) {
    if (pool_threads() == 1 || count <= 1) {
        for (ptrdiff_t index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    for (ptrdiff_t first = 0; first < count; first += UINT16_MAX) {
        run_tasks(publish(task, context, first, count - first < UINT16_MAX ? count - first : UINT16_MAX));
        for (double start = seconds_now(); pool.unfinished;) relax(start);
    }
}

int pool_threads(void) { return is_in_task ? 1 : pool.threads; }

int pool_resize(int threads) {
    if (threads < 1 || threads > MAX_THREADS) return EINVAL;
    pool.closing = true;
    wake_all();
    for (int thread = 1; thread < pool.threads; thread++) pthread_join(pool.workers[thread].handle, NULL);
    pool.threads = 1;
    pool.closing = false;
    publish(NULL, NULL, 0, 0); /* or new threads would find tasks of the last job in their new shares */

    /* New threads inherit the mask: signals are for the interpreter's threads. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = 0;
    while (pool.threads < threads && !error) {
        error = pthread_create(&pool.workers[pool.threads].handle, NULL, serve, (void *)(intptr_t)pool.threads);
        pool.threads += !error;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return error;
}

void *pool_scratch(size_t bytes) {
    worker *own = &pool.workers[own_thread];
    if (bytes > own->scratch_bytes || !own->scratch) {
        free(own->scratch);
        own->scratch_bytes = (2 * bytes / 64 + 1) * 64;
        own->scratch = aligned_alloc(64, own->scratch_bytes);
    }
    return own->scratch;
}
