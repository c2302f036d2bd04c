/* Layers with a state: a short causal convolution, and the scan of a gated delta net or of Mamba2.

   Both take a sequence's rows one after another, and a lane owns a column. So prompts, decoding and draft tokens all
   make the same steps, and no chunk's end can change a bit. */
#pragma once

#include "functions.h"
#include "pool.h"

enum { STRIP_VECS = 4, CONVOLVED_COLUMNS = 256 };

/* A part of a state: `lines` runs of `columns` floats, `stride` apart. */
static void copy_part(float *to, const float *from, ptrdiff_t lines, ptrdiff_t columns, ptrdiff_t stride) {
    for (ptrdiff_t line = 0; line < lines; line++)
        if (from) memmove(to + line * stride, from + line * stride, columns * sizeof(float));
        else memset(to + line * stride, 0, columns * sizeof(float));
}

static void convolve_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const convolve_args args = *(const convolve_args *)context;
    const ptrdiff_t width = args.x.columns, past = args.taps - 1, first = task * CONVOLVED_COLUMNS;
    const ptrdiff_t stop = min(width, first + CONVOLVED_COLUMNS);
    for (ptrdiff_t row = 0; row < args.x.rows; row++) {
        float *state = args.states.data + args.states.slots[row] * past * width;
        if (!args.states.positions[row]) copy_part(state + first, NULL, past, stop - first, width);
        for (ptrdiff_t i = first, left; (left = stop - i) > 0; i += LANES) {
            const vec x = load_some(args.x.data + row * args.x.stride + i, left);
            vec sum = args.bias ? load_some(args.bias + i, left) : splat(0);
            for (ptrdiff_t tap = 0; tap <= past; tap++) {
                const vec input = tap < past ? load_some(state + tap * width + i, left) : x;
                sum = multiply_add(input, load_some(args.weights + tap * width + i, left), sum);
                if (tap) store_some(state + (tap - 1) * width + i, input, left);
            }
            store_some(args.out.data + row * args.out.stride + i, activate(args.activation, sum), left);
        }
        const ptrdiff_t save = args.states.saves[row];
        if (save >= 0) copy_part(args.states.data + save * past * width + first, state + first, past, stop - first, width);
    }
}

static void convolve(convolve_args *args) {
    pool_run(convolve_task, args, ceil_div(args->x.columns, CONVOLVED_COLUMNS));
}

typedef struct {
    const scan_args *args;
    const int32_t *starts; /* of each sequence's rows, and then their end */
} scan_job;

/* What one row does to one head. */
typedef struct {
    const float *query, *key, *value;
    float *out;
    float decay, strength, skip;
} scan_step;

static scan_step step_of(const scan_args *args, ptrdiff_t row, ptrdiff_t head, ptrdiff_t column) {
    const ptrdiff_t key = (head + args->offset) / args->group * args->key_dim, value = head * args->value_dim + column;
    const float *constants = args->constants + head * SCAN_CONSTANTS;
    const float raw = args->steps.data[row * args->steps.stride + head] + constants[STEP_BIAS];
    const vec softplus = splat(fmaxf(raw, 0) + (float)log1p(exponential(splat(-fabsf(raw)))[0]));
    const vec step = smaller(splat(constants[MOST_STEP]), larger(splat(constants[LEAST_STEP]), softplus));
    const float *beta = args->betas.data ? args->betas.data + row * args->betas.stride + head : NULL;
    return (scan_step){
        args->queries.data + row * args->queries.stride + key, args->keys.data + row * args->keys.stride + key,
        args->values.data + row * args->values.stride + value, args->out.data + row * args->out.stride + value,
        exponential(-constants[RATE] * step)[0], (beta ? sigmoid(splat(*beta)) : step)[0], constants[SKIP],
    };
}

/* One step of `count` vectors of a state's columns. The last has `left` of them. */
INLINE void step_strip(int count, ptrdiff_t left, const scan_args *args, float *state, scan_step step) {
#define EACH_STRIP(v) UNROLLED for (int v = 0; v < count; v++)
    const ptrdiff_t stride = args->value_dim, lines = args->key_dim;
    vec values[STRIP_VECS], updates[STRIP_VECS], sums[STRIP_VECS] = {0};
    for (ptrdiff_t i = 0; args->betas.data && i < lines; i++) /* what the state already recalls of this key */
        EACH_STRIP(v) sums[v] = multiply_add(splat(step.key[i]), load_some(state + i * stride + v * LANES, left), sums[v]);
    EACH_STRIP(v) {
        values[v] = load_some(step.value + v * LANES, left);
        updates[v] = (values[v] - sums[v] * step.decay) * step.strength, sums[v] = splat(0);
    }
    for (ptrdiff_t i = 0; i < lines; i++) EACH_STRIP(v) {
        float *own = state + i * stride + v * LANES;
        const vec next = multiply_add(splat(step.key[i]), updates[v], load_some(own, left) * step.decay);
        store_some(own, next, left);
        sums[v] = multiply_add(splat(step.query[i]), next, sums[v]);
    }
    EACH_STRIP(v) store_some(step.out + v * LANES, sums[v] + values[v] * step.skip, left);
}

/* A strip of columns goes through all of a sequence's rows while it is in the cache. */
static void scan_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const scan_job *job = context;
    const scan_args *args = job->args;
    const ptrdiff_t heads = args->steps.columns, head = task % heads, dim = args->value_dim, size = args->key_dim * dim;
    const ptrdiff_t first = job->starts[task / heads], stop = job->starts[task / heads + 1];
    const uint32_t mode = float_mode();
    set_float_mode(mode | FLUSH_SUBNORMALS); /* what has decayed so far would be slow */
    for (ptrdiff_t column = 0, columns; column < dim; column += columns) {
        columns = dim - column >= STRIP_VECS * LANES ? STRIP_VECS * LANES : min(LANES, dim - column);
        float *strips = args->states.data + head * size + column;
        float *state = strips + args->states.slots[first] * heads * size;
        for (ptrdiff_t row = first; row < stop; row++) {
            if (!args->states.positions[row]) copy_part(state, NULL, args->key_dim, columns, dim);
            if (columns > LANES) step_strip(STRIP_VECS, LANES, args, state, step_of(args, row, head, column));
            else step_strip(1, columns, args, state, step_of(args, row, head, column));
            const ptrdiff_t save = args->states.saves[row];
            if (save >= 0) copy_part(strips + save * heads * size, state, args->key_dim, columns, dim);
        }
    }
    set_float_mode(mode);
}

static bool scan(scan_args *args) {
    const ptrdiff_t rows = args->out.rows;
    int32_t *starts = pool_scratch((rows + 1) * sizeof(int32_t)), count = 0;
    if (!starts) return false;
    for (ptrdiff_t row = 0; row < rows; row++)
        if (!row || args->states.slots[row] != args->states.slots[row - 1]) starts[count++] = row;
    starts[count] = rows;
    pool_run(scan_task, &(scan_job){args, starts}, count * args->steps.columns);
    return true;
}
