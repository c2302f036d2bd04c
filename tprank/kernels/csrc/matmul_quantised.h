/* The matmul on integer codes, and on 4-bit floats, which are halves of small integers.

   The rows of x are first rounded to 8 bits, tile by tile. Then each pair of panels meets all the tiles of a band. */
#pragma once

#include "amx.h"

/* What the tiles multiply: a checkpoint's own codes, or rotated ones as nibbles, as bytes, or as bytes on AMX. */
typedef enum { PUBLISHED, NIBBLES, BYTES, AMX } tile_kind;

/* A tile's rounded groups lie together: [rounded][its rows]. */
typedef struct {
    const quantised_args *args;
    tile_kind kind;
    tile_function *multiply;
    ptrdiff_t groups, rounded, rounded_bytes; /* groups of GROUP weights; a row's rounded groups, and the size of one */
    char *shared;   /* [x.rows][rounded]: rows that visit several experts are rounded once, and then copied */
    char *expanded; /* [threads][2 panels of 8-bit codes]; NULL unless nibbles are expanded */
    schedule schedule;
} quantised_job;

static char *tile_at(const quantised_job *job, ptrdiff_t sorted) {
    return (char *)job->schedule.staged + sorted * job->rounded * job->rounded_bytes;
}

static void stage_row(const quantised_job *job, char *to, ptrdiff_t step, const float *row) {
    if (job->kind == PUBLISHED) round_row(job->args, to, step, row);
    else rotate_row(to, step, row, job->args->matmul.x.columns, job->kind == NIBBLES);
}

static void stage_shared_row(void *context, ptrdiff_t row, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const matrix x = job->args->matmul.x;
    stage_row(job, job->shared + row * job->rounded * job->rounded_bytes, job->rounded_bytes, x.data + row * x.stride);
}

INLINE void copy_groups(char *to, ptrdiff_t step, const char *from, ptrdiff_t count, ptrdiff_t size) {
    for (ptrdiff_t group = 0; group < count; group++) memcpy(to + group * step, from + group * size, size);
}

static void stage_tile(void *context, ptrdiff_t tile, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const schedule *s = &job->schedule;
    const band *b = &s->bands[s->band_of[tile]];
    const ptrdiff_t first = b->row + tile_start(b, tile - b->tile), size = job->rounded_bytes;
    const ptrdiff_t rows = b->row + tile_start(b, tile - b->tile + 1) - first;
    for (ptrdiff_t r = 0; r < rows; r++) {
        char *to = tile_at(job, first) + r * size;
        const char *from = job->shared ? job->shared + s->visits[first + r] / s->sharing * job->rounded * size : NULL;
        if (!from) stage_row(job, to, rows * size, next_input_row(s, first + r));
        else if (job->kind == PUBLISHED) copy_groups(to, rows * size, from, job->rounded, sizeof(rounded_group));
        else copy_groups(to, rows * size, from, job->rounded, size);
    }
}

/* A band's outputs of the panels first..first + panels. Several tiles fetch the next two panels between them. A single
   one is bound by memory, and takes the panels one after the other. */
static void compute_panels(const quantised_job *job, const band *b, ptrdiff_t first, int panels, int thread) {
    const quantised_args *args = job->args;
    const ptrdiff_t panel_bytes = job->groups * lines_of(args->coding) * LINE_BYTES;
    const ptrdiff_t next = panel_ahead(b, first + panels), expanded_bytes = job->groups * 8 * LINE_BYTES;
    const char *stored = args->matmul.weights + first * panel_bytes;
    const bool streams = b->tiles == 1 && job->kind != AMX;
    const char *ahead = streams ? stored + STREAM_AHEAD : args->matmul.weights + next * panel_bytes;
    char *expanded = job->expanded ? job->expanded + thread * 2 * expanded_bytes : NULL;
    const int at_once = job->kind == AMX ? 2 : streams ? 1 : TILE_PANELS;

    panel_pass pass = {args, .groups = job->groups, .panel_bytes = expanded ? expanded_bytes : panel_bytes};
    pass.ahead_step = ceil_div(expanded ? LINE_BYTES / 2 : LINE_BYTES, b->tiles);
    pass.panels_ahead = next - first;
    const ptrdiff_t fetched = pass.panel_bytes / LINE_BYTES * pass.ahead_step; /* by one tile, with one panel */
    _Alignas(64) float products[AMX_ROWS * GROUP_COLUMNS];
    const outputs results = outputs_of(&job->schedule, b, first, panels);
    for (ptrdiff_t t = 0, row = 0, rows; t < b->tiles; t++, row += rows) {
        rows = tile_start(b, t + 1) - row;
        pass.x = tile_at(job, b->row + row);
        claim_outputs(&results, row, rows);
        for (int p = 0; p < panels; p += at_once) {
            pass.panel = first + p, pass.codes = (expanded ? expanded : stored) + p * pass.panel_bytes;
            pass.nibbles = expanded && t == 0 ? stored + p * panel_bytes : NULL;
            pass.ahead = ahead + min((t * panels + p) * fetched, 2 * panel_bytes);
            tile_function *multiply = DOTS_BYTES && pass.nibbles && job->kind == BYTES ? expanding_tile : job->multiply;
            multiply(rows, min(at_once, panels - p), &pass, products + p * PANEL);
        }
        results.finish(&results, products, row, rows);
    }
}

