/* A softmax over the vocabulary: its weights, or its logarithms. Each stretch is summed alone, on any thread. */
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
            const vec below = load(from + v * LANES) - peak;
            const vec weight = exponential(temperature == 1 ? below : below / temperature);
            if (weights && i + v * LANES < count) store_some(weights + i + v * LANES, weight, count - i - v * LANES);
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
        args->sums[i / STRETCH] = exponentiate_stretch(args->weights ? args->weights + i : NULL, args->logits + i,
                                                       min(STRETCH, stop - i), args->peak, args->temperature);
}

static void exponentiate(exponentiate_args *args) {
    pool_run(exponentiate_task, args, ceil_div(args->count, TASK_STRETCHES * STRETCH));
}

static float largest_of(const float *x, ptrdiff_t count) {
    enum { CHAINS = 4 };
    vec peaks[CHAINS];
    UNROLLED for (int c = 0; c < CHAINS; c++) peaks[c] = splat(-INFINITY);
    ptrdiff_t i = 0;
    for (; i + CHAINS * LANES <= count; i += CHAINS * LANES)
        UNROLLED for (int c = 0; c < CHAINS; c++) peaks[c] = larger(load(x + i + c * LANES), peaks[c]);
    float peak = -INFINITY;
    for (int lane = 0; lane < CHAINS * LANES; lane++) peak = fmaxf(peak, peaks[lane / LANES][lane % LANES]);
    for (; i < count; i++) peak = fmaxf(peak, x[i]);
    return peak;
}

static bool log_softmax(log_softmax_args *args) {
    const ptrdiff_t count = args->count, stretches = ceil_div(count, STRETCH);
    const float *logits = args->logits, peak = largest_of(logits, count);
    float *out = args->out, *sums = pool_scratch(stretches * sizeof(float));
    if (!sums) return false;
    exponentiate(&(exponentiate_args){NULL, sums, logits, count, peak, 1});
    double total = 0;
    for (ptrdiff_t i = 0; i < stretches; i++) total += sums[i];
    const float shift = log(total);
    for (ptrdiff_t i = 0; i < count; i++) out[i] = logits[i] - peak - shift;
    args->finite = isfinite(shift);
    return true;
}
