/* out = activation(x W + bias). In a gated matrix the panels alternate: gate, up, gate, up.

   Rows are taken in bands that stay in the cache, and weights in groups of a few panels. A group serves a whole band,
   while the next one is fetched at the pace that ends with the band's last row. One or two rows can't keep the
   arithmetic busy: they stream several panels at once, and fetch just ahead in each. */
#pragma once

#include "functions.h"
#include "pool.h"
#include "tile.h"

enum {
    /* Products are summed in chains of this length, and the chains in order. In one long chain every term after a
       large one is rounded coarsely, which tripled the error of GPT-2's logits. */
    CHAIN = 128,
    GROUP_COLUMNS = MAX_PANELS * PANEL,
    BAND_FLOATS = 64 << 10, /* of x: half of a small second-level cache */
    MIN_BAND_ROWS = 24,     /* with fewer, reading the weights again would cost more than it saves */
    STREAMING_ROWS = 2,
    STREAMING_LEAD = 1024, /* bytes */
};

typedef struct {
    const matmul_args *args;
    ptrdiff_t bands, shares; /* a task is one band of the rows times one share of the panels */
} matmul_job;

/* The work of one row tile on one group. */
typedef struct {
    const float *x;
    ptrdiff_t stride, depth;
    const char *weights, *ahead;
    ptrdiff_t ahead_step;
    int panels;
} group_pass;

INLINE void multiply_panels(int rows, int panels, dtype type, const group_pass *pass, int first, float *products) {
    lines w = {.step = PANEL * size_of(type)}, ahead = {.step = pass->ahead_step};
    UNROLLED for (int p = 0; p < panels; p++) {
        w.panel[p] = pass->weights + (first + p) * pass->depth * w.step;
        ahead.panel[p] = pass->ahead + (first + p) * pass->depth * w.step;
    }
    tile sums;
    tile_clear(sums, rows, panels);
    tile_store(sums, rows, panels, products + first * PANEL, GROUP_COLUMNS);
    for (ptrdiff_t k = 0; k < pass->depth; k += CHAIN) {
        tile_clear(sums, rows, panels);
        tile_multiply(sums, rows, panels, type, pass->x + k, pass->stride, &w, min(CHAIN, pass->depth - k), &ahead);
        tile_add(sums, rows, panels, products + first * PANEL, GROUP_COLUMNS);
        UNROLLED for (int p = 0; p < panels; p++) w.panel[p] += CHAIN * w.step, ahead.panel[p] += CHAIN * ahead.step;
    }
}

INLINE void multiply_group_as(int rows, dtype type, const group_pass *pass, float *products) {
    const int wide = panels_beside(rows);
    int p = 0;
    for (; p + wide <= pass->panels; p += wide) multiply_panels(rows, wide, type, pass, p, products);
    for (; wide > 2 && p + 2 <= pass->panels; p += 2) multiply_panels(rows, 2, type, pass, p, products);
    for (; wide > 1 && p < pass->panels; p++) multiply_panels(rows, 1, type, pass, p, products);
}

static __attribute__((noinline)) void multiply_group(int rows, dtype type, const group_pass *pass, float *products) {
    WITH_CONSTANTS(multiply_group_as, rows, type, pass, products)
}

/* Turns one row's products for panels first..first + panels into outputs. */
static void finish_row(const matmul_args *args, float *products, ptrdiff_t row, ptrdiff_t first, int panels) {
    if (args->bias)
        for (int i = 0; i < panels * PANEL; i += LANES)
            store(products + i, load(products + i) + load(args->bias + first * PANEL + i));
    for (int p = 0; p < panels; p += 1 + args->gated) {
        for (int i = 0; i < PANEL; i += LANES) {
            ptrdiff_t column = ((first + p) >> args->gated) * PANEL + i, left = args->out.columns - column;
            if (left <= 0) return;
            float *out = args->out.data + row * args->out.stride + column;
            vec value = activate(args->activation, load(products + p * PANEL + i));
            if (args->gated) value *= load(products + (p + 1) * PANEL + i);
            store_some(out, value, left);
        }
    }
}

/* Rows row..stop of the outputs of one group: the panels first..first + panels. */
static void compute_group(const matmul_args *args, ptrdiff_t first, int panels, ptrdiff_t row, ptrdiff_t stop) {
    const ptrdiff_t depth = args->x.columns, line = PANEL * size_of(args->type);
    const ptrdiff_t tiles = ceil_div(stop - row, MAX_ROWS);
    group_pass pass = {
        .stride = args->x.stride, .depth = depth, .weights = args->weights + first * depth * line,
        .ahead_step = ceil_div(line, tiles), .panels = panels,
    };
    _Alignas(64) float products[MAX_ROWS * GROUP_COLUMNS];
    for (ptrdiff_t t = 0; t < tiles; t++) {
        const int rows = ceil_div(stop - row, tiles - t); /* 16 rows are 6 + 5 + 5: no tile is thin */
        pass.x = args->x.data + row * args->x.stride;
        pass.ahead = pass.weights + (args->x.rows <= STREAMING_ROWS
                                         ? STREAMING_LEAD
                                         : (pass.panels * line + min(t * pass.ahead_step, line)) * depth);
        multiply_group(rows, args->type, &pass, products);
        for (int r = 0; r < rows; r++) finish_row(args, products + r * GROUP_COLUMNS, row++, first, pass.panels);
    }
}

static void matmul_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    const matmul_args *args = job->args;
    const ptrdiff_t rows = args->x.rows, band = task / job->shares, share = task % job->shares;
    const ptrdiff_t tiles = ceil_div(rows, MAX_ROWS), pairs = ceil_div(args->panels, 2); /* a gate stays with its up */
    const ptrdiff_t row = tiles * band / job->bands * MAX_ROWS, stop = tiles * (band + 1) / job->bands * MAX_ROWS;
    const ptrdiff_t end = min(args->panels, pairs * (share + 1) / job->shares * 2);
    const ptrdiff_t group = max(2, panels_beside(min(rows, MAX_ROWS)));
    for (ptrdiff_t first = pairs * share / job->shares * 2; first < end; first += group)
        compute_group(args, first, min(group, end - first), row, min(stop, rows));
}

static void matmul(matmul_args *args) {
    if (!args->x.rows) return;
    matmul_job job = {.args = args, .shares = pool_threads()};
    job.bands = ceil_div(args->x.rows, max(MIN_BAND_ROWS, BAND_FLOATS / max(1, args->x.columns)));
    pool_run(matmul_task, &job, job.bands * job.shares);
}
