/* Sampling: one thread takes a row of logits to its token. Nothing is sorted.

   Top-k and top-p each keep the values from some edge up, and a bisection finds it. A token is then the one at which the
   kept weights, in the order of their ids, reach the random share of their sum. Sums go by lanes within a stretch, and
   in double precision from one stretch to the next, so all sets add alike. */
#pragma once

#include <float.h>

#include "softmax.h"

enum { FEW = 1024 }; /* values between a bisection's bounds, at which it goes on with those alone */

/* Of the values that reach some floor. */
typedef struct {
    double sum;
    ptrdiff_t count;
} tally;

INLINE tally tally_stretch(const float *values, ptrdiff_t count, float floor) {
    panel_sums sums = {0};
    bits counts = {0};
    ptrdiff_t i = 0;
    for (; i + PANEL <= count; i += PANEL) EACH_VEC(v) {
        const vec value = load(values + i + v * LANES);
        const bits reaches = (bits)(value >= floor);
        sums.parts[v] += (vec)((bits)value & reaches), counts -= reaches;
    }
    tally result = {sum_lanes(&sums), 0};
    for (int lane = 0; lane < LANES; lane++) result.count += counts[lane];
    for (; i < count; i++)
        if (values[i] >= floor) result.sum += values[i], result.count++;
    return result;
}

static tally tally_of(const float *values, ptrdiff_t count, float floor) {
    tally total = {0};
    for (ptrdiff_t i = 0; i < count; i += STRETCH) {
        const tally part = tally_stretch(values + i, min(STRETCH, count - i), floor);
        total.sum += part.sum, total.count += part.count;
    }
    return total;
}

/* Floats as integers of the same order, in which both zeros are 0. */
INLINE int64_t ordinal_of(float value) {
    int32_t word;
    memcpy(&word, &value, sizeof word);
    return word < 0 ? -(int64_t)(word & INT32_MAX) : word;
}

INLINE float float_at(int64_t ordinal) {
    const uint32_t word = ordinal < 0 ? (uint32_t)-ordinal | 1u << 31 : (uint32_t)ordinal;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}

/* Copies the values from `low` up to but without `high`. */
static void copy_between(float *to, const float *values, ptrdiff_t count, float low, float high) {
    for (ptrdiff_t first = 0; first < count; first += LANES) {
        const vec value = load_some(values + first, count - first);
        if (!any_above(where((value >= low) & (value < high), splat(1), splat(0)), 0)) continue;
        for (ptrdiff_t i = first; i < min(count, first + LANES); i++)
            if (values[i] >= low && values[i] < high) *to++ = values[i];
    }
}

/* The highest floor from `low` to `peak`, the largest value, such that the values which reach it have the `needed` sum
   or count. It is `low` if none has. */
static float edge_of(const float *values, ptrdiff_t count, bool by_sum, double needed, float low, float peak) {
    float few[FEW];
    int64_t enough = ordinal_of(low), too_high = ordinal_of(peak) + 1;
    ptrdiff_t inside = tally_of(values, count, low).count;
    tally above = {0};
    while (too_high - enough > 1) {
        if (values != few && inside - above.count <= FEW) {
            copy_between(few, values, count, float_at(enough), float_at(too_high));
            values = few, count = inside - above.count, needed -= by_sum ? above.sum : above.count;
        }
        const int64_t middle = enough + (too_high - enough) / 2;
        const tally reached = tally_of(values, count, float_at(middle));
        if ((by_sum ? reached.sum : reached.count) >= needed) enough = middle, inside = reached.count;
        else too_high = middle, above = reached;
    }
    return float_at(enough);
}

