/* The matmul on 8-bit and 4-bit integers, and on 4-bit floats, which are halves of small integers.

   Each row of x is first rounded to 8 bits, in groups of GROUP inputs with a scale each. A group's dot product is an
   exact integer. An output is the sum of its groups' products times their two scales, in the order of the groups: so
   here too its bits depend on nothing but its own row and weights. */
#pragma once

#include "dot.h"
#include "matmul.h"

enum {
    LINE = LINE_BYTES,                     /* four inputs of a panel's outputs, or eight in nibbles */
    TILE_PANELS = PANEL_VECS == 1 ? 2 : 1, /* what fits in the registers */
    STREAMS = 4,                           /* panels that a single tile fetches at once: Zen 3 gives one stream less */
};

typedef struct {
    int8_t codes[GROUP];
    float scale;
    union {
        float sum;      /* of the codes, over -ZERO_STEPS: times a stored zero point, it takes that off every weight */
        int32_t offset; /* beside signed weights: what takes BYTE_OFFSET off every weight */
    };
} rounded_group;

/* A tile's rounded groups lie together: [groups][its rows]. */
typedef struct {
    const quantised_args *args;
    schedule schedule;
    ptrdiff_t groups;
    rounded_group *shared; /* [x.rows][groups]: rows that visit several experts are rounded once, and then copied */
} quantised_job;

static rounded_group *tile_at(const quantised_job *job, ptrdiff_t sorted) {
    return (rounded_group *)job->schedule.staged + sorted * job->groups;
}

/* Lane i gets the largest of the lanes of each[i], or their sum. */
INLINE ints reduce_each(ints each[LANES], bool adds) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) UNROLLED for (int i = 0; i < half; i++) {
        vec low, high;
        interleave(&low, &high, (vec)each[i], (vec)each[i + half]);
        each[i] = adds ? (ints)low + (ints)high : larger_integer((ints)low, (ints)high);
    }
    return each[0];
}

/* Up to LANES groups at once. Compared as integers, NaN is larger than infinity. Either makes the scale NaN, and so
   every output of the row. */
static void round_groups(rounded_group *restrict to, ptrdiff_t step, const float *restrict x, int count, bool nibbles) {
    ints each[LANES];
    UNROLLED for (int g = 0; g < LANES; g++) {
        const float *own = x + min(g, count - 1) * GROUP;
        each[g] = (ints)splat(0x1p-100f); /* this floor keeps the inverses finite */
        UNROLLED for (int i = 0; i < GROUP; i += LANES)
            each[g] = larger_integer(each[g], (ints)absolute(load(own + i)));
    }
    const vec largest = (vec)reduce_each(each, false);
    float inverses[LANES], scales[LANES];
    store(inverses, 127 / largest), store(scales, where(largest < INFINITY, largest * (1.f / 127), splat(NAN)));
    for (int g = 0; g < count; g++) {
        ints codes[GROUP / LANES];
        each[g] = (ints){0};
        UNROLLED for (int i = 0; i < GROUP / LANES; i++)
            each[g] += codes[i] = (ints)(load(x + g * GROUP + i * LANES) * inverses[g] + ROUNDER);
        store_low_bytes(to[g * step].codes, codes);
    }
    const ints sums = reduce_each(each, true) << 16 >> 16;
    int32_t corrections[LANES];
    store(corrections, nibbles ? to_floats(sums) * (-1.f / ZERO_STEPS) : (vec)(sums * -BYTE_OFFSET));
    for (int g = 0; g < count; g++) to[g * step].scale = scales[g], to[g * step].offset = corrections[g];
}

static void round_row(const quantised_args *args, rounded_group *to, ptrdiff_t step, const float *row) {
    const ptrdiff_t depth = args->matmul.x.columns;
    const int32_t *order = args->order;
    for (ptrdiff_t k = 0; k < depth; k += LANES * GROUP, to += LANES * step) {
        const ptrdiff_t inputs = min(LANES * GROUP, depth - k), groups = ceil_div(inputs, GROUP);
        const bool is_in_place = !order && inputs % GROUP == 0;
        float picked[LANES * GROUP];
        for (ptrdiff_t i = 0; !is_in_place && i < groups * GROUP; i++)
            picked[i] = i < inputs ? row[order ? order[k + i] : k + i] : 0;
        round_groups(to, step, is_in_place ? row + k : picked, groups, args->coding == INT4);
    }
}

static void round_shared_row(void *context, ptrdiff_t row, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const matrix x = job->args->matmul.x;
    round_row(job->args, job->shared + row * job->groups, 1, x.data + row * x.stride);
}

static void round_tile(void *context, ptrdiff_t tile, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const schedule *s = &job->schedule;
    const band *b = &s->bands[s->band_of[tile]];
    const ptrdiff_t first = b->row + tile_start(b, tile - b->tile), groups = job->groups;
    const ptrdiff_t rows = b->row + tile_start(b, tile - b->tile + 1) - first;
    for (ptrdiff_t r = 0; r < rows; r++) {
        rounded_group *to = tile_at(job, first) + r;
        const rounded_group *from = job->shared ? job->shared + s->visits[first + r] / s->sharing * groups : NULL;
        if (from) for (ptrdiff_t group = 0; group < groups; group++) to[group * rows] = from[group];
        else round_row(job->args, to, rows, next_input_row(s, first + r));
    }
}