static void quantised_task(void *context, ptrdiff_t task, int thread) {
    const quantised_job *job = context;
    const ptrdiff_t shares = job->schedule.shares;
    const band *b = &job->schedule.bands[task / shares];
    const ptrdiff_t end = share_start(b, task % shares + 1, shares);
    if (job->kind == AMX) configure_tiles();
    for (ptrdiff_t first = share_start(b, task % shares, shares); first < end; first += 2)
        compute_panels(job, b, first, min(2, end - first), thread);
    if (job->kind == AMX) release_tiles();
}

enum { AMX_LEAST_ROWS = 13, EXPANDING_LEAST_ROWS = 10 }; /* of a band, from which each of the two pays */

static quantised_job plan_job(const quantised_args *args, bool has_amx) {
    const matmul_args *matmul = &args->matmul;
    const ptrdiff_t rows = ceil_div(matmul->out.rows, matmul->visits.chosen ? matmul->visits.experts : 1);
    const ptrdiff_t groups = groups_held(matmul->x.columns, args->rotated), wide = ceil_div(groups, WIDE_SPAN);
    if (!args->rotated)
        return (quantised_job){args, PUBLISHED, published_tile(args), groups, groups, sizeof(rounded_group)};
    if (has_amx && rows >= AMX_LEAST_ROWS) return (quantised_job){args, AMX, amx_tile, groups, wide, AMX_GROUP_BYTES};
    if (args->grids && !(DOTS_BYTES && rows >= EXPANDING_LEAST_ROWS))
        return (quantised_job){args, NIBBLES, nibbles_tile, groups, wide, rotated_bytes(true)};
    return (quantised_job){args, BYTES, bytes_tile, groups, wide, rotated_bytes(false)};
}

static bool run_quantised(quantised_args *args, bool has_amx) {
    const matrix x = args->matmul.x, out = args->matmul.out;
    if (!out.rows || !args->matmul.panels) return true;
    quantised_job job = plan_job(args, has_amx);
    const bool expands = args->grids && job.kind != NIBBLES;
    const ptrdiff_t height = job.kind == AMX ? AMX_ROWS : MAX_ROWS, shared_rows = x.rows < out.rows ? x.rows : 0;
    const ptrdiff_t staged = ceil_div(((out.rows + shared_rows) * job.rounded + height) * job.rounded_bytes, 64) * 64;
    const ptrdiff_t expanded = expands ? pool_threads() * 2 * job.groups * GROUP * PANEL : 0;
    if (!make_schedule(&job.schedule, &args->matmul, height, staged + expanded)) return false;
    if (expands) job.expanded = (char *)job.schedule.staged + staged;
    if (shared_rows) {
        job.shared = tile_at(&job, out.rows);
        pool_run(stage_shared_row, &job, shared_rows);
    }
    pool_run(stage_tile, &job, job.schedule.tiles);
    pool_run(quantised_task, &job, job.schedule.count * job.schedule.shares);
    return true;
}

INLINE bool matmul_without_amx(quantised_args *args) { return run_quantised(args, false); }
INLINE bool matmul_with_amx(quantised_args *args) { return run_quantised(args, true); }
