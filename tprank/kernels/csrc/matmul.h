/* out = activation(x W + bias). In a gated matrix the panels alternate: gate, up, gate, up.

   A band's weights are taken in groups of a few panels, and a group chain by chain: a chain's lines stay in the
   first-level cache while every tile of the band visits them, and the tiles fetch the next chain between them. x is
   first staged in the order in which it is read. FP8 weights have a scale, which multiplies a chain's sum.
   Compressed weights are expanded a chain at a time. */
#pragma once

#include "bands.h"
#include "compressed.h"
#include "epilogue.h"
#include "tile.h"

enum {
    /* Products are summed in chains of this length, and the chains in order. In one long chain every term after a
       large one is rounded coarsely, which tripled the error of GPT-2's logits. */
    CHAIN = 128,
    WIDENING_TILES = 4, /* from which a narrow set widens a chain's pairs once for all of them */
};

INLINE bool is_paired(const matmul_args *args) { return DOTS_PAIRS && args->rounds; }

/* Staged, a band's x is [chains][rows][CHAIN] floats, or if paired half as many PAIRS. It is padded with zeros. */
INLINE float *staged_at(const schedule *s, const band *b, ptrdiff_t row, ptrdiff_t k) {
    const ptrdiff_t chains = ceil_div(s->args->x.columns, CHAIN), chain = b->row * chains + k / CHAIN * b->rows + row;
    return (float *)s->staged + ((chain * CHAIN + k % CHAIN) >> is_paired(s->args));
}

INLINE vec odd_first(vec x) {
    typedef uint64_t twos __attribute__((vector_size(sizeof(vec))));
    return (vec)((twos)x << 32 | (twos)x >> 32);
}

static void stage_task(void *context, ptrdiff_t tile, int thread) {
    (void)thread;
    const schedule *s = context;
    const band *b = &s->bands[s->band_of[tile]];
    const ptrdiff_t depth = s->args->x.columns, stop = tile_start(b, tile - b->tile + 1);
    const bool rounds = s->args->rounds, paired = is_paired(s->args), pairs = in_pairs(s->args->type);
    for (ptrdiff_t row = tile_start(b, tile - b->tile); row < stop; row++) {
        const float *x = next_input_row(s, b->row + row);
        for (ptrdiff_t first = 0; first < depth; first += CHAIN) {
            float *to = staged_at(s, b, row, first);
            for (ptrdiff_t k = first; k < min(depth, first + CHAIN); k += LANES, to += LANES >> paired) {
                const vec value = load_some(x + k, depth - k);
                if (paired) memcpy(to, (halves[]){to_bfloat16(value)}, sizeof(halves));
                else store(to, pairs ? odd_first(rounds ? nearest_bfloat16(value) : value) : value);
            }
        }
    }
}

/* The work of one row tile on one chain of a group. */
typedef struct {
    const float *x, *scales;
    const char *weights, *ahead;
    ptrdiff_t lines, panel_bytes, panel_scales, ahead_step, ahead_panel_bytes;
    int panels;
    expansion *expansions; /* of its panels, if `weights` is yet to be filled from those; else NULL */
    ptrdiff_t line;        /* the first, within a panel */
} chain_pass;

/* Points the pass at a copy of its pairs as FLOAT32, [2][CHAIN][PANEL]. */
INLINE void widen_chain(chain_pass *pass, dtype type, float *to) {
    for (int p = 0; p < pass->panels; p++)
        for (ptrdiff_t k = 0; k < pass->lines; k++) EACH_VEC(v) {
            const char *from = pass->weights + p * pass->panel_bytes + (k * PANEL + v * LANES) * size_of(type);
            const vec odd = load_half_of_pairs(type, true, from), even = load_half_of_pairs(type, false, from);
            float *own = to + (p * CHAIN + 2 * k) * PANEL + v * LANES;
            store(own, odd), store(own + PANEL, even);
        }
    pass->weights = (const char *)to, pass->lines *= 2, pass->panel_bytes = CHAIN * PANEL * sizeof(float);
    pass->ahead_step = ceil_div(pass->ahead_step, 2);
}

/* Points the pass at a copy of its FLOAT8_PAIRS as PAIRS, [MAX_PANELS][CHAIN / 2][PANEL]. */
INLINE void pair_chain(chain_pass *pass, char *to) {
    for (int p = 0; p < pass->panels; p++)
        for (ptrdiff_t i = 0; i < pass->lines * PANEL; i += LANES)
            store(to + (p * CHAIN / 2 * PANEL + i) * size_of(PAIRS),
                  load_float8_pairs(pass->weights + p * pass->panel_bytes + i * size_of(FLOAT8_PAIRS)));
    pass->weights = to, pass->panel_bytes = CHAIN / 2 * LINE_BYTES;
}

/* `tile_multiply` for a chain's first tile, which expands the lines `w` as it goes. So that work hides behind the
   products, and memory is asked for the next chain at an even pace. */
