/* The weights of a softmax over the vocabulary. Each stretch of them is summed alone, so threads change no bit. */
#pragma once

#include "functions.h"
#include "pool.h"

enum { TASK_STRETCHES = 16 };

static float exponentiate_stretch(float *weights, const float *logits, ptrdiff_t count, float peak, float temperature) {
    panel_sums sums = {0};
    for (ptrdiff_t i = 0; i < count; i += PANEL) {
        float tail[PANEL];
        const float *from = logits + i;
        if (count - i < PANEL) {
            for (int lane = 0; lane < PANEL; lane++) tail[lane] = i + lane < count ? from[lane] : -INFINITY;
            from = tail;
        }
        EACH_VEC(v) {
            const vec weight = exponential((load(from + v * LANES) - peak) / temperature);
            if (i + v * LANES < count) store_some(weights + i + v * LANES, weight, count - i - v * LANES);
            sums.parts[v] += weight;
        }
    }
    return sum_lanes(&sums);
}

static void exponentiate_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const exponentiate_args *args = context;
    const ptrdiff_t stop = min(args->count, (task + 1) * TASK_STRETCHES * STRETCH);
    for (ptrdiff_t i = task * TASK_STRETCHES * STRETCH; i < stop; i += STRETCH)
        args->sums[i / STRETCH] = exponentiate_stretch(args->weights + i, args->logits + i, min(STRETCH, stop - i),
                                                       args->peak, args->temperature);
}

static void exponentiate(exponentiate_args *args) {
    pool_run(exponentiate_task, args, ceil_div(args->count, TASK_STRETCHES * STRETCH));
}
