/* The three passes of attention over one segment of a sequence: scores, their softmax, and the weighted values.

   Positions and pages here count from the segment's start. */
#pragma once

#include <float.h>

#include "functions.h"
#include "tile.h"

enum {
    SEGMENT = 512,
    SEGMENT_PAGES = SEGMENT / PANEL,
    SCORE_STRIDE = SEGMENT + PANEL, /* an odd number of cache lines keeps rows in different sets */
    RUN_PAGES = 4,   /* value pages that stay in the first-level cache while every dimension visits them */
    AHEAD_PAGES = 4, /* from the page that is read to the one that is asked of memory */
    CACHE_LINE = 64,
};

/* A segment's keys or its values. The AHEAD_PAGES entries after the last that is used are whatever is read next. */
typedef struct {
    const char *const *at;
    ptrdiff_t dim, padded;
} pages;

/* The positions from..to. */
typedef struct {
    ptrdiff_t from, to;
} span;

/* Calls function(rows, type, ...) with both as constants. */
#define WITH_CONSTANTS(function, rows, type, ...)                                                                      \
    if (type == FLOAT32) WITH_ROWS(function, rows, FLOAT32, __VA_ARGS__)                                               \
    else if (type == FLOAT16) WITH_ROWS(function, rows, FLOAT16, __VA_ARGS__)                                          \
    else if (type == BFLOAT16) WITH_ROWS(function, rows, BFLOAT16, __VA_ARGS__)                                        \
    else WITH_ROWS(function, rows, SCALED_BYTES, __VA_ARGS__)

/* In place of the missing half of a pair: a slot that a query can't see may hold anything. */
static const char NO_LINE[MAX_PANELS * PANEL * sizeof(uint16_t)];

INLINE lines lines_at(int panels, const char *const *pages, ptrdiff_t offset) {
    lines own = {0};
    UNROLLED for (int p = 0; p < panels; p++) own.panel[p] = pages[p] + offset;
    return own;
}

INLINE lines lines_along(int panels, dtype type, const char *first) {
    lines own = {0};
    UNROLLED for (int p = 0; p < panels; p++) own.panel[p] = first + p * PANEL * size_of(type);
    return own;
}

INLINE void score_pages(int rows, int panels, dtype type, const pages *keys, const float *queries, ptrdiff_t page,
                        float *scores) {
    lines own = {.step = PANEL * size_of(type)};
    const char *ahead[MAX_PANELS];
    UNROLLED for (int p = 0; p < panels; p++)
        own.panel[p] = keys->at[page + p], ahead[p] = keys->at[page + p + AHEAD_PAGES];
    const ptrdiff_t together = CACHE_LINE / own.step, dim = keys->dim, padded = keys->padded;
    tile sums;
    tile_clear(sums, rows, panels);
    ptrdiff_t k = 0;
    LOOP for (; k + together <= dim; k += together) {
        UNROLLED for (int p = 0; p < panels; p++) fetch(ahead[p] + k * own.step);
        const lines even = lines_at(panels, own.panel, k * own.step), odd = lines_at(panels, even.panel, own.step);
        if (type == BFLOAT16) tile_step_pair(sums, rows, panels, queries, padded, k, &even, &odd);
        else UNROLLED for (int i = 0; i < together; i++) {
            tile_step(sums, rows, panels, type, WHOLE, queries + k + i, padded, &own, k + i);
            tile_settle(sums, rows, panels);
        }
    }
    LOOP for (; together > 1 && k < dim; k++) {
        const lines last = lines_at(panels, own.panel, k * own.step), none = lines_along(panels, type, NO_LINE);
        if (type == BFLOAT16) tile_step_pair(sums, rows, panels, queries, padded, k, &last, &none);
        else tile_step(sums, rows, panels, type, WHOLE, queries + k, padded, &own, k);
    }
    tile_store(sums, rows, panels, scores + page * PANEL, SCORE_STRIDE);
}

INLINE void score_as(int rows, dtype type, const pages *keys, const float *queries, ptrdiff_t page, ptrdiff_t stop,
                     float *scores) {
    const int wide = panels_beside(rows);
    for (; page + wide <= stop; page += wide) score_pages(rows, wide, type, keys, queries, page, scores);
    if (wide > 2 && page + 2 <= stop) score_pages(rows, 2, type, keys, queries, page, scores), page += 2;
    if (wide > 1 && page < stop) score_pages(rows, 1, type, keys, queries, page, scores);
}

/* scores[r][position] = queries[r] . key, for the whole pages first..stop. */
static __attribute__((noinline)) void score(int rows, dtype type, const pages *keys, const float *queries,
                                            ptrdiff_t first, ptrdiff_t stop, float *scores) {
    WITH_CONSTANTS(score_as, rows, type, keys, queries, first, stop, scores)
}

INLINE void store_as(dtype type, void *to, vec value) {
    if (type == FLOAT32) return store(to, value);
    const halves narrow = type == FLOAT16 ? to_float16(value) : to_bfloat16(value);
    memcpy(to, &narrow, sizeof narrow);
}

