/* out = activation(x W + bias). In a gated matrix the panels alternate: gate, up, gate, up.

   The weights are read from memory once for a band of rows, which is a whole step's by default. They are taken in
   groups of a few panels, and a group chain by chain: a chain's lines stay in the first-level cache while every tile
   of the band visits them, and the tiles fetch the next chain between them. x is first staged in the order in which it
   is read. */
#pragma once

#include "functions.h"
#include "pool.h"
#include "tile.h"

enum {
    /* Products are summed in chains of this length, and the chains in order. In one long chain every term after a
       large one is rounded coarsely, which tripled the error of GPT-2's logits. */
    CHAIN = 128,
    GROUP_COLUMNS = MAX_PANELS * PANEL,
    BAND_TILES = 44,
    STAGED_ROWS = 16,   /* in a task */
    WIDENING_TILES = 4, /* from which a narrow set widens a chain's pairs once for all of them */
};

typedef struct {
    const matmul_args *args;
    bool paired;
    float *staged;           /* [chains][rows][CHAIN] floats, or if `paired` half as many PAIRS; padded with zeros */
    ptrdiff_t bands, shares; /* a task is one band of the rows times one share of the panels */
} matmul_job;

INLINE vec odd_first(vec x) {
    typedef uint64_t twos __attribute__((vector_size(sizeof(vec))));
    return (vec)((twos)x << 32 | (twos)x >> 32);
}

static void stage_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    const matrix x = job->args->x;
    const bool rounds = job->args->rounds, paired = DOTS_PAIRS && job->paired;
    for (ptrdiff_t row = task * STAGED_ROWS; row < min(x.rows, (task + 1) * STAGED_ROWS); row++)
        for (ptrdiff_t k = 0; k < x.columns; k += LANES) {
            const vec value = load_some(x.data + row * x.stride + k, x.columns - k);
            float *to = job->staged + (((k / CHAIN * x.rows + row) * CHAIN + k % CHAIN) >> paired);
            if (paired) memcpy(to, (halves[]){to_bfloat16(value)}, sizeof(halves));
            else if (job->args->type != PAIRS) store(to, value);
            else store(to, odd_first(rounds ? nearest_bfloat16(value) : value));
        }
}

/* The work of one row tile on one chain of a group. */
typedef struct {
    const float *x;
    const char *weights, *ahead;
    ptrdiff_t lines, panel_bytes, ahead_step, ahead_panel_bytes;
    int panels;
} chain_pass;

/* Points the pass at a copy of its PAIRS as FLOAT32, [2][CHAIN][PANEL]. */
static void widen_chain(chain_pass *pass, float *to) {
    for (int p = 0; p < pass->panels; p++)
        for (ptrdiff_t k = 0; k < pass->lines; k++) EACH_VEC(v) {
            const vec pairs = load(pass->weights + p * pass->panel_bytes + (k * PANEL + v * LANES) * sizeof(float));
            float *own = to + (p * CHAIN + 2 * k) * PANEL + v * LANES;
            store(own, odd_of(pairs)), store(own + PANEL, even_of(pairs));
        }
    pass->weights = (const char *)to, pass->lines *= 2, pass->panel_bytes = CHAIN * PANEL * sizeof(float);
    pass->ahead_step = ceil_div(pass->ahead_step, 2);
}

INLINE void multiply_panels(int rows, int panels, dtype type, bool paired, const chain_pass *pass, int first,
                            float *products) {
    lines w = {.step = PANEL * size_of(type)}, ahead = {.step = pass->ahead_step};
    UNROLLED for (int p = 0; p < panels; p++) {
        w.panel[p] = pass->weights + (first + p) * pass->panel_bytes;
        ahead.panel[p] = pass->ahead + (first + p) * pass->ahead_panel_bytes;
    }
    tile sums;
    tile_clear(sums, rows, panels);
    tile_multiply(sums, rows, panels, type, paired, pass->x, CHAIN >> paired, &w, pass->lines, &ahead);
    tile_add(sums, rows, panels, products + first * PANEL, GROUP_COLUMNS);
}

INLINE void multiply_chain_as(int rows, dtype type, bool paired, const chain_pass *pass, float *products) {
    const int wide = panels_beside(rows);
    int p = 0;
    for (; p + wide <= pass->panels; p += wide) multiply_panels(rows, wide, type, paired, pass, p, products);
    for (; wide > 2 && p + 2 <= pass->panels; p += 2) multiply_panels(rows, 2, type, paired, pass, p, products);
    for (; wide > 1 && p < pass->panels; p++) multiply_panels(rows, 1, type, paired, pass, p, products);
}

static __attribute__((noinline)) void multiply_chain(int rows, dtype type, bool paired, const chain_pass *pass,
                                                     float *products) {
    if (DOTS_PAIRS && paired) WITH_ROWS(multiply_chain_as, rows, PAIRS, true, pass, products)
    else if (type == PAIRS) WITH_ROWS(multiply_chain_as, rows, PAIRS, false, pass, products)
    else if (type == FLOAT16) WITH_ROWS(multiply_chain_as, rows, FLOAT16, false, pass, products)
    else WITH_ROWS(multiply_chain_as, rows, FLOAT32, false, pass, products)
}

