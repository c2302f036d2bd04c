/* The register tiles of the integer matmul: up to MAX_ROWS rows of rounded activations times one or two panels.

   A group's dot product is an exact integer. An output is the sum of its groups' products times their scales, in the
   order of the groups: so here too its bits depend on nothing but its own row and weights. */
#pragma once

#include "activations.h"
#include "matmul.h"

enum { TILE_PANELS = PANEL_VECS == 1 ? 2 : 1 }; /* what fits in the registers */

/* The work of one tile. For each line that it reads it asks memory for `ahead`, which then moves by `ahead_step`.

   For each factor, it asks for that of the panel `panels_ahead` further on. If a panel's were all asked for at once,
   many would come late. */
typedef struct {
    const quantised_args *args;
    const char *x; /* [groups][the tile's rows] */
    const char *codes, *ahead;
    const char *nibbles; /* if `codes` is yet to be expanded from these; else NULL */
    ptrdiff_t panel, groups, panel_bytes, ahead_step, panels_ahead;
} panel_pass;

#define EACH_ROW(r) UNROLLED for (int r = 0; r < rows; r++)
#define EACH_COLUMN(v) UNROLLED for (int v = 0; v < panels * PANEL_VECS; v++)

typedef ints integer_tile[MAX_ROWS][TILE_PANELS * PANEL_VECS];

/* Where a tile's column v lies in an array of `lines` lines a panel, from the tile's first panel on. */
INLINE ptrdiff_t column_at(int v, ptrdiff_t lines) { return v / PANEL_VECS * lines * PANEL + v % PANEL_VECS * LANES; }

INLINE bytes column_codes(const panel_pass *pass, coding coding, int v, int k) {
    return load_codes(coding, pass->codes + v / PANEL_VECS * pass->panel_bytes + v % PANEL_VECS * sizeof(vec), k);
}

/* Expands what `column_codes` would read, and leaves it there for the band's other tiles. */
INLINE bytes expand_column(const panel_pass *pass, grid own, int v, int k) {
    const ptrdiff_t panel = v / PANEL_VECS * pass->panel_bytes, lanes = v % PANEL_VECS * sizeof(vec);
    const vec line = expand_line(own, pass->nibbles + panel / 2 + lanes, k);
    store((char *)pass->codes + panel + lanes + k / 4 * LINE_BYTES, line);
    return (bytes)line ^ 128;
}

INLINE ints dot_codes(coding coding, ints sums, bytes w, ints x) {
    return is_signed(coding) ? dot_bytes(sums, w, x) : coding == INT4 ? dot_nibbles(sums, w, x) : dot_small(sums, w, x);
}

/* sums[r] += inputs first..stop of the pass's group times those at x + r * stride. Rows that are taken in pairs wait
   for eight inputs. With `grids`, one for each column, the codes are expanded from nibbles. */
INLINE void dot_rows(integer_tile sums, int rows, int panels, coding coding, panel_pass *pass, const int8_t *x,
                     ptrdiff_t stride, int first, int stop, const grid *grids) {
    const int paired = PAIRS_ROWS ? rows / 2 * 2 : 0, lines = lines_of(coding);
    UNROLLED for (int k = first; k < stop; k += 4) {
        if (k / 4 * lines % 8 < lines) UNROLLED for (int p = 0; p < panels; p++)
            fetch(pass->ahead), pass->ahead += pass->ahead_step;
        bytes w[TILE_PANELS * PANEL_VECS];
        EACH_COLUMN(v) w[v] = grids ? expand_column(pass, grids[v], v, k) : column_codes(pass, coding, v, k);
        UNROLLED for (int r = paired; r < rows; r++) {
            const ints four = splat_four(x + r * stride + k);
            EACH_COLUMN(v) sums[r][v] = added_now(dot_codes(coding, sums[r][v], w[v], four));
        }
        if (k % 8) EACH_COLUMN(v) UNROLLED for (int r = 0; r < paired; r += 2)
            dot_two_rows(&sums[r][v], &sums[r + 1][v], column_codes(pass, coding, v, k - 4), w[v],
                         x + r * stride + k - 4, x + (r + 1) * stride + k - 4);
    }
    if (stop == GROUP) pass->codes += lines * LINE_BYTES;
}

INLINE void start_dots(integer_tile sums, int rows, int panels) { EACH_SUM(r, v) sums[r][v] = (ints){0}; }

/* Gives each row its own sums again, where rows were taken in pairs. */
INLINE void finish_dots(integer_tile sums, int rows, int panels) {
    if (PAIRS_ROWS) EACH_COLUMN(v) UNROLLED for (int r = 0; r + 1 < rows; r += 2)
        untangle(&sums[r][v], &sums[r + 1][v]);
}

/* A tile of floats. It is in registers if it fits beside the integers, and otherwise in `memory`: left to itself, the
   compiler would spill the wrong ones. */
typedef struct {
    tile held;
    float *memory;
    bool fits;
} float_tile;

