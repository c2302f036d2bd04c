/* Attention over the paged cache.

   A query is one head of one row. Up to MAX_ROWS queries of one sequence and KV head form a bundle. Positions are cut
   into segments at multiples of SEGMENT, and a bundle reads a segment's pages once: scores, then a softmax a query,
   then the weighted values. A query's segments are merged in order.

   A score is one chain over the head's dimension, a weighted value one chain over the segment's positions that its
   query sees, and the softmax gives a position the lane of its place in the page. So a query's bits don't depend on its
   bundle or on the threads, and no slot that it can't see has any effect.

   In a cache of SCALED_BYTES the codes are multiplied as floats. A key's scale then multiplies its score, and a value's
   its weight. A cache of BFLOAT16 is multiplied in pairs, as bfloat16 weights are: queries and weights are rounded to
   bfloat16, and subnormals count as 0. */
#pragma once

#include "pool.h"
#include "segment.h"

enum { BLOCK_BUNDLES = 8 }; /* that visit a segment one after another, while it is in the second-level cache */

/* Queries first..first + count of a KV head, numbered row by row. */
typedef struct {
    int32_t kv_head, first, count;
} bundle;

/* A task is a block of bundles. If there are too few bundles for the threads, every segment of each is a task first. */
typedef struct attention_job {
    void (*work)(const struct attention_job *, ptrdiff_t task, int thread);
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

/* The first query head that reads `kv_head`, or the number of query heads if none is left. */
static ptrdiff_t first_reader(const attention_args *args, ptrdiff_t kv_head) {
    return min(max(0, kv_head * args->group - args->offset), args->queries.columns / args->cache.dim);
}

/* Query q sees the positions from[q]..to[q], and some query sees each of any_from..any_to. */
typedef struct {
    int count;
    ptrdiff_t kv_head;
    const int32_t *table;
    float *queries; /* [count][padded], scaled */
    float *turned;  /* the thread's memory for `score_latent` */
    float *out[MAX_ROWS], sinks[MAX_ROWS];
    const float *bias[MAX_ROWS];
    ptrdiff_t from[MAX_ROWS], to[MAX_ROWS], any_from, any_to;
} bundle_view;

static void view_bundle(bundle_view *view, const attention_job *job, bundle mine, int thread, int nth) {
    const attention_args *args = job->args;
    float *queries = job->scratch + thread * job->thread_floats + nth * job->partial_floats;
    view->turned = job->scratch + (thread + 1) * job->thread_floats - job->turned_floats;
    const kv_cache *cache = &args->cache;
    const ptrdiff_t dim = cache->dim;
    const ptrdiff_t head = first_reader(args, mine.kv_head), readers = first_reader(args, mine.kv_head + 1) - head;
    view->count = mine.count, view->queries = queries, view->any_from = PTRDIFF_MAX, view->any_to = 0;
    ptrdiff_t row = mine.first / readers, own_head = head + mine.first % readers;
    view->kv_head = mine.kv_head, view->table = args->tables + args->sequences[row] * args->table_width;
    for (int q = 0; q < mine.count; q++, own_head++) {
        if (own_head == head + readers) row++, own_head = head;
        const float *query = args->queries.data + row * args->queries.stride + own_head * dim;
        for (ptrdiff_t i = 0; i < dim; i += LANES) {
            const vec scaled = load_some(query + i, dim - i) * args->scale;
            if (cache->type == BFLOAT16) store_factors(queries + q * cache->padded, i, scaled);
            else store(queries + q * cache->padded + i, scaled);
        }
        view->out[q] = args->out.data + row * args->out.stride + own_head * dim;
        view->bias[q] = args->bias.data ? args->bias.data + own_head * args->bias.stride + args->shifts[row] : NULL;
        view->sinks[q] = args->sinks ? args->sinks[own_head] : 0;
        view->to[q] = (ptrdiff_t)args->positions[row] + 1;
        view->from[q] = max(min(args->first, view->to[q] - 1), args->window ? view->to[q] - args->window : 0);
        view->any_from = min(view->any_from, view->from[q]), view->any_to = max(view->any_to, view->to[q]);
    }
}

static bool sees(ptrdiff_t from, ptrdiff_t to, ptrdiff_t start) { return from < start + SEGMENT && to > start; }

/* The pages that a bundle is to read first from `start` on. */
static void list_ahead(const char **ahead, const kv_cache *cache, const bundle_view *view, ptrdiff_t start) {
    const ptrdiff_t first = max(view->any_from, start) / PANEL, last = (view->any_to - 1) / PANEL;
    const page_array keys = cache->keys.data ? cache->keys : cache->values;
    for (int p = 0; p < AHEAD_PAGES; p++) ahead[p] = page_at(keys, view->kv_head, view->table[min(first + p, last)]);
}

/* The segment that begins at `start`, for those queries that see any of it. Positions here count from that start.

   The caller goes on with the bundle `next` at `next_start`, whose first pages are fetched meanwhile. */
static void attend_segment(partial *result, const attention_args *args, const bundle_view *view, ptrdiff_t start,
                           const bundle_view *next, ptrdiff_t next_start) {
    const kv_cache *cache = &args->cache;
    const dtype type = cache->type;
    const int rows = view->count;
    const ptrdiff_t first = max(0, view->any_from - start) / PANEL;
    const ptrdiff_t stop = min(SEGMENT_PAGES, ceil_div(view->any_to - start, PANEL));

    const char *in_order[2 * SEGMENT_PAGES + AHEAD_PAGES], **value_pages = in_order + stop - first;
    const float *key_scales[SEGMENT_PAGES], *value_scales[SEGMENT_PAGES];
    for (ptrdiff_t page = first; page < stop; page++) {
        const ptrdiff_t block = view->table[start / PANEL + page];
        value_pages[page] = page_at(cache->values, view->kv_head, block);
        in_order[page] = cache->keys.data ? page_at(cache->keys, view->kv_head, block) : value_pages[page];
        if (type != SCALED_BYTES) continue;
        fetch(key_scales[page] = (float *)page_at(cache->key_scales, view->kv_head, block));
        fetch(value_scales[page] = (float *)page_at(cache->value_scales, view->kv_head, block));
    }
    list_ahead(value_pages + stop, cache, next, next_start);
    const pages keys = {in_order, cache->dim, cache->padded}, values = {value_pages, cache->dim, cache->padded};

    _Alignas(64) float scores[MAX_ROWS * SCORE_STRIDE];
    if (cache->keys.data) score(rows, type, &keys, view->queries, first, stop, scores);
    else score_latent(rows, type, &keys, view->queries, first, stop, scores, view->turned);
    if (type == SCALED_BYTES) apply_scales(rows, key_scales, first, stop, scores);

    span seen[MAX_ROWS] = {0}, shared = {0, SEGMENT};
    for (int q = 0; q < rows; q++) {
        seen[q] = (span){max(0, view->from[q] - start), min(SEGMENT, view->to[q] - start)};
        shared = (span){max(shared.from, seen[q].from), min(shared.to, seen[q].to)};
        const float *bias = view->bias[q] ? view->bias[q] + start : NULL;
        if (args->softcap || bias) adjust(scores + q * SCORE_STRIDE, seen[q].from, seen[q].to, args->softcap, bias);
    }
    softmax(rows, scores, seen, shared, first, stop, result->peaks, result->sums);
    if (type == SCALED_BYTES) apply_scales(rows, value_scales, first, stop, scores);
    if (type == BFLOAT16) {
        round_weights(rows, first, stop, scores);
        shared = (span){shared.from + (shared.from & 1), shared.to - (shared.to & 1)};
    }

    float *totals = memset(result->totals, 0, rows * cache->padded * sizeof(float));
    for (int q = 0; q < rows; q++)
        if (seen[q].from < shared.from)
            weigh(1, type, &values, scores + q * SCORE_STRIDE, seen[q].from, min(shared.from, seen[q].to),
                  totals + q * cache->padded);
    weigh(rows, type, &values, scores, shared.from, shared.to, totals);
    for (int q = 0; q < rows; q++)
        if (seen[q].to > shared.to)
            weigh(1, type, &values, scores + q * SCORE_STRIDE, max(shared.from, shared.to), seen[q].to,
                  totals + q * cache->padded);
}

/* Adds the segment that begins at `start` to the earlier ones. */
static void merge(partial *so_far, const partial *next, const bundle_view *view, ptrdiff_t start, ptrdiff_t padded) {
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

static void attend_to_one_segment(const attention_job *job, ptrdiff_t task, int thread) {
    const ptrdiff_t start = task % job->segments * SEGMENT;
    bundle_view view;
    view_bundle(&view, job, job->bundles[task / job->segments], thread, 0);
    if (sees(view.any_from, view.any_to, start))
        attend_segment(partial_at(job, job->split, task), job->args, &view, start, &view, start + SEGMENT);
}

/* e^x, for any x. */
static float odds_of(float x) {
    const float small = exponential(splat(-fabsf(x)))[0];
    return x > 0 ? 1 / small : small;
}

static void attend_block(const attention_job *job, ptrdiff_t task, int thread) {
    const ptrdiff_t first = task * job->block, count = min(job->block, job->bundle_count - first);
    float *partials = job->scratch + thread * job->thread_floats + job->block * job->partial_floats;
    bundle_view views[BLOCK_BUNDLES];
    for (int b = 0; b < count; b++) view_bundle(views + b, job, job->bundles[first + b], thread, b);

    const ptrdiff_t dim = job->args->cache.dim, padded = job->args->cache.padded;
    for (ptrdiff_t segment = 0, start = 0; segment < job->segments; segment++, start += SEGMENT)
        for (int b = 0; b < count; b++) {
            if (!sees(views[b].any_from, views[b].any_to, start)) continue;
            partial *so_far = partial_at(job, partials, b), *own;
            if (job->split) {
                own = partial_at(job, job->split, (first + b) * job->segments + segment);
            } else {
                const bool is_last = b + 1 == count;
                own = views[b].any_from >= start ? so_far : partial_at(job, partials, count);
                const bundle_view *next = is_last ? views : views + b + 1;
                attend_segment(own, job->args, views + b, start, next, is_last ? start + SEGMENT : start);
            }
            if (own != so_far) merge(so_far, own, views + b, start, padded);
        }

    for (int b = 0; b < count; b++) {
        const partial *whole = partial_at(job, partials, b);
        for (int q = 0; q < views[b].count; q++) {
            const float sum = whole->sums[q] + (job->args->sinks ? odds_of(views[b].sinks[q] - whole->peaks[q]) : 0);
            for (ptrdiff_t i = 0; i < dim; i += LANES)
                store_some(views[b].out[q] + i, load(whole->totals + q * padded + i) * (1 / sum), dim - i);
        }
    }
}

static void attention_task(void *context, ptrdiff_t task, int thread) {
    const attention_job *job = context;
    const uint32_t mode = float_mode();
    const bool flushes = job->args->cache.type == BFLOAT16;
    if (flushes) set_float_mode(mode | FLUSH_SUBNORMALS);
    job->work(job, task, thread);
    if (flushes) set_float_mode(mode);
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
        job.work = attend_to_one_segment;
        pool_run(attention_task, &job, splits);
    }
    job.work = attend_block;
    pool_run(attention_task, &job, ceil_div(count, job.block));
    return true;
}
