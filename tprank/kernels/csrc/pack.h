/* From a checkpoint's rows, one an output, to panels; and back, for an embedding's lookup. */
#pragma once

#include "compressed.h"
#include "pool.h"
#include "simd.h"

enum { PACKED_LINES = 128 }; /* of a panel: they stay in the first-level cache while its rows are written */

INLINE void pack_rows(const pack_args args, ptrdiff_t size, ptrdiff_t first, ptrdiff_t stop) {
    for (ptrdiff_t line = 0; line < args.depth; line += PACKED_LINES)
        for (ptrdiff_t row = first; row < stop; row++) {
            const ptrdiff_t output = args.outputs[row], end = min(args.depth, line + PACKED_LINES);
            char *to = args.panels + (output / PANEL * args.depth * PANEL + output % PANEL) * size;
            const char *from = args.rows + row * args.depth * size;
            UNROLLED for (ptrdiff_t k = line; k < end; k++) memcpy(to + k * PANEL * size, from + k * size, size);
        }
}

static void pack_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const pack_args *args = context;
    const ptrdiff_t first = task * PANEL, stop = min(args->count, first + PANEL);
    if (args->item_bytes == 4) pack_rows(*args, 4, first, stop);
    else if (args->item_bytes == 2) pack_rows(*args, 2, first, stop);
    else pack_rows(*args, 1, first, stop);
}

static void pack(pack_args *args) { pool_run(pack_task, args, ceil_div(args->count, PANEL)); }

INLINE float load_one(dtype type, const void *from) {
    if (type == FLOAT32) return *(const float *)from;
    const halves one = *(const uint16_t *)from + (halves){0};
    return (type == FLOAT16 ? load_float16(&one) : load_bfloat16(&one))[0];
}

static void unpack_floats(float *row, const look_up_args *args, ptrdiff_t panel, ptrdiff_t lane) {
    const dtype type = args->table.matmul.type;
    const char *from = args->table.matmul.weights + (panel * args->lines * PANEL + lane) * size_of(type);
    for (ptrdiff_t k = 0; k < args->out.columns; k++)
        row[k] = type == PAIRS ? load_one(BFLOAT16, from + k / 2 * PANEL * 4 + k % 2 * 2)
                               : load_one(type, from + k * PANEL * size_of(type));
}

static void unpack_compressed(float *row, const look_up_args *args, ptrdiff_t panel, ptrdiff_t lane) {
    expansion e = start_expansion(&args->table.matmul, panel, args->lines);
    for (ptrdiff_t first = 0; first < args->out.columns; first += 8) {
        char pairs[4 * LINE_BYTES];
        expand_lines(&e, pairs, first / 2, first / 2 + 4);
        for (ptrdiff_t k = 0; k < min(8, args->out.columns - first); k++)
            row[first + k] = load_one(BFLOAT16, pairs + k / 2 * LINE_BYTES + lane * 4 + k % 2 * 2);
    }
}

static void unpack_codes(float *row, const look_up_args *args, ptrdiff_t panel, ptrdiff_t lane) {
    const quantised_args *table = &args->table;
    const ptrdiff_t depth = args->out.columns, groups = ceil_div(depth, GROUP), span = table->matmul.span;
    const int8_t *codes = (const int8_t *)table->matmul.weights + (panel * args->lines * PANEL + lane) * 4;
    for (ptrdiff_t group = 0; group < groups; group++) {
        const ptrdiff_t at = (panel * ceil_div(groups, span) + group / span) * PANEL + lane;
        const float scale = load_one(table->matmul.type, table->matmul.scales + at * size_of(table->matmul.type));
        const float zero = table->zeros ? (float)table->zeros[at] / ZERO_STEPS : 0;
        for (ptrdiff_t k = group * GROUP; k < min(depth, (group + 1) * GROUP); k++) {
            const int code = table->zeros ? (uint8_t)codes[k / 8 * PANEL * 4 + k % 4] >> (k & 4) & 15
                                          : codes[k / 4 * PANEL * 4 + k % 4];
            row[table->order ? table->order[k] : k] = (code - zero) * scale;
        }
    }
}

static void look_up_task(void *context, ptrdiff_t row, int thread) {
    (void)thread;
    const look_up_args *args = context;
    const ptrdiff_t output = args->ids[row] - args->first;
    if (output < 0 || output >= args->count) return;
    float *to = args->out.data + row * args->out.stride;
    if (args->table.matmul.compression.index) unpack_compressed(to, args, output / PANEL, output % PANEL);
    else (args->table.matmul.scales ? unpack_codes : unpack_floats)(to, args, output / PANEL, output % PANEL);
}

static void look_up(look_up_args *args) { pool_run(look_up_task, args, args->out.rows); }
