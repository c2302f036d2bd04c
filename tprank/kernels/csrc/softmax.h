/* A softmax over the vocabulary: its weights, or its logarithms. Each stretch is summed alone, on any thread. */
#pragma once

#include "functions.h"
#include "pool.h"

enum { TASK_STRETCHES = 16 };

typedef struct {
    float *sums; /* [count / STRETCH] */
    const float *logits;
    ptrdiff_t count;
    float peak;
} stretch_sums_args;

/* Returns the sum of exp((logit - peak) / temperature), and stores those weights unless that is NULL. */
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

static void sum_stretches(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const stretch_sums_args *args = context;
    const ptrdiff_t stop = min(args->count, (task + 1) * TASK_STRETCHES * STRETCH);
    for (ptrdiff_t i = task * TASK_STRETCHES * STRETCH; i < stop; i += STRETCH)
        args->sums[i / STRETCH] = exponentiate_stretch(NULL, args->logits + i, min(STRETCH, stop - i), args->peak, 1);
}

/* The largest of some logits; infinite if one is NaN. */
static float peak_of(const float *logits, ptrdiff_t count) {
    enum { CHAINS = 4 };
    vec peaks[CHAINS];
    bits any_nan = {0};
    UNROLLED for (int c = 0; c < CHAINS; c++) peaks[c] = splat(-INFINITY);
    ptrdiff_t i = 0;
    for (; i + CHAINS * LANES <= count; i += CHAINS * LANES) UNROLLED for (int c = 0; c < CHAINS; c++) {
        const vec value = load(logits + i + c * LANES);
        peaks[c] = larger(value, peaks[c]), any_nan |= (bits)(value != value);
    }
    const vec lanes = blend(any_nan, splat(INFINITY), larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
    float peak = largest_lane(lanes);
    for (; i < count; i++) peak = isnan(logits[i]) ? INFINITY : logits[i] > peak ? logits[i] : peak;
    return peak;
}

static bool log_softmax(log_softmax_args *args) {
    const ptrdiff_t count = args->count, stretches = ceil_div(count, STRETCH);
    const float *logits = args->logits, peak = peak_of(logits, count);
    float *out = args->out, *sums = pool_scratch(stretches * sizeof(float));
    if (!sums) return false;
    pool_run(sum_stretches, &(stretch_sums_args){sums, logits, count, peak}, ceil_div(stretches, TASK_STRETCHES));
    double total = 0;
    for (ptrdiff_t i = 0; i < stretches; i++) total += sums[i];
    const float shift = log(total);
    for (ptrdiff_t i = 0; i < count; i++) out[i] = logits[i] - peak - shift;
    args->finite = isfinite(shift);
    return true;
}