INLINE void expand_and_multiply(tile sums, int rows, int panels, bool paired, const chain_pass *pass, expansion *own,
                                lines w, lines ahead) {
    const char *blocks[MAX_PANELS];
    ptrdiff_t patched = PTRDIFF_MAX;
    UNROLLED for (int p = 0; p < panels; p++) {
        blocks[p] = own[p].blocks + pass->line / 4 * BLOCK_BYTES;
        patched = min(patched, line_of_exception(&own[p]));
    }
    const float *x = pass->x;
    LOOP for (ptrdiff_t line = pass->line, stop = line + pass->lines; line < stop; line += 4, x += 8 >> paired) {
        UNROLLED for (int p = 0; p < panels; p++) expand_block((char *)w.panel[p], blocks[p], own[p].offset);
        if (__builtin_expect(patched < line + 4, false)) {
            patched = PTRDIFF_MAX;
            UNROLLED for (int p = 0; p < panels; p++) {
                patch_block(&own[p], (char *)w.panel[p], line);
                patched = min(patched, line_of_exception(&own[p]));
            }
        }
        tile_multiply(sums, rows, panels, PAIRS, paired, x, CHAIN >> paired, &w, 4, &ahead, false);
        UNROLLED for (int p = 0; p < panels; p++)
            blocks[p] += BLOCK_BYTES, w.panel[p] += 4 * LINE_BYTES, ahead.panel[p] += 4 * ahead.step;
    }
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
    const bool fetches_x = rows >= MAX_ROWS - 1; /* the tiles of a long band, whose x may outgrow the caches */
    if (type == PAIRS && pass->expansions)
        expand_and_multiply(sums, rows, panels, paired, pass, pass->expansions + first, w, ahead);
    else tile_multiply(sums, rows, panels, type, paired, pass->x, CHAIN >> paired, &w, pass->lines, &ahead, fetches_x);
    if (type != FLOAT16 && pass->scales) EACH_SUM(r, v) {
        const float *scale = pass->scales + (first + v / PANEL_VECS) * pass->panel_scales + v % PANEL_VECS * LANES;
        sums[r][v] *= load(scale) * (float)FLOAT8_FACTOR;
    }
    tile_add(sums, rows, panels, products + first * PANEL, GROUP_COLUMNS);
}

INLINE void multiply_chain_as(int rows, dtype type, bool paired, const chain_pass *pass, float *products) {
    const int wide = panels_beside(rows);
    int p = 0;
    for (; p + wide <= pass->panels; p += wide) multiply_panels(rows, wide, type, paired, pass, p, products);
    for (; wide > 2 && p + 2 <= pass->panels; p += 2) multiply_panels(rows, 2, type, paired, pass, p, products);
    for (; wide > 1 && p < pass->panels; p++) multiply_panels(rows, 1, type, paired, pass, p, products);
}

/* A function for each type: in one for all of them, GCC would copy registers around every product. */
#define CHAIN_FUNCTION(name, type, paired)                                                                             \
    static __attribute__((noinline)) void name(int rows, const chain_pass *pass, float *products) {                    \
        WITH_ROWS(multiply_chain_as, rows, type, paired, pass, products)                                               \
    }

CHAIN_FUNCTION(paired_chain, PAIRS, true)
CHAIN_FUNCTION(paired_float8_chain, FLOAT8_PAIRS, true)
CHAIN_FUNCTION(bfloat16_chain, PAIRS, false)
CHAIN_FUNCTION(float16_chain, FLOAT16, false)
CHAIN_FUNCTION(float8_chain, FLOAT8_PAIRS, false)
CHAIN_FUNCTION(float32_chain, FLOAT32, false)

INLINE void multiply_chain(int rows, dtype type, bool paired, const chain_pass *pass, float *products) {
    if (DOTS_PAIRS && paired) (type == PAIRS ? paired_chain : paired_float8_chain)(rows, pass, products);
    else if (type == PAIRS) bfloat16_chain(rows, pass, products);
    else if (type == FLOAT16) float16_chain(rows, pass, products);
    else if (type == FLOAT8_PAIRS) float8_chain(rows, pass, products);
    else float32_chain(rows, pass, products);
}

/* A chain ends where its scale does. */
static ptrdiff_t chain_length(const matmul_args *args) {
    ptrdiff_t length = CHAIN;
    if (args->scales && args->span * GROUP < args->x.columns)
        while (args->span * GROUP % length) length /= 2;
    return length;
}