/* The work of one row tile on one or two panels. For each line that it reads it asks memory for `ahead`, which
   then moves by `ahead_step` bytes, and after every STREAMS lines by `ahead_turn` more. */
typedef struct {
    const rounded_group *x;
    ptrdiff_t groups, span, ahead_step, ahead_turn;
    ptrdiff_t panel_bytes, panel_scales, scales_ahead;
    const char *codes, *ahead, *scales;
    const uint8_t *zeros;
    dtype scale_type;
} panel_pass;

#define EACH_ROW(r) UNROLLED for (int r = 0; r < rows; r++)
#define EACH_COLUMN(v) UNROLLED for (int v = 0; v < panels * PANEL_VECS; v++)

typedef ints integer_tile[MAX_ROWS][TILE_PANELS * PANEL_VECS];

/* The codes of a vector of outputs for inputs k..k + 4 of the group. */
INLINE bytes load_codes(const panel_pass *pass, coding coding, int k, int v) {
    const char *line = pass->codes + k / (coding == INT8 ? 4 : 8) * LINE + v / PANEL_VECS * pass->panel_bytes;
    const bits codes = (bits)load(line + v % PANEL_VECS * sizeof(bytes));
    const bytes nibbles = (bytes)(codes >> (k & 4)) & 15;
    return coding == INT8 ? (bytes)codes : coding == INT4 ? nibbles : doubled_float4(nibbles);
}

/* The smallest power of two is a subnormal float, and counts as 0. */
INLINE vec load_scales(dtype type, const char *from) {
    return type == EXPONENT ? (vec)((bits)load_bytes(from) << 23) * 0.5f : load_as(type, from);
}

/* sums[r] += inputs k..k + 4 of row r times their codes. Rows that are taken in pairs wait for eight inputs. */
INLINE void dot_rows(integer_tile sums, int rows, int panels, coding coding, const panel_pass *pass, int k) {
    const int paired = PAIRS_ROWS ? rows / 2 * 2 : 0;
    bytes w[TILE_PANELS * PANEL_VECS];
    EACH_COLUMN(v) w[v] = load_codes(pass, coding, k, v);
    UNROLLED for (int r = paired; r < rows; r++) {
        const ints four = splat_four(pass->x[r].codes + k);
        EACH_COLUMN(v) sums[r][v] = added_now((coding == INT4 ? dot_nibbles : dot_bytes)(sums[r][v], w[v], four));
    }
    if (k % 8) EACH_COLUMN(v) UNROLLED for (int r = 0; r < paired; r += 2) {
        dot_two_rows(&sums[r][v], &sums[r + 1][v], load_codes(pass, coding, k - 4, v), w[v], pass->x[r].codes + k - 4,
                     pass->x[r + 1].codes + k - 4);
        if (k + 4 == GROUP) untangle(&sums[r][v], &sums[r + 1][v]);
    }
}

INLINE void multiply_codes_as(int rows, int panels, coding coding, dtype scale_type, panel_pass pass,
                              float *restrict products) {
    const bool nibbles = coding == INT4;
    const int lines = coding == INT8 ? 8 : 4; /* in a group */
    const ptrdiff_t scale_bytes = size_of(scale_type);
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
            dot_rows(sums, rows, panels, coding, &pass, line * GROUP / lines);
            if (coding != INT8) dot_rows(sums, rows, panels, coding, &pass, line * 8 + 4);
        }
        pass.codes += lines * LINE;
        EACH_COLUMN(v) {
            const ptrdiff_t at = v / PANEL_VECS * pass.panel_scales + v % PANEL_VECS * LANES;
            if (v % PANEL_VECS == 0) fetch(pass.scales + (at + pass.scales_ahead) * scale_bytes);
            if (v % PANEL_VECS == 0 && nibbles) fetch(pass.zeros + at + pass.scales_ahead);
            const vec scale = load_scales(scale_type, pass.scales + at * scale_bytes);
            const vec zero = nibbles ? to_floats(load_bytes(pass.zeros + at)) : splat(0);
            EACH_ROW(r) {
                float *to = products + r * GROUP_COLUMNS + v * LANES;
                vec product = to_floats(nibbles ? nibble_total(sums[r][v]) : sums[r][v]);
                if (nibbles) product = multiply_add(zero, splat(pass.x[r].sum), product);
                totals[r][v] = multiply_add(product, scale * pass.x[r].scale, fits ? totals[r][v] : load(to));
                if (!fits) store(to, totals[r][v]);
            }
        }
        if (--left) continue;
        left = pass.span, pass.scales += PANEL * scale_bytes;
        if (nibbles) pass.zeros += PANEL;
    }
    if (fits) tile_store(totals, rows, panels, products, GROUP_COLUMNS);
}

