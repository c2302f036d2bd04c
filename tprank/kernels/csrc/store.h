/* Rope, and the write to the KV cache. */
#pragma once

#include "rows.h"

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
        for (ptrdiff_t i = 0; step == 1 && i < count; i += LANES)
            store_some((float *)to + i, load_some(from + i, count - i), count - i);
        for (ptrdiff_t i = 0; step != 1 && i < count; i++) ((float *)to)[i * step] = from[i];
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

/* `write_cached` for SCALED_BYTES, on a grid that ends at the largest magnitude. Returns the scale, which is NaN if a
   value is not finite. */
static float write_scaled(int8_t *to, ptrdiff_t step, const float *from, ptrdiff_t count) {
    vec largest = splat(0x1p-100f);
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        const vec size = absolute(load_some(from + i, count - i));
        largest = larger(where(size == size, size, splat(INFINITY)), largest);
    }
    const float extent = largest_lane(largest), inverse = 127 / extent;
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        const bits codes = isinf(extent) ? (bits){0} : (bits)(load_some(from + i, count - i) * inverse + ROUNDER);
        for (ptrdiff_t lane = 0; lane < min(LANES, count - i); lane++) to[(i + lane) * step] = (int8_t)codes[lane];
    }
    return isinf(extent) ? NAN : extent / 127;
}

/* A task's first row begins a page: the keys of a page's tokens share cache lines, which threads would fight over. */
static ptrdiff_t first_stored(const store_args *args, ptrdiff_t task) {
    ptrdiff_t row = task * PANEL;
    while (row && row < args->qkv.rows && args->slots[row] / PANEL == args->slots[row - 1] / PANEL) row++;
    return min(row, args->qkv.rows);
}

/* A row's value of one head, and its key. A latent is both. */
static const float *value_at(const store_args *args, ptrdiff_t row, ptrdiff_t head) {
    return args->qkv.data + row * args->qkv.stride + args->qkv.columns - (args->cache.heads - head) * args->cache.dim;
}

static const float *key_at(const store_args *args, ptrdiff_t row, ptrdiff_t head) {
    return value_at(args, row, head) - (args->cache.keys.data ? args->cache.heads * args->cache.dim : 0);
}

/* Whether the keys of the next LANES rows lie side by side in a page of floats. */
static bool fill_a_vector(const store_args *args, ptrdiff_t row, ptrdiff_t stop) {
    const int32_t *slots = args->slots + row;
    bool fill = args->cache.keys.data && args->cache.type != SCALED_BYTES && row + LANES <= stop && !(*slots % LANES);
    for (int t = 1; fill && t < LANES; t++) fill = slots[t] == slots[0] + t;
    return fill;
}

/* The keys of such rows, transposed in registers. */
static void write_keys(store_args *args, ptrdiff_t row, ptrdiff_t head) {
    const ptrdiff_t dim = args->cache.dim, size = size_of(args->cache.type), slot = args->slots[row];
    char *page = page_at(args->cache.keys, head, slot / PANEL) + slot % PANEL * size;
    const float *keys = key_at(args, row, head);
    for (ptrdiff_t i = 0; i < dim; i += LANES) {
        vec square[LANES];
        UNROLLED for (int t = 0; t < LANES; t++) square[t] = load_some(keys + t * args->qkv.stride + i, dim - i);
        transpose(square);
        for (int t = 0; t < min(LANES, dim - i); t++)
            write_cached(args, page + (i + t) * PANEL * size, 1, (const float *)&square[t], LANES);
    }
}

static void write_row(store_args *args, ptrdiff_t row, bool with_keys) {
    const kv_cache *cache = &args->cache;
    const ptrdiff_t dim = cache->dim, size = size_of(cache->type);
    const ptrdiff_t block = args->slots[row] / PANEL, offset = args->slots[row] % PANEL;
    for (ptrdiff_t head = 0; head < cache->heads; head++) {
        char *key = with_keys ? page_at(cache->keys, head, block) + offset * size : NULL;
        char *value = page_at(cache->values, head, block) + offset * cache->padded * size;
        if (cache->type == SCALED_BYTES) {
            float *key_scales = (float *)page_at(cache->key_scales, head, block);
            float *value_scales = (float *)page_at(cache->value_scales, head, block);
            key_scales[offset] = write_scaled((int8_t *)key, PANEL, key_at(args, row, head), dim);
            value_scales[offset] = write_scaled((int8_t *)value, 1, value_at(args, row, head), dim);
        } else {
            if (key) write_cached(args, key, PANEL, key_at(args, row, head), dim);
            write_cached(args, value, 1, value_at(args, row, head), dim);
        }
    }
}

static void rotate_heads(const store_args *args, ptrdiff_t row) {
    const float *rotation = args->rotation.data + row * args->rotation.stride;
    const float *end = key_at(args, row, args->cache.heads);
    for (float *head = args->qkv.data + row * args->qkv.stride; head < end; head += args->cache.dim)
        rotate(head, rotation, args->rotation.columns / 2);
}

static void store_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    store_args *args = context;
    for (ptrdiff_t row = first_stored(args, task), stop = first_stored(args, task + 1); row < stop;) {
        const bool together = fill_a_vector(args, row, stop);
        const ptrdiff_t first = row;
        for (; row < first + (together ? LANES : 1); row++) {
            if (args->rotation.data) rotate_heads(args, row);
            write_row(args, row, args->cache.keys.data && !together);
        }
        for (ptrdiff_t head = 0; together && head < args->cache.heads; head++) write_keys(args, first, head);
    }
}

static void rotate_and_store(store_args *args) { pool_run(store_task, args, ceil_div(args->qkv.rows, PANEL)); }