/* A band's outputs of one group: the panels first..first + panels. */
static void compute_group(const schedule *s, const band *b, ptrdiff_t first, int panels) {
    const matmul_args *args = s->args;
    const bool pairs = in_pairs(args->type), paired = is_paired(args);
    const bool expands = args->compression.index;
    const ptrdiff_t line = expands ? BLOCK_BYTES / 4 : PANEL * size_of(args->type);
    const ptrdiff_t lines = ceil_div(args->x.columns, 1 + pairs);
    const ptrdiff_t chain_lines = chain_length(args) >> pairs, panel_bytes = lines * line;
    const ptrdiff_t ahead_step = ceil_div(line, b->tiles);
    const bool widens = PANEL_VECS > 1 && pairs && b->tiles >= WIDENING_TILES; /* such sets have groups of two panels */
    const bool converts = paired && args->type == FLOAT8_PAIRS && b->tiles > 1;
    const dtype type = widens ? FLOAT32 : converts ? PAIRS : args->type; /* of what the tiles read */
    const int scale_lines = args->scales ? args->span * GROUP / 2 : lines;
    const ptrdiff_t panel_scales = ceil_div(lines, scale_lines) * PANEL;
    const char *group = args->weights + first * panel_bytes;
    const char *next_group = args->weights + panel_ahead(b, first + panels) * panel_bytes;
    _Alignas(64) float products[BAND_ROWS * GROUP_COLUMNS], widened[2 * CHAIN * PANEL];
    _Alignas(64) char expanded[MAX_PANELS * CHAIN / 2 * LINE_BYTES];
    memset(products, 0, b->rows * GROUP_COLUMNS * sizeof(float));
    expansion expansions[MAX_PANELS];
    for (int p = 0; expands && p < panels; p++) expansions[p] = start_expansion(args, first + p, lines);
    if (expands) fetch(expansions[panels - 1].stop + 8), fetch(args->compression.index + first + 2 * MAX_PANELS);

    const outputs results = outputs_of(s, b, first, panels);
    const uint32_t mode = float_mode();
    if (args->rounds) set_float_mode(mode | FLUSH_SUBNORMALS);
    for (ptrdiff_t k = 0; k < lines; k += chain_lines) {
        chain_pass pass = {.weights = group + k * line, .lines = min(chain_lines, lines - k), .panels = panels,
                           .panel_bytes = panel_bytes, .ahead_step = ahead_step, .ahead_panel_bytes = panel_bytes};
        const bool is_last = k + chain_lines >= lines;
        const char *next = is_last ? next_group : pass.weights + chain_lines * line;
        if (args->scales) {
            pass.panel_scales = panel_scales;
            pass.scales = (const float *)args->scales + first * panel_scales + k / scale_lines * PANEL;
            for (int p = 0; p < panels; p++) fetch(pass.scales + (panels + p) * panel_scales);
        }
        if (expands) pass.weights = expanded, pass.panel_bytes = CHAIN / 2 * LINE_BYTES, pass.line = k;
        for (int p = 0; expands && widens && p < panels; p++)
            expand_lines(&expansions[p], expanded + p * pass.panel_bytes, k, k + pass.lines);
        if (widens && args->type == PAIRS) widen_chain(&pass, PAIRS, widened);
        else if (widens) widen_chain(&pass, FLOAT8_PAIRS, widened);
        else if (converts) pair_chain(&pass, expanded);
        for (ptrdiff_t t = 0, done = 0; t < b->tiles; t++) {
            const int rows = tile_start(b, t + 1) - done;
            pass.x = staged_at(s, b, done, k << pairs);
            pass.ahead = next + min(t * ahead_step, line) * chain_lines;
            if (b->tiles == 1) { /* it is bound by memory, so it fetches the next group as one stream */
                pass.ahead = next_group + k * line * panels;
                pass.ahead_step = line * panels, pass.ahead_panel_bytes = line;
            }
            pass.expansions = expands && t == 0 ? expansions : NULL;
            if (is_last) claim_outputs(&results, done, rows);
            multiply_chain(rows, type, paired, &pass, products + done * GROUP_COLUMNS);
            done += rows;
        }
    }
    if (args->rounds) set_float_mode(mode);
    for (ptrdiff_t row = 0; row < b->rows; row += MAX_ROWS)
        results.finish(&results, products + row * GROUP_COLUMNS, row, min(MAX_ROWS, b->rows - row));
}

static void matmul_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const schedule *s = context;
    const band *b = &s->bands[task / s->shares];
    const ptrdiff_t share = task % s->shares, end = share_start(b, share + 1, s->shares);
    const ptrdiff_t group = b->tiles == 1 ? 2 : max(2, panels_beside(MAX_ROWS));
    for (ptrdiff_t first = share_start(b, share, s->shares); first < end; first += group)
        compute_group(s, b, first, min(group, end - first));
}

static bool matmul(matmul_args *args) {
    if (!args->out.rows || !args->panels) return true;
    schedule s;
    const ptrdiff_t row_bytes = ceil_div(args->x.columns, CHAIN) * CHAIN * sizeof(float);
    if (!make_schedule(&s, args, MAX_ROWS, args->out.rows * row_bytes)) return false;
    pool_run(stage_task, &s, s.tiles);
    pool_run(matmul_task, &s, s.count * s.shares);
    return true;
}