/* The index at which the weights from `floor` up reach a share of their sum. The share becomes that of this weight. */
static ptrdiff_t locate(const float *weights, ptrdiff_t count, float floor, double *share) {
    double total = 0, before = 0;
    for (ptrdiff_t i = 0; i < count; i++) total += weights[i] >= floor ? weights[i] : 0;
    const double point = fmax(*share * total, DBL_MIN); /* above 0, so that no weight of 0 is chosen */
    ptrdiff_t index = 0;
    for (double after; index < count - 1; index++, before = after)
        if ((after = before + (weights[index] >= floor ? weights[index] : 0)) >= point) break;
    *share = fmin(1, (point - before) / weights[index]);
    return index;
}

/* `scratch` has room for a weight a token, and for two floats a stretch. */
static ptrdiff_t token_of(const float *logits, ptrdiff_t count, const draw *own, float *scratch) {
    const ptrdiff_t stretches = ceil_div(count, STRETCH);
    float *weights = scratch, *peaks = weights + count, *sums = peaks + stretches;
    ptrdiff_t best = 0;
    for (ptrdiff_t s = 0; s < stretches; s++) {
        peaks[s] = peak_of(logits + s * STRETCH, min(STRETCH, count - s * STRETCH));
        if (peaks[s] > peaks[best]) best = s;
    }
    const float peak = peaks[best];
    if (!isfinite(peak)) return -1;
    if (!(own->temperature > 0)) {
        for (best *= STRETCH; logits[best] != peak;) best++;
        return best;
    }

    /* At least k logits reach the kth largest of the stretches' peaks, which is quick to find. */
    float least_logit = -INFINITY;
    if (own->top_k >= 1 && own->top_k < count) {
        const float bound = edge_of(peaks, stretches, false, own->top_k, -INFINITY, peak);
        least_logit = edge_of(logits, count, false, own->top_k, bound, peak);
    }
    double total = 0;
    for (ptrdiff_t s = 0, first = 0; s < stretches; s++, first += STRETCH) {
        const ptrdiff_t length = min(STRETCH, count - first);
        const float *kept = logits + first;
        if (peaks[s] < least_logit) {
            memset(weights + first, 0, length * sizeof(float));
            sums[s] = 0;
            continue;
        }
        if (least_logit > -INFINITY) {
            for (ptrdiff_t i = 0; i < length; i++) weights[first + i] = kept[i] >= least_logit ? kept[i] : -INFINITY;
            kept = weights + first;
        }
        total += sums[s] = exponentiate_stretch(weights + first, kept, length, peak, own->temperature);
    }

    /* The largest weight is 1. Those below `slight` can't together outweigh what top-p leaves out. */
    float floor = own->min_p;
    if (own->top_p < 1) {
        const float slight = fmax(FLT_MIN, (1 - own->top_p) * total / (2 * count));
        floor = fmaxf(floor, edge_of(weights, count, true, own->top_p * total, slight, 1));
    }
    for (ptrdiff_t s = 0, first = 0; floor > 0 && s < stretches; s++, first += STRETCH)
        if (sums[s] > 0) sums[s] = tally_stretch(weights + first, min(STRETCH, count - first), floor).sum;
    double share = own->uniform;
    const ptrdiff_t first = locate(sums, stretches, 0, &share) * STRETCH;
    return first + locate(weights + first, min(STRETCH, count - first), floor, &share);
}

INLINE ptrdiff_t sample_scratch(ptrdiff_t vocabulary) {
    return ceil_div(vocabulary + 2 * ceil_div(vocabulary, STRETCH), PANEL) * PANEL;
}

static void sample_task(void *context, ptrdiff_t index, int thread) {
    const sample_args *args = context;
    const matrix logits = args->logits;
    const draw *own = args->draws + index;
    float *scratch = args->scratch + thread * sample_scratch(logits.columns);
    args->tokens[index] = token_of(logits.data + (ptrdiff_t)own->row * logits.stride, logits.columns, own, scratch);
}

static bool sample(sample_args *args) {
    if (!(args->scratch = pool_scratch(pool_threads() * sample_scratch(args->logits.columns) * sizeof(float))))
        return false;
    pool_run(sample_task, args, args->count);
    return true;
}
