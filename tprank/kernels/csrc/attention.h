/* Attention over the paged cache.

   A query is one head of one row. Up to MAX_ROWS queries of one sequence and KV head form a bundle, which reads the
   pages once: scores, then a softmax a query, then the weighted values. A score is one chain over the head's
   dimension, an output one chain over the positions that its query sees, and the softmax gives a position the lane of
   its place in the page. So a query's bits don't depend on its bundle, and no slot that it can't see has any effect. */
#pragma once

#include "functions.h"
#include "pool.h"
#include "tile.h"

enum { RUN_PAGES = 4 }; /* value pages that stay in the first-level cache while every dimension visits them */

/* Queries first..first + count of a KV head, numbered row by row. */
typedef struct {
    int32_t kv_head, first, count;
} bundle;

typedef struct {
    const attention_args *args;
    const bundle *bundles;
    float *scratch;
    ptrdiff_t score_stride, thread_floats;
} attention_job;

/* One sequence's pages of one KV head. */
typedef struct {
    const char *keys, *values;
    const int32_t *table;
    ptrdiff_t last, dim, padded; /* `last` is the last page that the bundle sees */
} pages;

INLINE const char *key_page(const pages *kv, dtype type, ptrdiff_t page) {
    return kv->keys + kv->table[min(page, kv->last)] * kv->dim * PANEL * size_of(type);
}

INLINE const char *value_page(const pages *kv, dtype type, ptrdiff_t page) {
    return kv->values + kv->table[min(page, kv->last)] * kv->padded * PANEL * size_of(type);
}

/* scores[r][position] = queries[r] . key, for whole pages from `first` on; it may write MAX_PANELS pages too many. */
INLINE void score_as(int rows, dtype type, const pages *kv, const float *queries, ptrdiff_t first, float *scores,
                     ptrdiff_t stride) {
    const int panels = panels_beside(rows);
    for (ptrdiff_t page = first; page <= kv->last; page += panels) {
        lines keys = {.step = PANEL * size_of(type)}, ahead = keys;
        UNROLLED for (int p = 0; p < panels; p++) {
            keys.panel[p] = key_page(kv, type, page + p);
            ahead.panel[p] = key_page(kv, type, page + p + MAX_PANELS);
        }
        tile sums;
        tile_clear(sums, rows, panels);
        tile_multiply(sums, rows, panels, type, queries, kv->padded, &keys, kv->dim, &ahead);
        tile_store(sums, rows, panels, scores + page * PANEL, stride);
    }
}

static __attribute__((noinline)) void score(int rows, dtype type, const pages *kv, const float *queries,
                                            ptrdiff_t first, float *scores, ptrdiff_t stride) {
    WITH_CONSTANTS(score_as, rows, type, kv, queries, first, scores, stride)
}

/* Caps scores[from..to], then adds bias[from..to]. */
static void adjust(float *scores, ptrdiff_t from, ptrdiff_t to, float softcap, const float *bias) {
    for (ptrdiff_t i = from; i < to; i += LANES) {
        vec value = load_some(scores + i, to - i);
        if (softcap) value = softcap * hyperbolic_tangent(value / softcap);
        store_some(scores + i, bias ? value + load_some(bias + i, to - i) : value, to - i);
    }
}

/* Replaces scores[from..to] by e^(score - largest), and returns their sum. */
static float softmax(float *scores, ptrdiff_t from, ptrdiff_t to) {
    const ptrdiff_t start = from / PANEL * PANEL, stop = ceil_div(to, PANEL) * PANEL;
    for (ptrdiff_t i = start; i < from; i++) scores[i] = -INFINITY;
    for (ptrdiff_t i = to; i < stop; i++) scores[i] = -INFINITY;
    vec peaks[PANEL_VECS];
    EACH_VEC(v) peaks[v] = splat(-INFINITY);
    for (ptrdiff_t i = start; i < stop; i += PANEL) EACH_VEC(v) peaks[v] = larger(load(scores + i + v * LANES), peaks[v]);
    float peak = -INFINITY;
    EACH_VEC(v) UNROLLED for (int lane = 0; lane < LANES; lane++) peak = peaks[v][lane] > peak ? peaks[v][lane] : peak;
    panel_sums sums = {0};
    for (ptrdiff_t i = start; i < stop; i += PANEL) EACH_VEC(v) {
        const vec weight = exponential(load(scores + i + v * LANES) - peak);
        store(scores + i + v * LANES, weight);
        sums.parts[v] += weight;
    }
    return sum_lanes(&sums);
}

