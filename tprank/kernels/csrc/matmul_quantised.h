/* The matmul on 8-bit and 4-bit weights.

   Each row of x is first rounded to 8 bits, in groups of GROUP inputs with a scale each. A group's dot product is an
   exact integer. An output is the sum of its groups' products times their two scales, in the order of the groups: so
   here too its bits depend on nothing but its own row and weights. */
#pragma once

#include "dot.h"
#include "matmul.h"

enum {
    LINE = 4 * PANEL,                      /* bytes: four inputs of a panel's outputs, or eight in nibbles */
    TILE_PANELS = PANEL_VECS == 1 ? 2 : 1, /* what fits in the registers */
    STREAMS = 4,                           /* panels that a single tile fetches at once: Zen 3 gives one stream less */
};

typedef struct {
    int8_t codes[GROUP];
    float scale;
    union {
        float sum;      /* of the codes, over -ZERO_STEPS: times a stored zero point, it takes that off every weight */
        int32_t offset; /* beside 8-bit weights: what takes BYTE_OFFSET off every weight */
    };
} rounded_group;

/* The rows are cut into tiles of even height. A tile's rounded groups lie together: [groups][its rows]. */
typedef struct {
    const quantised_args *args;
    rounded_group *rounded;
    ptrdiff_t groups, tiles, bands, shares;
} quantised_job;

static ptrdiff_t first_row(const quantised_job *job, ptrdiff_t tile) {
    return job->args->matmul.x.rows * tile / job->tiles;
}

/* Compared as integers, NaN is larger than infinity. Either makes the scale NaN, and so every output of the row. */
INLINE void round_group(rounded_group *restrict to, const float *restrict x, bool nibbles) {
    union { float real; int32_t whole; } largest = {0x1p-100f}, value; /* the floor keeps `inverse` finite */
    int32_t top = largest.whole, sum = 0;
    LOOP for (int i = 0; i < GROUP; i++) {
        memcpy(&value.whole, x + i, sizeof value);
        top = top > (value.whole & 0x7fffffff) ? top : value.whole & 0x7fffffff;
    }
    largest.whole = top;
    const float inverse = 127 / largest.real;
    LOOP for (int i = 0; i < GROUP; i++) {
        value.real = x[i] * inverse + ROUNDER;
        to->codes[i] = (int8_t)value.whole;
        sum += (int16_t)value.whole;
    }
    to->scale = isfinite(largest.real) ? largest.real * (1.f / 127) : NAN;
    if (nibbles) to->sum = sum * (-1.f / ZERO_STEPS);
    else to->offset = sum * -BYTE_OFFSET;
}

static void round_tile(void *context, ptrdiff_t tile, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const matrix x = job->args->matmul.x;
    const int32_t *order = job->args->order;
    const bool nibbles = job->args->zeros;
    const ptrdiff_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const float *row = x.data + (first + r) * x.stride;
        rounded_group *to = job->rounded + first * job->groups + r;
        ptrdiff_t k = 0;
        for (; !order && k + GROUP <= x.columns; k += GROUP, to += rows) round_group(to, row + k, nibbles);
        for (; k < x.columns; k += GROUP, to += rows) {
            float picked[GROUP] = {0};
            for (ptrdiff_t i = 0; i < min(GROUP, x.columns - k); i++) picked[i] = row[order ? order[k + i] : k + i];
            round_group(to, picked, nibbles);
        }
    }
}

/* The work of one row tile on one or two panels. For each line that it reads it asks memory for `ahead`, which
   then moves by `ahead_step` bytes, and after every STREAMS lines by `ahead_turn` more. */
typedef struct {
    const rounded_group *x;
    ptrdiff_t groups, span, ahead_step, ahead_turn;
    ptrdiff_t panel_bytes, panel_scales;
    const char *codes, *ahead;
    const uint16_t *scales;
    const uint8_t *zeros;
} panel_pass;

#define EACH_ROW(r) UNROLLED for (int r = 0; r < rows; r++)
#define EACH_COLUMN(v) UNROLLED for (int v = 0; v < panels * PANEL_VECS; v++)

typedef ints integer_tile[MAX_ROWS][TILE_PANELS * PANEL_VECS];