INLINE vec total_at(const float_tile *t, int r, int v) {
    return t->fits ? t->held[r][v] : load(t->memory + r * GROUP_COLUMNS + v * LANES);
}

INLINE void set_total(float_tile *t, int r, int v, vec value) {
    if (t->fits) t->held[r][v] = value;
    else store(t->memory + r * GROUP_COLUMNS + v * LANES, value);
}

INLINE void start_totals(float_tile *t, int rows, int panels, int other_registers, float *memory) {
    t->memory = memory, t->fits = 2 * rows * panels * PANEL_VECS + other_registers <= TILE_REGISTERS;
    EACH_SUM(r, v) set_total(t, r, v, splat(0));
}

INLINE void finish_totals(float_tile *t, int rows, int panels) {
    if (t->fits) tile_store(t->held, rows, panels, t->memory, GROUP_COLUMNS);
}

/* A checkpoint's own codes. `has_offsets` says that they have zeros or minima. */
INLINE void multiply_published(int rows, int panels, coding coding, bool has_offsets, panel_pass pass,
                               float *restrict products) {
    const quantised_args args = *pass.args;
    const int run = run_of(coding);
    const ptrdiff_t span = args.matmul.span, spans = ceil_div(pass.groups, span), runs = pass.groups * (GROUP / run);
    ptrdiff_t coarse = pass.panel * spans * PANEL, fine = pass.panel * runs * PANEL;
    const rounded_group *x = (const rounded_group *)pass.x;
    float_tile totals;
    start_totals(&totals, rows, panels, coding == INT8 ? 4 : 8, products);
    for (ptrdiff_t group = 0, left = span; group < pass.groups; group++, x += rows) {
        UNROLLED for (int first = 0; first < GROUP; first += run, fine += PANEL) {
            integer_tile sums;
            start_dots(sums, rows, panels);
            dot_rows(sums, rows, panels, coding, &pass, x->codes, sizeof *x, first, first + run, NULL);
            finish_dots(sums, rows, panels);
            UNROLLED for (int p = 0; p < panels; p++) {
                const ptrdiff_t ahead = (pass.panels_ahead + p) * PANEL;
                if (left == span) fetch_coarse(&args, has_offsets, coarse + ahead * spans);
                fetch_fine(&args, coding, has_offsets, fine + ahead * runs);
            }
            EACH_COLUMN(v) {
                const factors f =
                    load_factors(&args, coding, has_offsets, coarse + column_at(v, spans), fine + column_at(v, runs));
                const vec offset = args.zeros ? f.zero * -f.scale : f.minimum;
                EACH_ROW(r) {
                    const bool is_plain = has_offsets || (is_signed(coding) && !BYTE_OFFSET);
                    const ints dot = coding == INT4 ? nibble_total(sums[r][v]) : sums[r][v];
                    const vec product = to_floats(is_plain ? dot : dot + x[r].offsets[first / run]);
                    const vec total = multiply_add(product, f.scale * x[r].scale, total_at(&totals, r, v));
                    set_total(&totals, r, v, has_offsets ? multiply_add(offset, splat(x[r].sum), total) : total);
                }
            }
        }
        if (!--left) left = span, coarse += PANEL;
    }
    finish_totals(&totals, rows, panels);
}

INLINE const rotated_group *rotated_at(const char *x, int row, bool with_sums) {
    return (const rotated_group *)(x + row * rotated_bytes(with_sums));
}

/* The scales of a wide group that begins with this group. */
INLINE vec wide_scales(const panel_pass *pass, ptrdiff_t group, int v) {
    const ptrdiff_t spans = ceil_div(pass->groups, WIDE_SPAN);
    const ptrdiff_t at = (pass->panel * spans + group / WIDE_SPAN) * PANEL + column_at(v, spans);
    const char *scales = pass->args->matmul.scales;
    if (v % PANEL_VECS == 0) fetch(scales + (at + pass->panels_ahead * spans * PANEL) * size_of(BFLOAT16));
    return load_scales(BFLOAT16, scales, at);
}

/* `grids` are one group's, of the tile's first panel. */
INLINE grid column_grid(const panel_pass *pass, const uint16_t *grids, int v) {
    const uint16_t *own = grids + column_at(v, pass->groups);
    if (v % PANEL_VECS == 0) fetch(own + pass->panels_ahead * pass->groups * PANEL);
    return load_grid(own);
}

/* Rotated 8-bit codes. A band's first tile `expands` them from nibbles as it goes, so that the work hides behind the
   products. */
