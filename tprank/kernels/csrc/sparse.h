/* Sparse attention: an indexer selects some positions for each row, and the row attends to those alone.

   A position's index score is one chain over the heads, of terms that are attention's scores. So it depends on no other
   row or position, and of equal scores the earliest positions are selected. */
#pragma once

#include "attention.h"

enum { SELECT_ROWS = 16 }; /* whose index scores are held at once */

/* The positions that a row may select. */
static span candidates_of(const selection_args *args, ptrdiff_t row) {
    return (span){min(args->first, args->positions[row]), (ptrdiff_t)args->positions[row] + 1};
}

static bool selects_all(const selection_args *args, ptrdiff_t row) {
    const span all = candidates_of(args, row);
    return all.to - all.from <= args->selection.columns;
}

static const char *page_of_row(const selection_args *args, ptrdiff_t row, ptrdiff_t page) {
    const int32_t *table = args->tables + args->sequences[row] * args->table_width;
    return page_at(args->cache.values, 0, table[min(page, args->positions[row] / PANEL)]);
}

typedef struct {
    const select_args *args;
    ptrdiff_t first_row, segments;
    int32_t *ranks; /* [SELECT_ROWS][segments * SEGMENT] */
    float *turned;  /* [threads][MAX_PANELS * PANEL * dim] */
} select_job;

/* Integers in the order of the scores. NaN is the largest, and both zeros are one. */
INLINE bits ranks_of(vec scores) {
    const bits own = (bits)where(scores == scores, scores + 0.f, splat(NAN));
    return own ^ -(own >> 31) >> 1;
}

static void index_task(void *context, ptrdiff_t task, int thread) {
    const select_job *job = context;
    const selection_args *rows = &job->args->rows;
    const ptrdiff_t row = job->first_row + task / job->segments, dim = rows->cache.dim;
    const ptrdiff_t heads = job->args->weights.columns, first = task % job->segments * SEGMENT_PAGES;
    const ptrdiff_t stop = min(first + SEGMENT_PAGES, rows->positions[row] / PANEL + 1);
    if (selects_all(rows, row)) return;
    const float *queries = rows->queries.data + row * rows->queries.stride;
    const float *weights = job->args->weights.data + row * job->args->weights.stride;
    for (ptrdiff_t page = first, count; (count = min(MAX_PANELS, stop - page)) > 0; page += count) {
        const char *latents[MAX_PANELS + AHEAD_PAGES], *turned[MAX_PANELS + AHEAD_PAGES];
        for (int p = 0; p < MAX_PANELS + AHEAD_PAGES; p++) latents[p] = page_of_row(rows, row, page + p);
        float *memory = job->turned + thread * MAX_PANELS * PANEL * dim;
        const pages keys = turn_pages(turned, memory, FLOAT32, rows->cache.type,
                                      &(pages){latents, dim, dim}, 0, count);
        _Alignas(64) float scores[MAX_ROWS * SCORE_STRIDE];
        vec sums[MAX_PANELS * PANEL_VECS] = {0};
        for (ptrdiff_t head = 0, some; (some = min(MAX_ROWS, heads - head)) > 0; head += some) {
            score(some, FLOAT32, &keys, queries + head * dim, 0, count, scores);
            for (int h = 0; h < some; h++) UNROLLED for (int v = 0; v < MAX_PANELS * PANEL_VECS; v++) {
                if (v >= count * PANEL_VECS) break;
                const vec positive = larger(splat(0), load(scores + h * SCORE_STRIDE + v * LANES));
                sums[v] = multiply_add(positive, splat(weights[head + h]), sums[v]);
            }
        }
        int32_t *ranks = job->ranks + task * SEGMENT + (page - first) * PANEL;
        for (int v = 0; v < count * PANEL_VECS; v++) store(ranks + v * LANES, (vec)ranks_of(sums[v]));
    }
}

static int32_t count_above(const int32_t *ranks, span all, int32_t edge) {
    int32_t count = 0;
    for (ptrdiff_t i = all.from; i < all.to; i++) count += ranks[i] > edge;
    return count;
}

