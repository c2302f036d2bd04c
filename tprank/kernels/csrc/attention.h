/* Attention over the paged cache.

   A query is one head of one row. Up to MAX_ROWS queries of one sequence and KV head form a bundle. Positions are cut
   into segments at multiples of SEGMENT, and a bundle reads a segment's pages once: scores, then a softmax a query,
   then the weighted values. A query's segments are merged in order.

   A score is one chain over the head's dimension, a weighted value one chain over the segment's positions that its
   query sees, and the softmax gives a position the lane of its place in the page. So a query's bits don't depend on its
   bundle or on the threads, and no slot that it can't see has any effect. */
#pragma once

#include <float.h>

#include "functions.h"
#include "pool.h"
#include "tile.h"

enum {
    SEGMENT = 512,
    SCORE_STRIDE = SEGMENT + (MAX_PANELS + 1) * PANEL, /* an odd number of cache lines keeps rows in different sets */
    RUN_PAGES = 4,     /* value pages that stay in the first-level cache while every dimension visits them */
    BLOCK_BUNDLES = 8, /* that visit a segment one after another, while it is in the second-level cache */
};

/* Queries first..first + count of a KV head, numbered row by row. */
typedef struct {
    int32_t kv_head, first, count;
} bundle;

/* A task is a block of bundles. If there are too few bundles for the threads, every segment of each is a task first. */
typedef struct {
    const attention_args *args;
    const bundle *bundles;
    ptrdiff_t bundle_count, block, segments;
    ptrdiff_t partial_floats, turned_floats, thread_floats;
    float *scratch;
    float *split; /* a partial for each bundle and segment, or NULL */
} attention_job;

/* A bundle's attention over some positions, before the division. */
typedef struct {
    float peaks[PANEL / 2], sums[PANEL / 2]; /* the largest score, and the sum of e^(score - peak) */
    float totals[];                          /* [MAX_ROWS][padded]: the values, weighted so */
} partial;

/* One sequence's pages of one KV head. */
typedef struct {
    page_array keys, values; /* from that head on */
    const int32_t *table;
    ptrdiff_t last, dim, padded; /* `last` is the last page that the bundle sees */
} pages;

/* Calls function(rows, type, ...) with both as constants. */
#define WITH_CONSTANTS(function, rows, type, ...)                                                                      \
    if (type == FLOAT32) WITH_ROWS(function, rows, FLOAT32, __VA_ARGS__)                                               \
    else if (type == FLOAT16) WITH_ROWS(function, rows, FLOAT16, __VA_ARGS__)                                          \
    else WITH_ROWS(function, rows, BFLOAT16, __VA_ARGS__)

INLINE const char *key_page(const pages *kv, ptrdiff_t page) {
    return page_at(kv->keys, 0, kv->table[min(page, kv->last)]);
}

INLINE const char *value_page(const pages *kv, ptrdiff_t page) {
    return page_at(kv->values, 0, kv->table[min(page, kv->last)]);
}

/* scores[r][position] = queries[r] . key, for the whole pages first..stop; it may write MAX_PANELS pages too many. */
INLINE void score_as(int rows, dtype type, const pages *kv, const float *queries, ptrdiff_t first, ptrdiff_t stop,
                     float *scores) {
    const int panels = panels_beside(rows);
    for (ptrdiff_t page = first; page < stop; page += panels) {
        lines keys = {.step = PANEL * size_of(type)}, ahead = keys;
        UNROLLED for (int p = 0; p < panels; p++) {
            keys.panel[p] = key_page(kv, page + p);
            ahead.panel[p] = key_page(kv, page + p + MAX_PANELS);
        }
        tile sums;
        tile_clear(sums, rows, panels);
        tile_multiply(sums, rows, panels, type, false, queries, kv->padded, &keys, kv->dim, &ahead, false);
        tile_store(sums, rows, panels, scores + page * PANEL, SCORE_STRIDE);
    }
}

static __attribute__((noinline)) void score(int rows, dtype type, const pages *kv, const float *queries,
                                            ptrdiff_t first, ptrdiff_t stop, float *scores) {
    WITH_CONSTANTS(score_as, rows, type, kv, queries, first, stop, scores)
}