/* From a page of values to one of keys, [dim][PANEL]. */
INLINE void turn_page(char *keys, dtype key_type, dtype type, const char *values, const char *ahead, ptrdiff_t dim) {
    for (ptrdiff_t token = 0; token < PANEL; token += LANES)
        for (ptrdiff_t i = 0; i < dim; i += LANES) {
            vec square[LANES];
            UNROLLED for (int t = 0; t < LANES; t++) {
                const ptrdiff_t at = ((token + t) * dim + i) * size_of(type);
                square[t] = load_as(type, values + at), fetch(ahead + at);
            }
            transpose(square);
            UNROLLED for (int t = 0; t < LANES; t++)
                store_as(key_type, keys + ((i + t) * PANEL + token) * size_of(key_type), square[t]);
        }
}

/* Up to MAX_PANELS pages of latents as keys in `memory`, which are listed in `at`. Keys are FLOAT32, or BFLOAT16 as
   the latents are. */
static pages turn_pages(const char *at[MAX_PANELS + AHEAD_PAGES], float *memory, dtype key_type, dtype type,
                        const pages *latents, ptrdiff_t first, ptrdiff_t count) {
    const ptrdiff_t dim = latents->dim;
    for (int p = 0; p < MAX_PANELS + AHEAD_PAGES; p++) at[p] = (char *)(memory + p % MAX_PANELS * dim * PANEL);
    for (ptrdiff_t p = 0; p < count; p++) {
        const char *values = latents->at[first + p], *ahead = latents->at[first + p + AHEAD_PAGES];
        char *keys = (char *)(memory + p * dim * PANEL);
        if (key_type == BFLOAT16) turn_page(keys, BFLOAT16, BFLOAT16, values, ahead, dim);
        else if (type == FLOAT32) turn_page(keys, FLOAT32, FLOAT32, values, ahead, dim);
        else if (type == FLOAT16) turn_page(keys, FLOAT32, FLOAT16, values, ahead, dim);
        else turn_page(keys, FLOAT32, BFLOAT16, values, ahead, dim);
    }
    return (pages){at, dim, dim};
}

/* `score` on a latent cache, whose pages become keys in `turned`, a few at a time. */
static void score_latent(int rows, dtype type, const pages *latents, const float *queries, ptrdiff_t first,
                         ptrdiff_t stop, float *scores, float *turned) {
    const dtype key_type = type == BFLOAT16 ? BFLOAT16 : FLOAT32;
    for (ptrdiff_t count; (count = min(MAX_PANELS, stop - first)) > 0; first += count) {
        const char *at[MAX_PANELS + AHEAD_PAGES];
        const pages keys = turn_pages(at, turned, key_type, type, latents, first, count);
        score(rows, key_type, &keys, queries, 0, count, scores + first * PANEL);
    }
}

/* Multiplies the rows' scores, or their weights, by their positions' scales. */
static void apply_scales(int rows, const float *const *scales, ptrdiff_t first, ptrdiff_t stop, float *scores) {
    for (ptrdiff_t page = first; page < stop; page++) EACH_VEC(v) {
        const vec scale = load(scales[page] + v * LANES);
        float *own = scores + page * PANEL + v * LANES;
        for (int r = 0; r < rows; r++, own += SCORE_STRIDE) store(own, load(own) * scale);
    }
}

/* Caps scores[from..to], then adds bias[from..to]. */
static void adjust(float *scores, ptrdiff_t from, ptrdiff_t to, float softcap, const float *bias) {
    for (ptrdiff_t i = from; i < to; i += LANES) {
        vec value = load_some(scores + i, to - i);
        if (softcap) value = softcap * hyperbolic_tangent(value / softcap);
        store_some(scores + i, bias ? value + load_some(bias + i, to - i) : value, to - i);
    }
}

/* e^x for x <= 0. Its error grows as e^x vanishes. */
INLINE vec softmax_weight(vec x) {
    const vec rounder = splat(BIASED_ROUNDER), log2_e = splat(1.44269504f);
    const vec biased = multiply_add(x, log2_e, rounder);
    return where(x < -86.f, splat(0), power_of_two(biased, multiply_add(x, log2_e, rounder - biased)));
}

/* Lane i and lane i + 8, then i + 4, i + 2 and i + 1, on every set. */
INLINE float sum_in_halves(panel_sums sums) {
    UNROLLED for (int half = PANEL_VECS / 2; half; half /= 2)
        UNROLLED for (int v = 0; v < half; v++) sums.parts[v] += sums.parts[v + half];
    vec sum = sums.parts[0];
    UNROLLED for (int step = 1; step < LANES; step *= 2) {
        vec low, high;
        interleave(&low, &high, sum, sum), sum = low + high;
    }
    return sum[0];
}

#define EACH_ROW(r) UNROLLED for (int r = 0; r < rows; r++)