INLINE void finish_as(activation kind, bool gated, const matmul_args *args, const float *products, ptrdiff_t row,
                      int rows, ptrdiff_t first, int panels) {
    const matrix out = args->out;
    for (int i = 0; i < panels * PANEL; i += LANES) {
        const ptrdiff_t column = ((first + i / PANEL) >> gated) * PANEL + i % PANEL, left = out.columns - column;
        if (left <= 0 || (gated && i / PANEL % 2)) continue;
        const float *bias = args->bias ? args->bias + first * PANEL + i : NULL;
        for (int r = 0; r < rows; r++) {
            const float *own = products + r * GROUP_COLUMNS + i;
            vec value = activate(kind, bias ? load(own) + load(bias) : load(own));
            if (gated) value *= bias ? load(own + PANEL) + load(bias + PANEL) : load(own + PANEL);
            store_some(out.data + (row + r) * out.stride + column, value, left);
        }
    }
}

/* Turns the products of rows row..row + rows and panels first..first + panels into outputs. */
static void finish_rows(const matmul_args *args, const float *products, ptrdiff_t row, int rows, ptrdiff_t first,
                        int panels) {
    if (args->activation == IDENTITY && !args->gated)
        finish_as(IDENTITY, false, args, products, row, rows, first, panels);
    else finish_as(args->activation, args->gated, args, products, row, rows, first, panels);
}

/* A row's outputs were last read by other cores, and take as long to fetch as memory does. */
static void claim_outputs(const matmul_args *args, ptrdiff_t row, ptrdiff_t first, int panels) {
    const float *out = args->out.data + row * args->out.stride;
    for (ptrdiff_t p = first; p < first + panels; p += 1 + args->gated)
        __builtin_prefetch(out + (p >> args->gated) * PANEL, 1);
}

/* Rows row..row + count of the outputs of one group: the panels first..first + panels. */
static void compute_group(const matmul_job *job, ptrdiff_t first, int panels, ptrdiff_t row, int count) {
    const matmul_args *args = job->args;
    const bool pairs = args->type == PAIRS;
    const ptrdiff_t line = PANEL * size_of(args->type), lines = ceil_div(args->x.columns, 1 + pairs);
    const ptrdiff_t chain_lines = CHAIN >> pairs, row_floats = CHAIN >> job->paired;
    /* Tiles are of even height, so none is thin: 16 rows are 6 + 5 + 5. */
    const int tiles = ceil_div(count, MAX_ROWS), height = count / tiles, taller = count % tiles;
    const bool widens = PANEL_VECS > 1 && pairs && tiles >= WIDENING_TILES; /* such sets have groups of two panels */
    const ptrdiff_t panel_bytes = lines * line, ahead_step = ceil_div(line, tiles);
    const char *group = args->weights + first * panel_bytes;
    _Alignas(64) float products[BAND_TILES * MAX_ROWS * GROUP_COLUMNS], widened[2 * CHAIN * PANEL];
    memset(products, 0, count * GROUP_COLUMNS * sizeof(float));

    const uint32_t mode = float_mode();
    if (args->rounds) set_float_mode(mode | FLUSH_SUBNORMALS);
    for (ptrdiff_t k = 0, chain = 0; k < lines; k += chain_lines, chain++) {
        chain_pass pass = {.weights = group + k * line, .lines = min(chain_lines, lines - k), .panels = panels,
                           .panel_bytes = panel_bytes, .ahead_step = ahead_step, .ahead_panel_bytes = panel_bytes};
        const bool is_last = k + chain_lines >= lines;
        const char *next = is_last ? group + panels * panel_bytes : pass.weights + chain_lines * line;
        if (widens) widen_chain(&pass, widened);
        for (int t = 0, done = 0; t < tiles; t++) {
            const int rows = height + (t < taller);
            pass.x = job->staged + (chain * args->x.rows + row + done) * row_floats;
            pass.ahead = next + min(t * ahead_step, line) * chain_lines;
            for (int r = 0; is_last && r < rows; r++) claim_outputs(args, row + done + r, first, panels);
            multiply_chain(rows, widens ? FLOAT32 : args->type, job->paired, &pass, products + done * GROUP_COLUMNS);
            done += rows;
        }
    }
    if (args->rounds) set_float_mode(mode);
    for (int r = 0; r < count; r += MAX_ROWS)
        finish_rows(args, products + r * GROUP_COLUMNS, row + r, min(MAX_ROWS, count - r), first, panels);
}

/* The first panel of a share. A gate stays with its up. */
static ptrdiff_t share_start(ptrdiff_t panels, ptrdiff_t share, ptrdiff_t shares) {
    return min(panels, ceil_div(panels, 2) * share / shares * 2);
}

static void matmul_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    const ptrdiff_t rows = job->args->x.rows, band = task / job->shares, share = task % job->shares;
    const ptrdiff_t row = rows * band / job->bands, count = rows * (band + 1) / job->bands - row;
    const ptrdiff_t end = share_start(job->args->panels, share + 1, job->shares);
    const ptrdiff_t group = max(2, panels_beside(min(rows, MAX_ROWS)));
    for (ptrdiff_t first = share_start(job->args->panels, share, job->shares); first < end; first += group)
        compute_group(job, first, min(group, end - first), row, count);
}

static bool matmul(matmul_args *args) {
    const matrix x = args->x;
    if (!x.rows || !args->panels) return true;
    matmul_job job = {.args = args, .paired = DOTS_PAIRS && args->rounds, .shares = pool_threads()};
    job.bands = ceil_div(x.rows, BAND_TILES * MAX_ROWS);
    if (!(job.staged = pool_scratch(ceil_div(x.columns, CHAIN) * CHAIN * x.rows * sizeof(float)))) return false;
    pool_run(stage_task, &job, ceil_div(x.rows, STAGED_ROWS));
    pool_run(matmul_task, &job, job.bands * job.shares);
    return true;
}
