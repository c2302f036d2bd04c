/* Kernels that treat each row alone: the norm, the residual addition, a gate, and rope with the write to the KV cache. */
#pragma once

#include "functions.h"
#include "pool.h"

enum { TASK_ROWS = 8 };

/* The sum of x - mean, or of its squares. */
INLINE float sum_deviations(const float *x, ptrdiff_t width, float mean, bool squared) {
    panel_sums sums = {0};
    for (ptrdiff_t first = 0; first < width; first += PANEL) EACH_VEC(v) {
        const ptrdiff_t i = first + v * LANES, left = width - i;
        if (left <= 0) break;
        vec deviation = load_some(x + i, left) - mean;
        if (left < LANES) deviation = where(lane_numbers() < (float)left, deviation, splat(0));
        sums.parts[v] = squared ? multiply_add(deviation, deviation, sums.parts[v]) : sums.parts[v] + deviation;
    }
    return sum_lanes(&sums);
}

static void norm_run(const norm_args *args, float *out, const float *x) {
    const ptrdiff_t width = args->width;
    const float mean = args->centered ? sum_deviations(x, width, 0, false) / width : 0;
    const float scale = 1 / sqrtf(sum_deviations(x, width, mean, true) / width + args->epsilon);
    for (ptrdiff_t i = 0; i < width; i += LANES) {
        vec value = (load_some(x + i, width - i) - mean) * scale * load_some(args->weight + i, width - i);
        store_some(out + i, args->bias ? value + load_some(args->bias + i, width - i) : value, width - i);
    }
}

static void norm_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const norm_args *args = context;
    for (ptrdiff_t row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args->x.rows); row++)
        for (ptrdiff_t i = 0; i < args->x.columns; i += args->width)
            norm_run(args, args->out.data + row * args->out.stride + i, args->x.data + row * args->x.stride + i);
}

static void norm(norm_args *args) { pool_run(norm_task, args, ceil_div(args->x.rows, TASK_ROWS)); }

static void scale_add_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const scale_add_args args = *(const scale_add_args *)context;
    for (ptrdiff_t row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args.x.rows); row++)
        for (ptrdiff_t i = 0, left; (left = args.x.columns - i) > 0; i += LANES) {
            vec value = load_some(args.x.data + row * args.x.stride + i, left) * args.scale;
            if (args.y.data) value += load_some(args.y.data + row * args.y.stride + i, left);
            store_some(args.out.data + row * args.out.stride + i, value, left);
        }
}

static void scale_add(scale_add_args *args) { pool_run(scale_add_task, args, ceil_div(args->x.rows, TASK_ROWS)); }

static void gate_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const gate_args args = *(const gate_args *)context;
    for (ptrdiff_t row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args.x.rows); row++)
        for (ptrdiff_t i = 0, left; (left = args.x.columns - i) > 0; i += LANES) {
            const vec factor = activate(args.activation, load_some(args.gates.data + row * args.gates.stride + i, left));
            const vec x = load_some(args.x.data + row * args.x.stride + i, left);
            store_some(args.out.data + row * args.out.stride + i, x * factor, left);
        }
}

static void gate(gate_args *args) { pool_run(gate_task, args, ceil_div(args->x.rows, TASK_ROWS)); }

/* Turns the pairs (head[i], head[half + i]). */
static void rotate(float *head, const float *rotation, ptrdiff_t half) {
    for (ptrdiff_t i = 0; i < half; i += LANES) {
        vec a = load_some(head + i, half - i), b = load_some(head + half + i, half - i);
        vec cosine = load_some(rotation + i, half - i), sine = load_some(rotation + half + i, half - i);
        store_some(head + i, a * cosine - b * sine, half - i);
        store_some(head + half + i, b * cosine + a * sine, half - i);
    }
}

/* Writes `count` floats in the cache's type, `step` elements apart. What float16 can't hold becomes NaN, which
   reaches the logits; as an infinite key it could pass for a masked one. */
INLINE void write_cached(store_args *args, char *to, ptrdiff_t step, const float *from, ptrdiff_t count) {
    const dtype type = args->cache.type;
    if (type == FLOAT32) {
        for (ptrdiff_t i = 0; i < count; i++) ((float *)to)[i * step] = from[i];
        return;
    }
    vec overflows = {0};
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        vec value = load_some(from + i, count - i);
        if (type == FLOAT16) {
            bits large = (bits)(absolute(value) >= 65520.f);
            overflows = where(large, splat(1), overflows);
            value = where(large, splat(NAN), value);
        }
        const halves narrow = type == FLOAT16 ? to_float16(value) : to_bfloat16(value);
        uint16_t *own = (uint16_t *)to + i * step;
        if (count - i < LANES) for (ptrdiff_t lane = 0; lane < count - i; lane++) own[lane * step] = narrow[lane];
        else if (step == 1) memcpy(own, &narrow, sizeof narrow);
        else UNROLLED for (int lane = 0; lane < LANES; lane++) own[lane * step] = narrow[lane];
    }
    if (any_above(overflows, 0)) args->overflowed = true;
}

static void store_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    store_args *args = context;
    const kv_cache *cache = &args->cache;
    const ptrdiff_t dim = cache->dim, size = size_of(cache->type);
    for (ptrdiff_t row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args->qkv.rows); row++) {
        float *queries = args->qkv.data + row * args->qkv.stride;
        float *values = queries + args->qkv.columns - cache->heads * dim, *keys = values;
        if (cache->keys.data) keys -= cache->heads * dim;
        if (args->rotation.data)
            for (float *head = queries; head < keys + cache->heads * dim; head += dim)
                rotate(head, args->rotation.data + row * args->rotation.stride, args->rotation.columns / 2);
        for (ptrdiff_t head = 0; head < cache->heads; head++) {
            const ptrdiff_t block = args->slots[row] / PANEL, offset = args->slots[row] % PANEL;
            if (cache->keys.data)
                write_cached(args, page_at(cache->keys, head, block) + offset * size, PANEL, keys + head * dim, dim);
            char *value_line = page_at(cache->values, head, block) + offset * cache->padded * size;
            write_cached(args, value_line, 1, values + head * dim, dim);
        }
    }
}

static void rotate_and_store(store_args *args) { pool_run(store_task, args, ceil_div(args->qkv.rows, TASK_ROWS)); }