INLINE void weigh_columns(int rows, int panels, dtype type, const pages *kv, const float *weights, ptrdiff_t stride,
                          ptrdiff_t from, ptrdiff_t to, float *totals, ptrdiff_t column) {
    tile sums;
    tile_load(sums, rows, panels, totals + column, kv->padded);
    for (ptrdiff_t stop; from < to; from = stop) {
        const ptrdiff_t page = from / PANEL;
        stop = min(to, (page + 1) * PANEL);
        lines values = {.step = kv->padded * size_of(type)}, ahead = values;
        UNROLLED for (int p = 0; p < panels; p++) {
            ptrdiff_t offset = from % PANEL * values.step + (column + p * PANEL) * size_of(type);
            values.panel[p] = value_page(kv, type, page) + offset;
            ahead.panel[p] = value_page(kv, type, page + RUN_PAGES) + offset;
        }
        tile_multiply(sums, rows, panels, type, weights + from, stride, &values, stop - from, &ahead);
    }
    tile_store(sums, rows, panels, totals + column, kv->padded);
}

/* totals[r] += weights[r][position] * value, for the positions from..to. */
INLINE void weigh_as(int rows, dtype type, const pages *kv, const float *weights, ptrdiff_t stride, ptrdiff_t from,
                     ptrdiff_t to, float *totals) {
    const int wide = panels_beside(rows);
    for (ptrdiff_t stop; from < to; from = stop) {
        stop = min(to, (from / PANEL + RUN_PAGES) * PANEL);
        ptrdiff_t column = 0;
        for (; column + wide * PANEL <= kv->padded; column += wide * PANEL)
            weigh_columns(rows, wide, type, kv, weights, stride, from, stop, totals, column);
        for (; wide > 1 && column < kv->padded; column += PANEL)
            weigh_columns(rows, 1, type, kv, weights, stride, from, stop, totals, column);
    }
}

static __attribute__((noinline)) void weigh(int rows, dtype type, const pages *kv, const float *weights,
                                            ptrdiff_t stride, ptrdiff_t from, ptrdiff_t to, float *totals) {
    WITH_CONSTANTS(weigh_as, rows, type, kv, weights, stride, from, to, totals)
}

/* The first query head that reads `kv_head`, or the number of query heads if none is left. */
static ptrdiff_t first_reader(const attention_args *args, ptrdiff_t kv_head) {
    return min(max(0, kv_head * args->group - args->offset), args->queries.columns / args->cache.dim);
}

