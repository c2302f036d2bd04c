/* From a checkpoint's rows, one an output, to panels. */
#pragma once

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