INLINE void multiply_bytes(int rows, int panels, bool expands, panel_pass pass, float *restrict products) {
    const ptrdiff_t stride = rotated_bytes(false);
    const uint16_t *packed = expands ? pass.args->grids + pass.panel * pass.groups * PANEL : NULL;
    float_tile totals;
    start_totals(&totals, rows, panels, expands ? 12 : 4, products);
    for (ptrdiff_t group = 0; group < pass.groups; group += WIDE_SPAN, pass.x += rows * stride) {
        integer_tile sums;
        start_dots(sums, rows, panels);
        const int8_t *x = (const int8_t *)pass.x;
        LOOP for (ptrdiff_t g = group; g < min(group + WIDE_SPAN, pass.groups); g++, x += GROUP) {
            grid grids[TILE_PANELS * PANEL_VECS];
            if (expands) EACH_COLUMN(v) grids[v] = column_grid(&pass, packed + g * PANEL, v);
            dot_rows(sums, rows, panels, INT8, &pass, x, stride, 0, GROUP, expands ? grids : NULL);
            if (expands) pass.nibbles += 4 * LINE_BYTES;
        }
        finish_dots(sums, rows, panels);
        EACH_COLUMN(v) {
            const vec scale = wide_scales(&pass, group, v);
            EACH_ROW(r) {
                const rotated_group *own = rotated_at(pass.x, r, false);
                const vec product = to_floats(BYTE_OFFSET ? sums[r][v] + own->offset : sums[r][v]);
                set_total(&totals, r, v, multiply_add(product, scale * own->scale, total_at(&totals, r, v)));
            }
        }
    }
    finish_totals(&totals, rows, panels);
}

/* Rotated 4-bit codes. A wide group's dot product is the integer that their 8-bit values would give. */
INLINE void multiply_nibbles(int rows, int panels, panel_pass pass, float *restrict products) {
    const ptrdiff_t stride = rotated_bytes(true);
    const uint16_t *grids = pass.args->grids + pass.panel * pass.groups * PANEL;
    float parts[MAX_ROWS * GROUP_COLUMNS];
    EACH_SUM(r, v) store(products + r * GROUP_COLUMNS + v * LANES, splat(0));
    for (ptrdiff_t group = 0; group < pass.groups; group += WIDE_SPAN, pass.x += rows * stride) {
        float_tile dots; /* which holds integers here */
        start_totals(&dots, rows, panels, 8, parts);
        LOOP for (ptrdiff_t g = 0; g < min(WIDE_SPAN, pass.groups - group); g++, grids += PANEL) {
            integer_tile sums;
            start_dots(sums, rows, panels);
            dot_rows(sums, rows, panels, INT4, &pass, (const int8_t *)pass.x + g * GROUP, stride, 0, GROUP, NULL);
            finish_dots(sums, rows, panels);
            EACH_COLUMN(v) {
                const grid own = column_grid(&pass, grids, v);
                const ints lowest = (ints)(((bits)own.lowest[0] & 0xffff) | ((bits)own.lowest[1] & 0xffff0000));
                EACH_ROW(r) {
                    const ints halves = splat_four((const int8_t *)rotated_at(pass.x, r, true)->sums[g]);
                    const ints dot = scaled_nibble_total(sums[r][v], (ints)own.step) + dot_halves(lowest, halves);
                    set_total(&dots, r, v, (vec)((ints)total_at(&dots, r, v) + dot));
                }
            }
        }
        EACH_COLUMN(v) {
            const vec scale = wide_scales(&pass, group, v);
            EACH_ROW(r) {
                float *to = products + r * GROUP_COLUMNS + v * LANES;
                const vec product = to_floats((ints)total_at(&dots, r, v));
                store(to, multiply_add(product, scale * rotated_at(pass.x, r, true)->scale, load(to)));
            }
        }
    }
}

typedef void tile_function(int rows, int panels, const panel_pass *pass, float *products);

/* A function for each kind, as in matmul.h. */
#define TILE_FUNCTION(name, multiply, ...)                                                                             \
    static __attribute__((noinline)) void name(int rows, int panels, const panel_pass *pass, float *products) {        \
        if (TILE_PANELS > 1 && panels > 1) WITH_ROWS(multiply, rows, TILE_PANELS, ##__VA_ARGS__, *pass, products)      \
        else WITH_ROWS(multiply, rows, 1, ##__VA_ARGS__, *pass, products)                                              \
    }

TILE_FUNCTION(bytes_tile, multiply_bytes, false)
TILE_FUNCTION(expanding_tile, multiply_bytes, true)
TILE_FUNCTION(nibbles_tile, multiply_nibbles)
TILE_FUNCTION(int8_tile, multiply_published, INT8, false)
TILE_FUNCTION(int6_tile, multiply_published, INT6, false)
TILE_FUNCTION(int5_tile, multiply_published, INT5, false)
TILE_FUNCTION(int4_tile, multiply_published, INT4, false)
TILE_FUNCTION(float4_tile, multiply_published, FLOAT4, false)
TILE_FUNCTION(offset_int5_tile, multiply_published, INT5, true)
TILE_FUNCTION(offset_int4_tile, multiply_published, INT4, true)

static tile_function *published_tile(const quantised_args *args) {
    static tile_function *const plain[] = {
        [INT8] = int8_tile, [INT6] = int6_tile, [INT5] = int5_tile, [INT4] = int4_tile, [FLOAT4] = float4_tile};
    if (args->zeros || args->minima) return args->coding == INT5 ? offset_int5_tile : offset_int4_tile;
    return plain[args->coding];
}
