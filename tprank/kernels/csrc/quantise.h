/* Rounding weights to 8 or 4 bits. A lane takes one group.

   It tries several grids around the plain min-max one, refits each to its own codes by weighted least squares, and
   keeps the closest. Nothing is fused and sums run in order, so every set, and the reference, finds the same codes. */
#pragma once

#include "pool.h"
#include "simd.h"

enum { GRIDS = 15, TASK_GROUPS = 256 };

typedef struct {
    vec values[GROUP], importance[GROUP];
    float lowest, highest; /* codes */
} lane_groups;

INLINE vec nearest(vec x, float lowest, float highest) {
    return smaller(larger(x, splat(lowest)), splat(highest)) + ROUNDER - ROUNDER;
}

/* The scale and the zero point of the best grid: a weight is about scale * (code - zero). */
INLINE void search(const lane_groups *g, bool nibbles, vec *scale, vec *zero) {
    vec low = splat(0), high = splat(0), total = splat(0), sum = splat(0), best = splat(0);
    for (int i = 0; i < GROUP; i++) {
        low = smaller(low, g->values[i]), high = larger(high, g->values[i]);
        total += g->importance[i], sum += g->importance[i] * g->values[i];
    }
    const vec range = larger(nibbles ? high - low : larger(high, -low), splat(0x1p-60f));
    *scale = range / g->highest, *zero = nibbles ? -low / *scale : splat(0);
    for (int grid = 0; grid < GRIDS; grid++) {
        const vec inverse = (nibbles ? 14.5f + 0.5f * (grid / 3) : 127.25f - 0.5f * grid) / range;
        const vec shift = nibbles ? 7.25f + 0.25f * (grid % 3) - (high + low) * 0.5f * inverse : splat(0);
        vec codes = splat(0), squares = splat(0), products = splat(0);
        for (int i = 0; i < GROUP; i++) {
            const vec code = nearest(g->values[i] * inverse + shift, g->lowest, g->highest);
            const vec weighted = g->importance[i] * code;
            codes += weighted, squares += weighted * code, products += weighted * g->values[i];
        }
        if (nibbles) squares -= codes * codes / total, products -= codes * sum / total;
        const vec fit = products / squares, point = nibbles ? (codes - sum / fit) / total : splat(0);
        const vec explained = fit * products; /* the more, the less error is left */
        const bits better = (bits)(explained > best) & (bits)(squares > total * 0.25f) & (bits)(point >= 0.f) &
                            (bits)(point <= 15.f);
        best = where(better, explained, best), *scale = where(better, fit, *scale), *zero = where(better, point, *zero);
    }
}

/* Groups first..first + count, each into its lane. Returns whether all their weights can be rounded. */
INLINE bool load_groups(lane_groups *g, const quantise_args *args, ptrdiff_t first, int count) {
    const ptrdiff_t size = size_of(args->type);
    ptrdiff_t row = first / args->row_groups, k = first % args->row_groups * GROUP;
    vec outside = splat(0);
    for (int lane = 0; lane < count; lane++) {
        const char *from = args->weights + (row * args->depth + k) * size;
        char padded[GROUP * sizeof(float)];
        if (k + GROUP > args->depth) from = memcpy(memset(padded, 0, sizeof padded), from, (args->depth - k) * size);
        float values[GROUP];
        for (int i = 0; i < GROUP; i += LANES) {
            const vec value = load_as(args->type, from + i * size);
            outside = where(absolute(value) <= (float)LARGEST_WEIGHT, outside, splat(1));
            store(values + i, value);
        }
        UNROLLED for (int i = 0; i < GROUP; i++)
            g->values[i][lane] = values[i], g->importance[i][lane] = args->importance[k + i];
        if ((k += GROUP) >= args->depth) k = 0, row++;
    }
    return !any_above(outside, 0);
}

INLINE void quantise_lanes(quantise_args *args, bool nibbles, ptrdiff_t first, int count) {
    lane_groups g = {.lowest = nibbles ? 0 : -127, .highest = nibbles ? 15 : 127};
    if (!load_groups(&g, args, first, count)) args->out_of_range = true;
    vec scale, zero;
    search(&g, nibbles, &scale, &zero);
    const halves stored = to_float16(smaller(larger(scale, splat(0x1p-24f)), splat(65504)));
    const vec inverse = 1.f / load_float16(&stored), steps = nearest(zero * (float)ZERO_STEPS, 0, 255);
    bits fours[GROUP / 4] = {0};
    UNROLLED for (int i = 0; i < GROUP; i++) {
        const vec code = nearest(g.values[i] * inverse + steps / (float)ZERO_STEPS, g.lowest, g.highest);
        fours[i / 4] |= ((bits)(code + ROUNDER) & 255) << i % 4 * 8;
    }
    for (int lane = 0; lane < count; lane++) {
        uint8_t *to = args->codes + (first + lane) * GROUP;
        UNROLLED for (int i = 0; i < GROUP / 4; i++) memcpy(to + 4 * i, &(uint32_t){fours[i][lane]}, 4);
        args->scales[first + lane] = stored[lane];
        if (nibbles) args->zeros[first + lane] = steps[lane];
    }
}

static void quantise_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    quantise_args *args = context;
    const ptrdiff_t stop = min(args->groups, (task + 1) * TASK_GROUPS);
    for (ptrdiff_t first = task * TASK_GROUPS; first < stop; first += LANES)
        if (args->zeros) quantise_lanes(args, true, first, min(LANES, stop - first));
        else quantise_lanes(args, false, first, min(LANES, stop - first));
}

static void quantise(quantise_args *args) { pool_run(quantise_task, args, ceil_div(args->groups, TASK_GROUPS)); }