/* The codes of a vector of outputs for inputs k..k + 4 of the group. */
INLINE bytes load_codes(const panel_pass *pass, bool nibbles, int k, int v) {
    const char *line = pass->codes + k / (nibbles ? 8 : 4) * LINE + v / PANEL_VECS * pass->panel_bytes;
    const bits codes = (bits)load(line + v % PANEL_VECS * sizeof(bytes));
    return nibbles ? (bytes)(codes >> (k & 4)) & 15 : (bytes)codes;
}

/* sums[r] += inputs k..k + 4 of row r times their codes. Rows that are taken in pairs wait for eight inputs. */
INLINE void dot_rows(integer_tile sums, int rows, int panels, bool nibbles, const panel_pass *pass, int k) {
    const int paired = PAIRS_ROWS ? rows / 2 * 2 : 0;
    bytes w[TILE_PANELS * PANEL_VECS];
    EACH_COLUMN(v) w[v] = load_codes(pass, nibbles, k, v);
    UNROLLED for (int r = paired; r < rows; r++) {
        const ints four = splat_four(pass->x[r].codes + k);
        EACH_COLUMN(v) sums[r][v] = added_now((nibbles ? dot_nibbles : dot_bytes)(sums[r][v], w[v], four));
    }
    if (k % 8) EACH_COLUMN(v) UNROLLED for (int r = 0; r < paired; r += 2) {
        dot_two_rows(&sums[r][v], &sums[r + 1][v], load_codes(pass, nibbles, k - 4, v), w[v], pass->x[r].codes + k - 4,
                     pass->x[r + 1].codes + k - 4);
        if (k + 4 == GROUP) untangle(&sums[r][v], &sums[r + 1][v]);
    }
}

INLINE void multiply_codes_as(int rows, int panels, bool nibbles, panel_pass pass, float *restrict products) {
    const int lines = nibbles ? 4 : 8; /* in a group */
    tile totals; /* in registers if they fit beside the integers; left to the compiler, it would spill the wrong ones */
    const bool fits = 2 * rows * panels * PANEL_VECS + 4 <= TILE_REGISTERS;
    tile_clear(totals, rows, panels);
    if (!fits) tile_store(totals, rows, panels, products, GROUP_COLUMNS);
    for (ptrdiff_t group = 0, left = pass.span; group < pass.groups; group++, pass.x += rows) {
        integer_tile sums;
        EACH_SUM(r, v) sums[r][v] = (nibbles || BYTE_OFFSET == 0 ? 0 : pass.x[r].offset) + (ints){0};
        UNROLLED for (int line = 0; line < lines; line++) {
            UNROLLED for (int p = 0; p < panels; p++, pass.ahead += pass.ahead_step) {
                fetch(pass.ahead);
                if ((line * panels + p) % STREAMS == STREAMS - 1) pass.ahead += pass.ahead_turn;
            }
            dot_rows(sums, rows, panels, nibbles, &pass, line * (nibbles ? 8 : 4));
            if (nibbles) dot_rows(sums, rows, panels, nibbles, &pass, line * 8 + 4);
        }
        pass.codes += lines * LINE;
        EACH_COLUMN(v) {
            const ptrdiff_t at = v / PANEL_VECS * pass.panel_scales + v % PANEL_VECS * LANES;
            if (v % PANEL_VECS == 0) fetch(pass.scales + at + panels * pass.panel_scales);
            if (v % PANEL_VECS == 0 && nibbles) fetch(pass.zeros + at + panels * pass.panel_scales);
            const vec scale = load_float16(pass.scales + at), zero = nibbles ? load_bytes(pass.zeros + at) : splat(0);
            EACH_ROW(r) {
                float *to = products + r * GROUP_COLUMNS + v * LANES;
                vec product = to_floats(nibbles ? nibble_total(sums[r][v]) : sums[r][v]);
                if (nibbles) product = multiply_add(zero, splat(pass.x[r].sum), product);
                totals[r][v] = multiply_add(product, scale * pass.x[r].scale, fits ? totals[r][v] : load(to));
                if (!fits) store(to, totals[r][v]);
            }
        }
        if (--left) continue;
        left = pass.span, pass.scales += PANEL;
        if (nibbles) pass.zeros += PANEL;
    }
    if (fits) tile_store(totals, rows, panels, products, GROUP_COLUMNS);
}