/* Scales are float16 unless a checkpoint has others, for which it isn't worth making the type a constant. */
INLINE void multiply_codes_of(int rows, int panels, coding coding, const panel_pass *pass, float *products) {
    const dtype type = pass->scale_type, other = type == BFLOAT16 ? BFLOAT16 : FLOAT32;
    if (coding == FLOAT4) multiply_codes_as(rows, panels, FLOAT4, EXPONENT, *pass, products);
    else if (coding == INT4 && type == FLOAT16) multiply_codes_as(rows, panels, INT4, FLOAT16, *pass, products);
    else if (coding == INT8 && type == FLOAT16) multiply_codes_as(rows, panels, INT8, FLOAT16, *pass, products);
    else if (coding == INT4) multiply_codes_as(rows, panels, INT4, other, *pass, products);
    else multiply_codes_as(rows, panels, INT8, other, *pass, products);
}

static __attribute__((noinline)) void multiply_codes(int rows, int panels, coding coding, const panel_pass *pass,
                                                     float *products) {
    if (TILE_PANELS > 1 && panels > 1) WITH_ROWS(multiply_codes_of, rows, TILE_PANELS, coding, pass, products)
    else WITH_ROWS(multiply_codes_of, rows, 1, coding, pass, products)
}

/* A band's outputs of the panels first..first + panels. As in the float matmul, several tiles fetch the next panels
   between them. A single one fetches, with each of STREAMS panels, a part of all the next STREAMS. */
static void compute_panels(const quantised_job *job, const band *b, ptrdiff_t first, int panels) {
    const quantised_args *args = job->args;
    const matmul_args *matmul = &args->matmul;
    const ptrdiff_t lines = job->groups * (args->coding == INT8 ? 8 : 4);
    const ptrdiff_t scales = ceil_div(job->groups, matmul->span) * PANEL, next = panel_ahead(b, first + panels);
    panel_pass pass = {.groups = job->groups, .span = matmul->span, .ahead_step = ceil_div(LINE, b->tiles),
                       .panel_bytes = lines * LINE, .panel_scales = scales, .scales_ahead = (next - first) * scales,
                       .scale_type = matmul->type};
    if (b->tiles == 1) pass.ahead_step = lines * LINE, pass.ahead_turn = LINE - STREAMS * pass.ahead_step;
    _Alignas(64) float products[MAX_ROWS * GROUP_COLUMNS];
    for (ptrdiff_t t = 0, row = 0, rows; t < b->tiles; t++, row += rows) {
        rows = tile_start(b, t + 1) - row;
        pass.x = tile_at(job, b->row + row);
        for (int r = 0; r < rows; r++) claim_outputs(&job->schedule, b, row + r, first, panels);
        for (ptrdiff_t p = first; p < first + panels; p += TILE_PANELS) {
            const ptrdiff_t stream = (p - b->panel) % STREAMS;
            const ptrdiff_t ahead = b->tiles == 1
                                        ? panel_ahead(b, p - stream + STREAMS) * LINE + stream * LINE / STREAMS
                                        : (next + p - first) * LINE + TILE_PANELS * min(t * pass.ahead_step, LINE);
            pass.codes = matmul->weights + p * lines * LINE, pass.ahead = matmul->weights + ahead * lines;
            pass.scales = matmul->scales + p * scales * size_of(matmul->type);
            pass.zeros = args->zeros ? args->zeros + p * scales : NULL;
            multiply_codes(rows, min(TILE_PANELS, first + panels - p), args->coding, &pass,
                           products + (p - first) * PANEL);
        }
        finish_rows(&job->schedule, b, products, row, rows, first, panels);
    }
}

static void quantised_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const quantised_job *job = context;
    const ptrdiff_t shares = job->schedule.shares;
    const band *b = &job->schedule.bands[task / shares];
    const ptrdiff_t end = share_start(b, task % shares + 1, shares);
    for (ptrdiff_t first = share_start(b, task % shares, shares); first < end; first += 2)
        compute_panels(job, b, first, min(2, end - first));
}

static bool matmul_quantised(quantised_args *args) {
    const matrix x = args->matmul.x, out = args->matmul.out;
    if (!out.rows || !args->matmul.panels) return true;
    quantised_job job = {.args = args, .groups = ceil_div(x.columns, GROUP)};
    const ptrdiff_t shared_rows = x.rows < out.rows ? x.rows : 0, row_bytes = job.groups * sizeof(rounded_group);
    if (!make_schedule(&job.schedule, &args->matmul, (out.rows + shared_rows) * row_bytes)) return false;
    if (shared_rows) {
        job.shared = tile_at(&job, out.rows);
        pool_run(round_shared_row, &job, shared_rows);
    }
    pool_run(round_tile, &job, job.schedule.tiles);
    pool_run(quantised_task, &job, job.schedule.count * job.schedule.shares);
    return true;
}