/* From a page of values to one of keys, as FLOAT32 [padded][PANEL]. */
INLINE void turn_page(float *keys, dtype type, const char *values, const char *ahead, ptrdiff_t padded) {
    for (ptrdiff_t token = 0; token < PANEL; token += LANES)
        for (ptrdiff_t i = 0; i < padded; i += LANES) {
            vec square[LANES];
            UNROLLED for (int t = 0; t < LANES; t++) {
                const ptrdiff_t at = ((token + t) * padded + i) * size_of(type);
                square[t] = load_as(type, values + at), fetch(ahead + at);
            }
            transpose(square);
            UNROLLED for (int t = 0; t < LANES; t++) store(keys + (i + t) * PANEL + token, square[t]);
        }
}

/* `score` on a latent cache, whose pages become keys in `turned`, a few at a time. */
static void score_latent(int rows, dtype type, const pages *kv, const float *queries, ptrdiff_t first, ptrdiff_t stop,
                         float *scores, float *turned) {
    static const int32_t in_order[MAX_PANELS] = {0, 1, 2, 3};
    for (ptrdiff_t count; (count = min(MAX_PANELS, stop - first)) > 0; first += count) {
        for (ptrdiff_t p = 0; p < count; p++) {
            const char *values = value_page(kv, first + p), *ahead = value_page(kv, first + p + 1);
            float *keys = turned + p * kv->dim * PANEL;
            if (type == FLOAT32) turn_page(keys, FLOAT32, values, ahead, kv->padded);
            else if (type == FLOAT16) turn_page(keys, FLOAT16, values, ahead, kv->padded);
            else turn_page(keys, BFLOAT16, values, ahead, kv->padded);
        }
        const page_array keys = {(char *)turned, .block_stride = kv->dim * PANEL * sizeof(float)};
        const pages few = {keys, {0}, in_order, count - 1, kv->dim, kv->padded};
        score(rows, FLOAT32, &few, queries, 0, count, scores + first * PANEL);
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

/* In the page that begins at `start`, the scores outside from..to become -infinity. */
INLINE void hide_others(float *scores, ptrdiff_t start, ptrdiff_t from, ptrdiff_t to) {
    EACH_VEC(v) {
        float *own = scores + start + v * LANES;
        const vec position = lane_numbers() + (float)(start + v * LANES);
        store(own, where((position >= (float)from) & (position < (float)to), load(own), splat(-INFINITY)));
    }
}

/* Replaces scores[from..to] by e^(score - *largest), and returns their sum. */
static float softmax(float *scores, ptrdiff_t from, ptrdiff_t to, float *largest) {
    const ptrdiff_t start = from / PANEL * PANEL, stop = ceil_div(to, PANEL) * PANEL;
    hide_others(scores, start, from, to), hide_others(scores, stop - PANEL, from, to);
    vec peaks = splat(-FLT_MAX);
    for (ptrdiff_t i = start; i < stop; i += PANEL) {
        vec own = splat(-FLT_MAX);
        EACH_VEC(v) own = larger(load(scores + i + v * LANES), own);
        peaks = larger(own, peaks);
    }
    const float peak = largest_lane(peaks);
    panel_sums sums = {0};
    for (ptrdiff_t i = start; i < stop; i += PANEL) EACH_VEC(v) {
        const vec weight = exponential(load(scores + i + v * LANES) - peak);
        store(scores + i + v * LANES, weight);
        sums.parts[v] += weight;
    }
    *largest = peak;
    return sum_lanes(&sums);
}

INLINE void weigh_columns(int rows, int panels, dtype type, const pages *kv, const float *weights, ptrdiff_t from,
                          ptrdiff_t to, float *totals, ptrdiff_t column) {
    tile sums;
    tile_load(sums, rows, panels, totals + column, kv->padded);
    for (ptrdiff_t stop; from < to; from = stop) {
        const ptrdiff_t page = from / PANEL;
        stop = min(to, (page + 1) * PANEL);
        lines values = {.step = kv->padded * size_of(type)}, ahead = values;
        UNROLLED for (int p = 0; p < panels; p++) {
            ptrdiff_t offset = from % PANEL * values.step + (column + p * PANEL) * size_of(type);
            values.panel[p] = value_page(kv, page) + offset;
            ahead.panel[p] = value_page(kv, page + RUN_PAGES) + offset;
        }
        const float *own = weights + from;
        tile_multiply(sums, rows, panels, type, false, own, SCORE_STRIDE, &values, stop - from, &ahead, false);
    }
    tile_store(sums, rows, panels, totals + column, kv->padded);
}

/* totals[r] += weights[r][position] * value, for the positions from..to. */
INLINE void weigh_as(int rows, dtype type, const pages *kv, const float *weights, ptrdiff_t from, ptrdiff_t to,
                     float *totals) {
    const int wide = panels_beside(rows);
    for (ptrdiff_t stop; from < to; from = stop) {
        stop = min(to, (from / PANEL + RUN_PAGES) * PANEL);
        ptrdiff_t column = 0;
        for (; column + wide * PANEL <= kv->padded; column += wide * PANEL)
            weigh_columns(rows, wide, type, kv, weights, from, stop, totals, column);
        for (; wide > 1 && column < kv->padded; column += PANEL)
            weigh_columns(rows, 1, type, kv, weights, from, stop, totals, column);
    }
}

static __attribute__((noinline)) void weigh(int rows, dtype type, const pages *kv, const float *weights, ptrdiff_t from,
                                            ptrdiff_t to, float *totals) {
    WITH_CONSTANTS(weigh_as, rows, type, kv, weights, from, to, totals)
}

/* The first query head that reads `kv_head`, or the number of query heads if none is left. */
static ptrdiff_t first_reader(const attention_args *args, ptrdiff_t kv_head) {
    return min(max(0, kv_head * args->group - args->offset), args->queries.columns / args->cache.dim);
}

/* Query q sees the positions from[q]..to[q], and some query sees each of any_from..any_to. */
typedef struct {
    int count;
    pages kv;
    float *queries; /* [count][padded], scaled */
    float *turned;  /* the thread's memory for `score_latent` */
    float *out[MAX_ROWS], sinks[MAX_ROWS];
    const float *bias[MAX_ROWS];
    ptrdiff_t from[MAX_ROWS], to[MAX_ROWS], any_from, any_to;
} bundle_view;

static page_array from_head(page_array all, ptrdiff_t head) {
    return all.data = all.data ? page_at(all, head, 0) : NULL, all;
}

static void view_bundle(bundle_view *view, const attention_job *job, bundle mine, int thread, int nth) {
    const attention_args *args = job->args;
    float *queries = job->scratch + thread * job->thread_floats + nth * job->partial_floats;
    view->turned = job->scratch + (thread + 1) * job->thread_floats - job->turned_floats;
    const kv_cache *cache = &args->cache;
    const ptrdiff_t dim = cache->dim;
    const ptrdiff_t head = first_reader(args, mine.kv_head), readers = first_reader(args, mine.kv_head + 1) - head;
    view->count = mine.count, view->queries = queries, view->any_from = PTRDIFF_MAX, view->any_to = 0;
    ptrdiff_t row = mine.first / readers, own_head = head + mine.first % readers;
    const int32_t *table = args->tables + args->sequences[row] * args->table_width;
    for (int q = 0; q < mine.count; q++, own_head++) {
        if (own_head == head + readers) row++, own_head = head;
        const float *query = args->queries.data + row * args->queries.stride + own_head * dim;
        for (ptrdiff_t i = 0; i < dim; i += LANES)
            store(queries + q * cache->padded + i, load_some(query + i, dim - i) * args->scale);
        view->out[q] = args->out.data + row * args->out.stride + own_head * dim;
        view->bias[q] = args->bias.data ? args->bias.data + own_head * args->bias.stride + args->shifts[row] : NULL;
        view->sinks[q] = args->sinks ? args->sinks[own_head] : 0;
        view->to[q] = (ptrdiff_t)args->positions[row] + 1;
        view->from[q] = args->window ? max(0, view->to[q] - args->window) : 0;
        view->any_from = min(view->any_from, view->from[q]), view->any_to = max(view->any_to, view->to[q]);
    }
    view->kv = (pages){
        .keys = from_head(cache->keys, mine.kv_head), .values = from_head(cache->values, mine.kv_head),
        .table = table, .last = (view->any_to - 1) / PANEL, .dim = dim, .padded = cache->padded,
    };
}

static bool sees(ptrdiff_t from, ptrdiff_t to, ptrdiff_t start) { return from < start + SEGMENT && to > start; }

/* The segment that begins at `start`, for those queries that see any of it. Positions here count from that start. */
static void attend_segment(partial *result, const attention_args *args, const bundle_view *view, ptrdiff_t start) {
    const dtype type = args->cache.type;
    _Alignas(64) float scores[MAX_ROWS * SCORE_STRIDE];
    pages kv = view->kv;
    kv.table += start / PANEL, kv.last -= start / PANEL;
    const ptrdiff_t first = max(0, view->any_from - start) / PANEL, stop = min(SEGMENT / PANEL, kv.last + 1);
    if (kv.keys.data) score(view->count, type, &kv, view->queries, first, stop, scores);
    else score_latent(view->count, type, &kv, view->queries, first, stop, scores, view->turned);

    ptrdiff_t from[MAX_ROWS], to[MAX_ROWS], shared_from = 0, shared_to = SEGMENT; /* all queries see the shared ones */
    for (int q = 0; q < view->count; q++) {
        float *own = scores + q * SCORE_STRIDE;
        from[q] = max(0, view->from[q] - start), to[q] = min(SEGMENT, view->to[q] - start);
        shared_from = max(shared_from, from[q]), shared_to = min(shared_to, to[q]);
        if (from[q] >= to[q]) continue;
        const float *bias = view->bias[q] ? view->bias[q] + start : NULL;
        if (args->softcap || bias) adjust(own, from[q], to[q], args->softcap, bias);
        result->sums[q] = softmax(own, from[q], to[q], &result->peaks[q]);
    }

    float *totals = memset(result->totals, 0, view->count * kv.padded * sizeof(float));
    for (int q = 0; q < view->count; q++)
        if (from[q] < shared_from)
            weigh(1, type, &kv, scores + q * SCORE_STRIDE, from[q], min(shared_from, to[q]), totals + q * kv.padded);
    weigh(view->count, type, &kv, scores, shared_from, shared_to, totals);
    for (int q = 0; q < view->count; q++)
        if (to[q] > shared_to)
            weigh(1, type, &kv, scores + q * SCORE_STRIDE, max(shared_from, shared_to), to[q], totals + q * kv.padded);
}

/* Adds the segment that begins at `start` to the earlier ones. */
static void merge(partial *so_far, const partial *next, const bundle_view *view, ptrdiff_t start) {
    const ptrdiff_t padded = view->kv.padded;
    for (int q = 0; q < view->count; q++) {
        if (!sees(view->from[q], view->to[q], start)) continue;
        float *totals = so_far->totals + q * padded;
        const float *more = next->totals + q * padded;
        if (view->from[q] >= start) {
            so_far->peaks[q] = next->peaks[q], so_far->sums[q] = next->sums[q];
            memcpy(totals, more, padded * sizeof(float));
            continue;
        }
        const float peak = fmaxf(so_far->peaks[q], next->peaks[q]);
        const vec kept = exponential(splat(so_far->peaks[q] - peak)), added = exponential(splat(next->peaks[q] - peak));
        so_far->peaks[q] = peak, so_far->sums[q] = so_far->sums[q] * kept[0] + next->sums[q] * added[0];
        for (ptrdiff_t i = 0; i < padded; i += LANES)
            store(totals + i, load(totals + i) * kept + load(more + i) * added);
    }
}

static partial *partial_at(const attention_job *job, float *partials, ptrdiff_t index) {
    return (partial *)(partials + index * job->partial_floats);
}

static void segment_task(void *context, ptrdiff_t task, int thread) {
    const attention_job *job = context;
    const ptrdiff_t start = task % job->segments * SEGMENT;
    bundle_view view;
    view_bundle(&view, job, job->bundles[task / job->segments], thread, 0);
    if (sees(view.any_from, view.any_to, start))
        attend_segment(partial_at(job, job->split, task), job->args, &view, start);
}

/* e^x, for any x. */
static float odds_of(float x) {
    const float small = exponential(splat(-fabsf(x)))[0];
    return x > 0 ? 1 / small : small;
}

static void block_task(void *context, ptrdiff_t task, int thread) {
    const attention_job *job = context;
    const ptrdiff_t first = task * job->block, count = min(job->block, job->bundle_count - first);
    float *partials = job->scratch + thread * job->thread_floats + job->block * job->partial_floats;
    bundle_view views[BLOCK_BUNDLES];
    for (int b = 0; b < count; b++) view_bundle(views + b, job, job->bundles[first + b], thread, b);

    for (ptrdiff_t segment = 0; segment < job->segments; segment++)
        for (int b = 0; b < count; b++) {
            if (!sees(views[b].any_from, views[b].any_to, segment * SEGMENT)) continue;
            partial *next = job->split ? partial_at(job, job->split, (first + b) * job->segments + segment)
                                       : partial_at(job, partials, count);
            if (!job->split) attend_segment(next, job->args, views + b, segment * SEGMENT);
            merge(partial_at(job, partials, b), next, views + b, segment * SEGMENT);
        }

    const ptrdiff_t dim = job->args->cache.dim, padded = job->args->cache.padded;
    for (int b = 0; b < count; b++) {
        const partial *whole = partial_at(job, partials, b);
        for (int q = 0; q < views[b].count; q++) {
            const float sum = whole->sums[q] + (job->args->sinks ? odds_of(views[b].sinks[q] - whole->peaks[q]) : 0);
            for (ptrdiff_t i = 0; i < dim; i += LANES)
                store_some(views[b].out[q] + i, load(whole->totals + q * padded + i) / sum, dim - i);
        }
    }
}

/* Returns how many there are, and lists them unless `bundles` is NULL. */
static ptrdiff_t list_bundles(const attention_args *args, bundle *bundles) {
    ptrdiff_t count = 0;
    for (ptrdiff_t kv_head = 0; kv_head < args->cache.heads; kv_head++) {
        const ptrdiff_t readers = first_reader(args, kv_head + 1) - first_reader(args, kv_head);
        for (ptrdiff_t row = 0, stop = 0; row < args->queries.rows; row = stop) {
            while (stop < args->queries.rows && args->sequences[stop] == args->sequences[row]) stop++;
            for (ptrdiff_t query = row * readers, left; (left = stop * readers - query) > 0; count++) {
                const bundle next = {kv_head, query, ceil_div(left, ceil_div(left, MAX_ROWS))};
                if (bundles) bundles[count] = next;
                query += next.count;
            }
        }
    }
    return count;
}

static bool attend(attention_args *args) {
    const ptrdiff_t threads = pool_threads(), count = list_bundles(args, NULL), plenty = 4 * threads;
    attention_job job = {.args = args, .bundle_count = count, .block = max(1, min(BLOCK_BUNDLES, count / plenty))};
    for (ptrdiff_t row = 0; row < args->queries.rows; row++)
        job.segments = max(job.segments, args->positions[row] / SEGMENT + 1);
    job.partial_floats = sizeof(partial) / sizeof(float) + MAX_ROWS * args->cache.padded;
    job.thread_floats = (2 * job.block + 1) * job.partial_floats; /* bundles' queries and results, and a segment's */
    job.thread_floats += job.turned_floats = args->cache.keys.data ? 0 : MAX_PANELS * PANEL * args->cache.padded;
    const ptrdiff_t splits = threads > 1 && job.segments > 1 && count < plenty ? count * job.segments : 0;
    const ptrdiff_t floats = threads * job.thread_floats + splits * job.partial_floats;
    if (!(job.scratch = pool_scratch(floats * sizeof(float) + count * sizeof(bundle)))) return false;
    bundle *bundles = (bundle *)(job.scratch + floats);
    list_bundles(args, bundles);
    job.bundles = bundles;
    if (splits) {
        job.split = job.scratch + threads * job.thread_floats;
        pool_run(segment_task, &job, splits);
    }
    pool_run(block_task, &job, ceil_div(count, job.block));
    return true;
}