INLINE void multiply_codes_of(int rows, int panels, const panel_pass *pass, float *products) {
    if (pass->zeros) multiply_codes_as(rows, panels, true, *pass, products);
    else multiply_codes_as(rows, panels, false, *pass, products);
}

static __attribute__((noinline)) void multiply_codes(int rows, int panels, const panel_pass *pass, float *products) {
    if (TILE_PANELS > 1 && panels > 1) WITH_ROWS(multiply_codes_of, rows, TILE_PANELS, pass, products)
    else WITH_ROWS(multiply_codes_of, rows, 1, pass, products)
}

/* Tiles tile..stop of the outputs of panels first..first + panels. As in the float matmul, several tiles fetch the
   next panels between them. A single one fetches, with each of STREAMS panels, a part of all the next STREAMS. */
static void compute_panels(const quantised_job *job, ptrdiff_t first, int panels, ptrdiff_t tile, ptrdiff_t stop) {
    const quantised_args *args = job->args;
    const ptrdiff_t tiles = stop - tile, lines = job->groups * (args->zeros ? 4 : 8);
    const ptrdiff_t scales = ceil_div(job->groups, args->span) * PANEL;
    panel_pass pass = {.groups = job->groups, .span = args->span, .ahead_step = ceil_div(LINE, tiles),
                       .panel_bytes = lines * LINE, .panel_scales = scales};
    if (tiles == 1) pass.ahead_step = lines * LINE, pass.ahead_turn = LINE - STREAMS * pass.ahead_step;
    _Alignas(64) float products[MAX_ROWS * GROUP_COLUMNS];
    for (ptrdiff_t t = 0; t < tiles; t++) {
        const ptrdiff_t row = first_row(job, tile + t), rows = first_row(job, tile + t + 1) - row;
        pass.x = job->rounded + row * job->groups;
        for (int r = 0; r < rows; r++) claim_outputs(&args->matmul, row + r, first, panels);
        for (ptrdiff_t p = first; p < first + panels; p += TILE_PANELS) {
            const ptrdiff_t lead = tiles == 1 ? (STREAMS - p % STREAMS) * LINE + p % STREAMS * LINE / STREAMS
                                              : panels * LINE + TILE_PANELS * min(t * pass.ahead_step, LINE);
            pass.codes = args->matmul.weights + p * lines * LINE, pass.ahead = pass.codes + lead * lines;
            pass.scales = args->scales + p * scales, pass.zeros = args->zeros ? args->zeros + p * scales : NULL;
            multiply_codes(rows, min(TILE_PANELS, first + panels - p), &pass, products + (p - first) * PANEL);
        }
        finish_rows(&args->matmul, products, row, rows, first, panels);
    }
}

static void quantised_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const ptrdiff_t band = task / job->shares, share = task % job->shares, panels = job->args->matmul.panels;
    const ptrdiff_t end = share_start(panels, share + 1, job->shares);
    const ptrdiff_t tile = job->tiles * band / job->bands, stop = job->tiles * (band + 1) / job->bands;
    for (ptrdiff_t first = share_start(panels, share, job->shares); first < end; first += 2)
        compute_panels(job, first, min(2, end - first), tile, stop);
}

static bool matmul_quantised(quantised_args *args) {
    const matrix x = args->matmul.x;
    if (!x.rows || !args->matmul.panels) return true;
    quantised_job job = {.args = args, .groups = ceil_div(x.columns, GROUP), .shares = pool_threads()};
    const ptrdiff_t row_bytes = job.groups * sizeof(rounded_group);
    job.tiles = ceil_div(x.rows, MAX_ROWS);
    job.bands = ceil_div(job.tiles, BAND_TILES);
    if (!(job.rounded = pool_scratch(x.rows * row_bytes))) return false;
    pool_run(round_tile, &job, job.tiles);
    pool_run(quantised_task, &job, job.bands * job.shares);
    return true;
}