/* A bisection finds the rank of the last position that is selected. */
static void choose_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const select_job *job = context;
    const selection_args *rows = &job->args->rows;
    const ptrdiff_t row = job->first_row + task, wanted = rows->selection.columns;
    const span all = candidates_of(rows, row);
    float *out = rows->selection.data + row * rows->selection.stride;
    if (selects_all(rows, row)) {
        for (ptrdiff_t i = 0; i < wanted; i++) out[i] = all.from + i;
        return;
    }
    const int32_t *ranks = job->ranks + task * job->segments * SEGMENT;
    int64_t edge = INT32_MIN;
    for (int64_t step = INT64_C(1) << 31; step; step /= 2)
        if (count_above(ranks, all, edge + step - 1) >= wanted) edge += step;
    ptrdiff_t ties = wanted - count_above(ranks, all, edge);
    for (ptrdiff_t i = all.from; i < all.to; i++)
        if (ranks[i] > edge || (ranks[i] == edge && ties-- > 0)) *out++ = i;
}

static bool select_positions(select_args *args) {
    const selection_args *rows = &args->rows;
    select_job job = {args};
    for (ptrdiff_t row = 0; row < rows->queries.rows; row++)
        job.segments = max(job.segments, rows->positions[row] / SEGMENT + 1);
    const ptrdiff_t turned = pool_threads() * MAX_PANELS * PANEL * rows->cache.dim;
    const ptrdiff_t ranks = min(SELECT_ROWS, rows->queries.rows) * job.segments * SEGMENT;
    if (!(job.turned = pool_scratch(turned * sizeof(float) + ranks * sizeof(int32_t)))) return false;
    job.ranks = (int32_t *)(job.turned + turned);
    for (ptrdiff_t count; (count = min(SELECT_ROWS, rows->queries.rows - job.first_row)) > 0; job.first_row += count) {
        pool_run(index_task, &job, count * job.segments);
        pool_run(choose_task, &job, count);
    }
    return true;
}

typedef struct {
    const attend_selected_args *args;
    ptrdiff_t row, count;
} gather_job;

/* Fills one page of keys and one of values from a row's selected latents. */
static void gather_task(void *context, ptrdiff_t page, int thread) {
    (void)thread;
    const gather_job *job = context;
    const selection_args *rows = &job->args->rows;
    const dtype type = rows->cache.type;
    const ptrdiff_t dim = rows->cache.dim, size = dim * size_of(type), first = candidates_of(rows, job->row).from;
    const float *selected = rows->selection.data + job->row * rows->selection.stride;
    char *keys = page_at(job->args->gathered.keys, 0, page), *values = page_at(job->args->gathered.values, 0, page);
    for (ptrdiff_t slot = 0; slot < PANEL; slot++) {
        const ptrdiff_t i = min(page * PANEL + slot, job->count - 1);
        const ptrdiff_t position = selects_all(rows, job->row) ? first + i : (ptrdiff_t)selected[i];
        memcpy(values + slot * size, page_of_row(rows, job->row, position / PANEL) + position % PANEL * size, size);
    }
    if (type == FLOAT32) turn_page(keys, FLOAT32, FLOAT32, values, values, dim);
    else if (type == FLOAT16) turn_page(keys, FLOAT16, FLOAT16, values, values, dim);
    else turn_page(keys, BFLOAT16, BFLOAT16, values, values, dim);
}

/* Each row's latents become a short sequence of their own, which all its heads then read as in dense attention. */
static bool attend_selected(attend_selected_args *args) {
    const selection_args *rows = &args->rows;
    const ptrdiff_t width = rows->queries.columns, blocks = ceil_div(rows->selection.columns, PANEL);
    int32_t table[MAX_SELECTED / PANEL], sequence = 0;
    for (ptrdiff_t page = 0; page < blocks; page++) table[page] = page;
    for (ptrdiff_t row = 0; width && row < rows->queries.rows; row++) {
        const span all = candidates_of(rows, row);
        const int32_t last = min(all.to - all.from, rows->selection.columns) - 1;
        pool_run(gather_task, &(gather_job){args, row, last + 1}, last / PANEL + 1);
        attention_args one = {
            .out = {args->out.data + row * args->out.stride, 1, width},
            .queries = {rows->queries.data + row * rows->queries.stride, 1, width},
            .cache = args->gathered, .positions = &last, .sequences = &sequence, .tables = table,
            .group = width / rows->cache.dim, .scale = args->scale,
        };
        if (!attend(&one)) return false;
    }
    return true;
}