static void attention_task(void *context, ptrdiff_t task, int thread) {
    const attention_job *job = context;
    const attention_args *args = job->args;
    const kv_cache *cache = &args->cache;
    const bundle mine = job->bundles[task];
    const ptrdiff_t dim = cache->dim, padded = cache->padded, stride = job->score_stride;
    const ptrdiff_t head = first_reader(args, mine.kv_head), readers = first_reader(args, mine.kv_head + 1) - head;
    float *queries = job->scratch + thread * job->thread_floats;
    float *totals = queries + MAX_ROWS * padded, *scores = totals + MAX_ROWS * padded;

    /* Query q sees positions from[q]..to[q]; all see shared_from..shared_to, and some see any_from..any_to. */
    float *out[MAX_ROWS], sums[MAX_ROWS];
    const float *bias[MAX_ROWS] = {0};
    ptrdiff_t from[MAX_ROWS], to[MAX_ROWS];
    ptrdiff_t shared_from = 0, shared_to = PTRDIFF_MAX, any_from = PTRDIFF_MAX, any_to = 0;
    for (int q = 0; q < mine.count; q++) {
        ptrdiff_t row = (mine.first + q) / readers, column = (head + (mine.first + q) % readers) * dim;
        const float *query = args->queries.data + row * args->queries.stride + column;
        for (ptrdiff_t i = 0; i < dim; i++) queries[q * padded + i] = query[i] * args->scale;
        out[q] = args->out.data + row * args->out.stride + column;
        if (args->bias.data) bias[q] = args->bias.data + column / dim * args->bias.stride + args->shifts[row];
        to[q] = (ptrdiff_t)args->positions[row] + 1;
        from[q] = args->window ? max(0, to[q] - args->window) : 0;
        shared_from = max(shared_from, from[q]), shared_to = min(shared_to, to[q]);
        any_from = min(any_from, from[q]), any_to = max(any_to, to[q]);
    }
    const ptrdiff_t head_bytes = cache->blocks * PANEL * size_of(cache->type);
    const pages kv = {
        .keys = cache->keys + mine.kv_head * head_bytes * dim,
        .values = cache->values + mine.kv_head * head_bytes * padded,
        .table = args->tables + args->sequences[mine.first / readers] * args->table_width,
        .last = (any_to - 1) / PANEL, .dim = dim, .padded = padded,
    };

    score(mine.count, cache->type, &kv, queries, any_from / PANEL, scores, stride);
    for (int q = 0; q < mine.count; q++) {
        if (args->softcap || bias[q]) adjust(scores + q * stride, from[q], to[q], args->softcap, bias[q]);
        sums[q] = softmax(scores + q * stride, from[q], to[q]);
    }

    memset(totals, 0, mine.count * padded * sizeof(float));
    for (int q = 0; q < mine.count; q++)
        weigh(1, cache->type, &kv, scores + q * stride, 0, from[q], min(shared_from, to[q]), totals + q * padded);
    weigh(mine.count, cache->type, &kv, scores, stride, shared_from, shared_to, totals);
    for (int q = 0; q < mine.count; q++) {
        weigh(1, cache->type, &kv, scores + q * stride, 0, max(shared_from, shared_to), to[q], totals + q * padded);
        for (ptrdiff_t i = 0; i < dim; i++) out[q][i] = totals[q * padded + i] / sums[q];
    }
}

static ptrdiff_t list_bundles(const attention_args *args, bundle *bundles) {
    ptrdiff_t count = 0;
    for (ptrdiff_t kv_head = 0; kv_head < args->cache.heads; kv_head++) {
        const ptrdiff_t readers = first_reader(args, kv_head + 1) - first_reader(args, kv_head);
        for (ptrdiff_t row = 0, stop = 0; row < args->queries.rows; row = stop) {
            while (stop < args->queries.rows && args->sequences[stop] == args->sequences[row]) stop++;
            for (ptrdiff_t query = row * readers, left; (left = stop * readers - query) > 0;) {
                bundles[count] = (bundle){kv_head, query, ceil_div(left, ceil_div(left, MAX_ROWS))};
                query += bundles[count++].count;
            }
        }
    }
    return count;
}

static bool attend(attention_args *args) {
    ptrdiff_t longest = 0;
    for (ptrdiff_t row = 0; row < args->queries.rows; row++) longest = max(longest, args->positions[row]);
    /* An odd number of cache lines keeps the rows of scores in different cache sets. */
    attention_job job = {.args = args, .score_stride = ((longest / PANEL + MAX_PANELS) | 1) * PANEL};
    job.thread_floats = MAX_ROWS * (2 * args->cache.padded + job.score_stride);
    const ptrdiff_t floats = pool_threads() * job.thread_floats;
    const ptrdiff_t queries = args->queries.rows * (args->queries.columns / args->cache.dim);
    job.scratch = pool_scratch(floats * sizeof(float) + queries * sizeof(bundle));
    if (!job.scratch) return false;
    bundle *bundles = (bundle *)(job.scratch + floats);
    job.bundles = bundles;
    pool_run(attention_task, &job, list_bundles(args, bundles));
    return true;
}
