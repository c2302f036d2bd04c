/* The barrier between the ranks of one host, over counters in memory that they share. */
#pragma once

#include <limits.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "arguments.h"
#include "pool.h"

/* The start of a rank's own cache line. */
typedef struct {
    _Atomic uint32_t arrivals, sleepers;
} rank_counter;

typedef struct {
    char *lines; /* a rank_counter at the start of each */
    ptrdiff_t line_bytes, ranks, rank;
} barrier_args;

static const double KEEP_GIL_SECONDS = 2e-3, KEEP_CORE_SECONDS = 50e-3;

/* Yielding is the quickest way to wait on a core of one's own. Beside a busy process it gives a whole time slice away
   at every barrier, while a sleeper is run as soon as it is woken. So a slow yield means sleeping for a while. */
static const double SLOW_YIELD_SECONDS = 1e-3, CROWDED_SECONDS = 0.1, CROWDED_SPIN_SECONDS = 50e-6;
static double crowded_until;

static void sleep_while(rank_counter *other, uint32_t behind) {
#ifdef __linux__
    other->sleepers++;
    syscall(SYS_futex, &other->arrivals, FUTEX_WAIT, behind, NULL, NULL, 0);
    other->sleepers--;
#else
    (void)other, (void)behind;
    nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
#endif
}

static uint32_t arrive(rank_counter *own) {
    const uint32_t behind = own->arrivals++;
#ifdef __linux__
    if (own->sleepers) syscall(SYS_futex, &own->arrivals, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#endif
    return behind;
}

/* Returns the seconds waited. A rank is never more than one barrier ahead of another, so counters may wrap around. */
static double meet(const barrier_args *args, bool holds_gil) {
    const uint32_t behind = arrive((rank_counter *)(args->lines + args->rank * args->line_bytes));
    const double start = seconds_now();
    double now = start, crowded = crowded_until;
    PyThreadState *released = NULL;
    for (ptrdiff_t index = 0; index < args->ranks; index++) {
        rank_counter *other = (rank_counter *)(args->lines + index * args->line_bytes);
        while (other->arrivals == behind) {
            const bool is_crowded = now < crowded;
            const bool sleeps = now - start > (is_crowded ? CROWDED_SPIN_SECONDS : KEEP_CORE_SECONDS);
            if (holds_gil && !released && (sleeps || now - start > KEEP_GIL_SECONDS)) released = PyEval_SaveThread();
            if (sleeps) sleep_while(other, behind);
            else if (!is_crowded) relax(start);
            const double before = now;
            now = seconds_now();
            if (!sleeps && now - before > SLOW_YIELD_SECONDS) crowded = now + CROWDED_SECONDS;
        }
    }
    if (released) PyEval_RestoreThread(released);
    crowded_until = crowded;
    return now - start;
}
