/* A matmul's epilogue, which turns the products of a few panels into outputs: the bias, the activation and the gate. */
#pragma once

#include "bands.h"
#include "functions.h"
#include "tile.h"

enum { GROUP_COLUMNS = MAX_PANELS * PANEL }; /* from one row of products to the next */

/* A band's outputs of some panels. `finish` writes those of its rows row..row + rows. */
typedef struct outputs {
    void (*finish)(const struct outputs *, const float *products, ptrdiff_t row, int rows);
    const matmul_args *args;
    float *data;           /* the first of their columns */
    const int32_t *visits; /* the row of `data` for each of the band's */
    const float *biases;
    ptrdiff_t stride, columns;
} outputs;

INLINE void finish_as(activation kind, bool gated, float limit, outputs o, const float *products, ptrdiff_t row,
                      int rows) {
    for (ptrdiff_t column = 0; column < o.columns; column += LANES) {
        const ptrdiff_t i = gated ? column + column / PANEL * PANEL : column;
        const vec none = splat(-0.f); /* adding it changes no bit */
        const vec bias = o.biases ? load(o.biases + i) : none;
        const vec up_bias = o.biases && gated ? load(o.biases + i + PANEL) : none;
        for (int r = 0; r < rows; r++) {
            const float *own = products + r * GROUP_COLUMNS + i;
            vec value = load(own) + bias;
            value = activate(kind, limit ? smaller(splat(limit), value) : value);
            if (gated) {
                const vec up = load(own + PANEL) + up_bias;
                value *= limit ? larger(splat(-limit), smaller(splat(limit), up)) + 1.f : up;
            }
            store_some(o.data + o.visits[row + r] * o.stride + column, value, o.columns - column);
        }
    }
}

/* The commonest kinds have a function each, without a branch in it. */
#define FINISH_FUNCTION(name, kind, gated, limit)                                                                      \
    static void name(const outputs *o, const float *products, ptrdiff_t row, int rows) {                               \
        finish_as(kind, gated, limit, *o, products, row, rows);                                                        \
    }

FINISH_FUNCTION(finish_plain, IDENTITY, false, 0)
FINISH_FUNCTION(finish_gelu, GELU, false, 0)
FINISH_FUNCTION(finish_swiglu, SILU, true, 0)
FINISH_FUNCTION(finish_any, o->args->activation, o->args->gated, o->args->visits.limit)

static outputs outputs_of(const schedule *s, const band *b, ptrdiff_t first, int panels) {
    const matmul_args *args = s->args;
    const ptrdiff_t origin = b->column + ((first - b->panel) >> args->gated) * PANEL;
    outputs o = {finish_any, args, args->out.data + origin, s->visits + b->row,
                 args->bias ? args->bias + first * PANEL : NULL, args->out.stride,
                 min((panels >> args->gated) * PANEL, b->column_stop - origin)};
    if (args->activation == IDENTITY && !args->gated) o.finish = finish_plain;
    else if (args->visits.limit) return o;
    else if (args->activation == GELU && !args->gated) o.finish = finish_gelu;
    else if (args->activation == SILU && args->gated) o.finish = finish_swiglu;
    return o;
}

/* The rows' outputs were last read by other cores, and take as long to fetch as memory does. */
INLINE void claim_outputs(const outputs *o, ptrdiff_t row, int rows) {
    for (ptrdiff_t column = 0; column < o->columns; column += PANEL)
        for (int r = 0; r < rows; r++) __builtin_prefetch(o->data + o->visits[row + r] * o->stride + column, 1);
}
