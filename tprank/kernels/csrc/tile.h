/* The register tile under the matmul and both halves of attention: up to MAX_ROWS rows times up to MAX_PANELS panels.

   A lane owns one output and adds its products in the order of k. So the tile's shape, which follows the batch, has
   no say in any output's bits. */
#pragma once

#include "simd.h"

enum { MAX_PANELS = 4 };

typedef vec tile[MAX_ROWS][MAX_PANELS * PANEL_VECS];

/* Lines of PANEL values: line k of panel p is at panel[p] + k * step bytes. */
typedef struct {
    const char *panel[MAX_PANELS];
    ptrdiff_t step;
} lines;

/* How many panels fit in the registers beside `rows` rows: 4, 2 or 1. A row needs one more for its factor. */
INLINE int panels_beside(int rows) {
    int fit = (TILE_REGISTERS / rows - 1) / PANEL_VECS;
    return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

/* `rows`, `panels` and `type` are constants wherever these are inlined, which keeps a tile in registers. */
#define EACH_SUM(r, v) UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < panels * PANEL_VECS; v++)

INLINE void tile_clear(tile sums, int rows, int panels) { EACH_SUM(r, v) sums[r][v] = splat(0); }

INLINE void tile_load(tile sums, int rows, int panels, const float *from, ptrdiff_t stride) {
    EACH_SUM(r, v) sums[r][v] = load(from + r * stride + v * LANES);
}

INLINE void tile_store(tile sums, int rows, int panels, float *to, ptrdiff_t stride) {
    EACH_SUM(r, v) store(to + r * stride + v * LANES, sums[r][v]);
}

INLINE void tile_add(tile sums, int rows, int panels, float *to, ptrdiff_t stride) {
    EACH_SUM(r, v) store(to + r * stride + v * LANES, load(to + r * stride + v * LANES) + sums[r][v]);
}

/* What one step takes of a line. Of pairs that is one half, against floats; or BOTH, against pairs. */
typedef enum { WHOLE, ODD, EVEN, BOTH } line_part;

INLINE vec load_line(const lines *w, dtype type, line_part part, ptrdiff_t k, int v) {
    const char *line = w->panel[v / PANEL_VECS] + k * w->step + v % PANEL_VECS * LANES * size_of(type);
    if (part == BOTH && type == FLOAT8_PAIRS) return load_float8_pairs(line);
    return part == ODD || part == EVEN ? load_half_of_pairs(type, part == ODD, line) : load_as(type, line);
}

INLINE vec accumulate(line_part part, vec a, vec b, vec sum) {
    return part == BOTH ? dot_pairs(a, b, sum) : multiply_add(a, b, sum);
}

/* sums[r] += x[r * stride] * line k, holding whichever side takes fewer registers. */
INLINE void tile_step(tile sums, int rows, int panels, dtype type, line_part part, const float *x, ptrdiff_t stride,
                      const lines *w, ptrdiff_t k) {
    vec held[MAX_ROWS];
    if (rows > panels * PANEL_VECS) {
        UNROLLED for (int v = 0; v < panels * PANEL_VECS; v++) held[v] = load_line(w, type, part, k, v);
        EACH_SUM(r, v) sums[r][v] = accumulate(part, splat(x[r * stride]), held[v], sums[r][v]);
    } else {
        UNROLLED for (int r = 0; r < rows; r++) held[r] = splat(x[r * stride]);
        UNROLLED for (int v = 0; v < panels * PANEL_VECS; v++) {
            vec line = load_line(w, type, part, k, v);
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = accumulate(part, held[r], line, sums[r][v]);
        }
    }
}

/* Ends a step, so that the compiler doesn't mix it with the next and run out of registers. */
INLINE void tile_settle(tile sums, int rows, int panels) {
    EACH_SUM(r, v) COMPUTE_NOW(sums[r][v]);
    __asm__ volatile("" : : : "memory");
}

/* sums[r] += two lines of bfloat16 times the factors k and k + 1 of row r of x, as `store_factors` left those. */
INLINE void tile_step_pair(tile sums, int rows, int panels, const float *x, ptrdiff_t stride, ptrdiff_t k,
                           const lines *even, const lines *odd) {
    if (DOTS_PAIRS) {
        vec held[MAX_PANELS];
        UNROLLED for (int p = 0; p < panels; p++) held[p] = load_as_pairs(even->panel[p], odd->panel[p]);
        EACH_SUM(r, v) sums[r][v] = dot_pairs(splat(x[r * stride + (k >> 1)]), held[v], sums[r][v]);
    } else {
        tile_step(sums, rows, panels, BFLOAT16, WHOLE, x + k + 1, stride, odd, 0);
        tile_settle(sums, rows, panels);
        tile_step(sums, rows, panels, BFLOAT16, WHOLE, x + k, stride, even, 0);
    }
    tile_settle(sums, rows, panels);
}

/* Adds the rows of x times `depth` lines of `w`, and meanwhile asks memory for as many lines of `ahead`, and if
   `fetches_x` for as many rows after x's. If `paired`, x holds PAIRS as the lines do; otherwise it has the odd input of
   a pair first. */
INLINE void tile_multiply(tile sums, int rows, int panels, dtype type, bool paired, const float *x, ptrdiff_t stride,
                          const lines *w, ptrdiff_t depth, const lines *ahead, bool fetches_x) {
    if (in_pairs(type) && !paired) {
        LOOP for (ptrdiff_t k = 0; k < depth; k++) {
            UNROLLED for (int p = 0; p < panels; p++) fetch(ahead->panel[p] + k * ahead->step);
            if (fetches_x) fetch(x + rows * (stride + 2 * k));
            tile_step(sums, rows, panels, type, ODD, x + 2 * k, stride, w, k);
            tile_settle(sums, rows, panels);
            tile_step(sums, rows, panels, type, EVEN, x + 2 * k + 1, stride, w, k);
            tile_settle(sums, rows, panels);
        }
        return;
    }
    _Pragma("GCC unroll 2") for (ptrdiff_t k = 0; k < depth; k++) {
        UNROLLED for (int p = 0; p < panels; p++) fetch(ahead->panel[p] + k * ahead->step);
        if (fetches_x) fetch(x + rows * (stride + k));
        tile_step(sums, rows, panels, type, paired ? BOTH : WHOLE, x + k, stride, w, k);
    }
}

/* Calls function(rows, ...) with `rows` as a constant. */
#define WITH_ROWS(function, rows, ...)                                                                                 \
    switch (rows) {                                                                                                    \
    case 1: function(1, __VA_ARGS__); break;                                                                           \
    case 2: function(2, __VA_ARGS__); break;                                                                           \
    case 3: function(3, __VA_ARGS__); break;                                                                           \
    case 4: function(4, __VA_ARGS__); break;                                                                           \
    case 5: function(5, __VA_ARGS__); break;                                                                           \
    case 6: function(6, __VA_ARGS__); break;                                                                           \
    }