/* The rows go in step, so that one's chains of additions hide the latency of another's. */
INLINE void softmax_as(int rows, float *scores, const span *seen, span shared, ptrdiff_t first, ptrdiff_t stop,
                       float *peaks, float *sums) {
    vec largest[MAX_ROWS];
    EACH_ROW(r) largest[r] = splat(-FLT_MAX);
    for (ptrdiff_t i = first * PANEL; i < stop * PANEL; i += LANES) {
        if (i < shared.from || i + LANES > shared.to) EACH_ROW(r) {
            float *own = scores + r * SCORE_STRIDE + i;
            const vec offset = lane_numbers() + (float)(i - seen[r].from);
            const vec count = splat(max(0, seen[r].to - seen[r].from));
            store(own, where((bits)offset < (bits)count, load(own), splat(-INFINITY))); /* a sign bit makes it large */
        }
        EACH_ROW(r) largest[r] = larger(load(scores + r * SCORE_STRIDE + i), largest[r]);
    }
    panel_sums totals[MAX_ROWS];
    EACH_ROW(r) largest[r] = splat(peaks[r] = largest_lane(largest[r])), totals[r] = (panel_sums){0};
    for (ptrdiff_t page = first; page < stop; page++) EACH_VEC(v) EACH_ROW(r) {
        float *own = scores + r * SCORE_STRIDE + page * PANEL + v * LANES;
        const vec weight = softmax_weight(load(own) - largest[r]);
        store(own, weight);
        totals[r].parts[v] += weight;
    }
    EACH_ROW(r) sums[r] = sum_in_halves(totals[r]);
}

/* In the pages first..stop, a score that its row has `seen` becomes e^(score - peaks[r]), and any other 0. All rows see
   the `shared` positions. */
static __attribute__((noinline)) void softmax(int rows, float *scores, const span *seen, span shared, ptrdiff_t first,
                                              ptrdiff_t stop, float *peaks, float *sums) {
    WITH_ROWS(softmax_as, rows, scores, seen, shared, first, stop, peaks, sums)
}

INLINE void weigh_columns(int rows, int panels, dtype type, const pages *values, const float *weights, ptrdiff_t from,
                          ptrdiff_t to, float *totals, ptrdiff_t column) {
    const ptrdiff_t size = size_of(type), padded = values->padded, step = padded * size;
    const int together = type == BFLOAT16 ? 2 : 1;
    tile sums;
    tile_load(sums, rows, panels, totals + column, padded);
    while (from < to) {
        ptrdiff_t at = from & -together;
        const ptrdiff_t page = (size_t)at / PANEL, offset = (size_t)at % PANEL * step + column * size;
        const char *line = values->at[page] + offset, *ahead = values->at[page + AHEAD_PAGES] + offset;
        LOOP for (const ptrdiff_t stop = min(to, (page + 1) * PANEL); at < stop; at += together) {
            UNROLLED for (int t = 0; t < together; t++, ahead += step)
                UNROLLED for (int i = 0; i < panels * PANEL * size; i += CACHE_LINE) fetch(ahead + i);
            const lines own = lines_along(panels, type, together == 1 || at >= from ? line : NO_LINE);
            const lines next = lines_along(panels, type, at + 1 < to ? line + step : NO_LINE);
            if (type == BFLOAT16) tile_step_pair(sums, rows, panels, weights, SCORE_STRIDE, at, &own, &next);
            else tile_step(sums, rows, panels, type, WHOLE, weights + at, SCORE_STRIDE, &own, 0);
            line += together * step;
        }
        from = at;
    }
    tile_store(sums, rows, panels, totals + column, padded);
}

INLINE void weigh_as(int rows, dtype type, const pages *values, const float *weights, ptrdiff_t from, ptrdiff_t to,
                     float *totals) {
    const int wide = panels_beside(rows);
    for (ptrdiff_t stop; from < to; from = stop) {
        stop = min(to, (from / PANEL + RUN_PAGES) * PANEL);
        ptrdiff_t column = 0;
        for (; column + wide * PANEL <= values->padded; column += wide * PANEL)
            weigh_columns(rows, wide, type, values, weights, from, stop, totals, column);
        if (wide > 2 && column + 2 * PANEL <= values->padded)
            weigh_columns(rows, 2, type, values, weights, from, stop, totals, column), column += 2 * PANEL;
        if (wide > 1 && column < values->padded)
            weigh_columns(rows, 1, type, values, weights, from, stop, totals, column);
    }
}

/* Makes the rows' weights factors for BFLOAT16 values. */
static void round_weights(int rows, ptrdiff_t first, ptrdiff_t stop, float *weights) {
    for (int r = 0; r < rows; r++, weights += SCORE_STRIDE)
        for (ptrdiff_t i = first * PANEL; i < stop * PANEL; i += LANES) store_factors(weights, i, load(weights + i));
}

/* totals[r] += weights[r][position] * value, for the positions from..to. BFLOAT16 is taken in pairs of an even position
   and the next, so a range may end inside a pair only where the other's weight is 0. */
static __attribute__((noinline)) void weigh(int rows, dtype type, const pages *values, const float *weights,
                                            ptrdiff_t from, ptrdiff_t to, float *totals) {
    WITH_CONSTANTS(weigh_as, rows, type, values, weights, from, to, totals)
}
