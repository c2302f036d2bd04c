/* The bindings of the matmuls, and of the kernels that pack and read their weights. */
#pragma once

#include "binding.h"

static void read_visits(arguments *in, int index, matmul_args *args) {
    PyObject *const *outer = in->items, *fields[3];
    if (!require(in, fields_of(outer[index], fields), "it must be an ExpertRouting")) return;
    in->items = fields;
    args->visits.chosen = read_vector(in, 0, "i", args->out.rows);
    const Py_buffer *columns = read_dense(in, 1, 2, "i", READ);
    args->visits.columns = columns->buf, args->visits.experts = columns->shape[0];
    args->visits.limit = read_real(in, 2);
    in->items = outer;
    require(in, columns->shape[1] == 2, "the columns must be [experts, 2]");
    require(in, args->x.rows ? args->out.rows % args->x.rows == 0 : !args->out.rows,
            "every row of x must have as many visits");
}

/* A matmul's last argument, the visits, may be left out. */
static void open_matmul(arguments *in, PyObject *const *items, Py_ssize_t count, Py_ssize_t required) {
    open_arguments(in, items, count, required + (count > required));
}

/* What every matmul takes: out and x first, and from `index` on the bias, the activation and whether it is gated. */
static void read_matmul(arguments *in, matmul_args *args, const Py_buffer *weights, int index) {
    args->out = read_matrix(in, 0, WRITE), args->x = read_matrix(in, 1, READ);
    args->weights = weights->buf, args->weight_bytes = weights->len, args->panels = weights->shape[0];
    args->bias = given(in, index) ? read_vector(in, index, "f", args->panels * PANEL) : NULL;
    args->activation = read_activation(in, index + 1), args->gated = read_integer(in, index + 2);
    require(in, args->out.rows <= INT32_MAX && args->out.columns <= INT32_MAX, "out must be smaller");
    if (in->count > index + 3 && given(in, index + 3)) return read_visits(in, index + 3, args);
    require(in, args->panels == ceil_div(args->out.columns, PANEL) << args->gated, "out must match the panels");
    require(in, args->out.rows == args->x.rows, "out and x must have the same rows");
}

/* The scales at `index` and their span after them, for so many groups. Returns their view. */
static const Py_buffer *read_scales(arguments *in, int index, matmul_args *args, const char *formats, ptrdiff_t panels,
                                    ptrdiff_t groups) {
    const Py_buffer *scales = read_dense(in, index, 3, formats, READ);
    args->scales = scales->buf, args->type = type_of(scales), args->span = read_integer(in, index + 1);
    if (require(in, args->span > 0 && args->span <= INT32_MAX / GROUP, "the span must be a number of groups"))
        require(in, scales->shape[0] == panels && scales->shape[1] == ceil_div(groups, args->span) &&
                        scales->shape[2] == PANEL, "scales must be [panels, groups / span, 16]");
    return scales;
}

BINDING(matmul) {
    arguments in;
    open_matmul(&in, items, count, 6);
    const Py_buffer *weights = read_dense(&in, 2, 3, "fe", READ);
    matmul_args args = {.type = type_of(weights)};
    read_matmul(&in, &args, weights, 3);
    require(&in, weights->shape[1] == args.x.columns && weights->shape[2] == PANEL, "weights must be [panels, K, 16]");
    return run_and_finish(&in, (call){MATMUL, set_of(self), .matmul = args});
}

/* The float panels at index 2: an array, or a CompressedPairs. `lines` gets how many each has, or stands for. */
static const Py_buffer *read_panels(arguments *in, const char *formats, compression *c, ptrdiff_t *lines) {
    PyObject *const *outer = in->items, *fields[3];
    if (in->failed || !fields_of(outer[2], fields)) {
        const Py_buffer *panels = read_dense(in, 2, 3, formats, READ);
        return *lines = panels->shape[1], panels;
    }
    in->items = fields;
    const Py_buffer *blocks = read_dense(in, 0, 3, "I", READ), *exceptions = read_dense(in, 2, 2, "i", READ);
    *c = (compression){read_shaped(in, 1, "i", READ, 2, (ptrdiff_t[]){blocks->shape[0] + 1, 2}), exceptions->buf,
                       exceptions->shape[0]};
    in->items = outer;
    require(in, blocks->shape[1] % 3 == 0 && exceptions->shape[1] == 2,
            "blocks must have three lines, and exceptions two columns");
    return *lines = blocks->shape[1] / 3 * 4, blocks;
}

BINDING(matmul_bfloat16) {
    arguments in;
    open_matmul(&in, items, count, 7);
    matmul_args args = {.type = PAIRS, .rounds = read_integer(&in, 3)};
    ptrdiff_t lines;
    const Py_buffer *pairs = read_panels(&in, "I", &args.compression, &lines);
    read_matmul(&in, &args, pairs, 4);
    require(&in, lines == ceil_div(args.x.columns, 2) && pairs->shape[2] == PANEL,
            "pairs must be [panels, K / 2, 16]");
    return run_and_finish(&in, (call){MATMUL, set_of(self), .matmul = args});
}

BINDING(matmul_float8) {
    arguments in;
    open_matmul(&in, items, count, 9);
    const Py_buffer *pairs = read_dense(&in, 2, 3, "H", READ);
    matmul_args args = {.rounds = read_integer(&in, 5)};
    read_matmul(&in, &args, pairs, 6);
    read_scales(&in, 3, &args, "f", args.panels, ceil_div(args.x.columns, GROUP));
    args.type = FLOAT8_PAIRS;
    require(&in, pairs->shape[1] == ceil_div(args.x.columns, 2) && pairs->shape[2] == PANEL,
            "pairs must be [panels, K / 2, 16]");
    return run_and_finish(&in, (call){MATMUL, set_of(self), .matmul = args});
}

static const void *read_optional(arguments *in, int index, const char *formats, const ptrdiff_t shape[3]) {
    return given(in, index) ? read_shaped(in, index, formats, READ, 3, shape) : NULL;
}

static void check_factors(arguments *in, const quantised_args *args) {
    const bool has_offsets = args->zeros || args->minima, has_factors = has_offsets || args->sub_scales;
    require(in, args->matmul.type != EXPONENT || args->coding == FLOAT4, "only 4-bit floats have exponents as scales");
    require(in, !has_factors || (args->coding != INT8 && args->coding != FLOAT4 && !args->rotated),
            "8-bit codes, 4-bit floats and rotated codes must have no zeros, minima or sub-scales");
    require(in, !(args->zeros && args->minima) && (args->minima || !args->sub_minima) &&
                    !(args->coding == INT6 && has_offsets),
            "zeros or minima must be of 4-bit or 5-bit codes, not both, and sub-minima must come with minima");
    if (args->rotated)
        require(in, args->coding == (args->grids ? INT4 : INT8) && args->matmul.type == BFLOAT16 &&
                        args->matmul.span == WIDE_SPAN && !args->order,
                "rotated codes must have 8 bits, or 4 and grids; a bfloat16 scale for every 4 groups; and no order");
    else require(in, !args->grids, "codes with grids must be rotated");
}

/* The QuantisedPanels at index 2, for `depth` inputs. Returns the view of its codes. */
static const Py_buffer *read_quantised(arguments *in, quantised_args *args, ptrdiff_t depth) {
    PyObject *const *outer = in->items, *fields[10];
    require(in, !in->failed && fields_of(outer[2], fields), "it must be a QuantisedPanels");
    in->items = fields;
    const Py_buffer *codes = read_dense(in, 0, 4, "I", READ);
    const ptrdiff_t panels = codes->shape[0], bits = codes->shape[2];
    const ptrdiff_t groups = groups_held(depth, args->rotated = read_integer(in, 9));
    require(in, groups && codes->shape[1] == groups && bits >= 4 && bits <= 8 && bits != 7 && codes->shape[3] == PANEL,
            "codes must be [panels, groups, 4, 5, 6 or 8 lines, 16]");
    const Py_buffer *scales = read_scales(in, 1, &args->matmul, STORED "B", panels, groups);
    args->matmul.weights = codes->buf;
    const coding nibbles = args->matmul.type == EXPONENT ? FLOAT4 : INT4;
    args->coding = bits == 8 ? INT8 : bits == 6 ? INT6 : bits == 5 ? INT5 : nibbles;
    const ptrdiff_t fine[] = {panels, groups << (bits == 6), PANEL};
    args->zeros = read_optional(in, 3, "B", scales->shape);
    args->minima = read_optional(in, 4, scales->format, scales->shape);
    args->sub_scales = read_optional(in, 5, "b", fine), args->sub_minima = read_optional(in, 6, "b", fine);
    args->grids = read_optional(in, 7, "h", fine);
    args->order = given(in, 8) ? read_vector(in, 8, "i", depth) : NULL;
    in->items = outer;
    check_factors(in, args);
    return codes;
}

BINDING(matmul_quantised) {
    arguments in;
    open_matmul(&in, items, count, 6);
    quantised_args args = {0};
    read_matmul(&in, &args.matmul, read_quantised(&in, &args, read_matrix(&in, 1, READ).columns), 3);
    return run_and_finish(&in, (call){MATMUL_QUANTISED, set_of(self), .quantised = args});
}

BINDING(look_up) {
    arguments in;
    open_arguments(&in, items, count, 5);
    look_up_args args = {.out = read_matrix(&in, 0, WRITE)};
    args.first = read_integer(&in, 3), args.count = read_integer(&in, 4);
    const ptrdiff_t depth = args.out.columns;
    const Py_buffer *panels;
    args.ids = read_vector(&in, 1, "i", args.out.rows);
    if (!in.failed && PyTuple_Check(items[2]) && PyTuple_Size(items[2]) > 3) {
        panels = read_quantised(&in, &args.table, depth);
        require(&in, in.failed || !args.table.order || all_below(args.table.order, depth, depth),
                "the order names a column outside out");
    } else {
        panels = read_panels(&in, "feI", &args.table.matmul.compression, &args.lines);
        args.table.matmul.weights = panels->buf, args.table.matmul.type = type_of(panels);
        require(&in, args.lines == ceil_div(depth, 1 + (type_of(panels) == PAIRS)) && panels->shape[2] == PANEL,
                "float panels must be [panels, K or K / 2, 16]");
    }
    require(&in, args.first >= 0 && args.count <= panels->shape[0] * PANEL, "an entry is outside the panels");
    return run_and_finish(&in, (call){LOOK_UP, set_of(self), .look_up = args});
}

BINDING(quantise) {
    arguments in;
    open_unrecorded(&in, items, count, 4);
    const bool nibbles = given(&in, 2);
    const Py_buffer *weights = read_dense(&in, 3, 2, STORED, READ);
    const ptrdiff_t rows = weights->shape[0], depth = weights->shape[1], groups = groups_held(depth, true);
    quantise_args args = {.weights = weights->buf, .type = type_of(weights), .rows = rows, .groups = groups,
                          .depth = depth};
    args.codes = read_shaped(&in, 0, nibbles ? "B" : "b", WRITE, 2, (ptrdiff_t[]){rows, groups * GROUP});
    args.scales = read_shaped(&in, 1, "H", WRITE, 2, (ptrdiff_t[]){rows, ceil_div(groups, WIDE_SPAN)});
    args.grids = nibbles ? read_shaped(&in, 2, "h", WRITE, 2, (ptrdiff_t[]){rows, groups}) : NULL;
    if (!in.failed) WITHOUT_GIL(quantise(&args));
    return close_arguments(&in) ? PyBool_FromLong(!args.not_finite) : NULL;
}

BINDING(hadamard) {
    arguments in;
    open_unrecorded(&in, items, count, 3);
    hadamard_args args = {.out = read_matrix(&in, 0, WRITE)};
    args.x = read_matrix(&in, 1, READ), args.transposed = read_integer(&in, 2);
    if (require(&in, same_shape(args.out, args.x) && args.x.columns % BLOCK == 0, "both must be the same whole blocks"))
        set_of(self)->hadamard(&args);
    return finish(&in);
}

BINDING(pack) {
    arguments in;
    open_unrecorded(&in, items, count, 3);
    const Py_buffer *panels = read_dense(&in, 0, 3, STORED "IBbh", WRITE);
    const Py_buffer *rows = read_dense(&in, 1, 2, panels->format, READ);
    pack_args args = {panels->buf, rows->buf, read_vector(&in, 2, "i", rows->shape[0]), .count = rows->shape[0],
                      .depth = rows->shape[1], .item_bytes = rows->itemsize};
    require(&in, panels->shape[1] == args.depth && panels->shape[2] == PANEL, "panels must be [panels, K, 16]");
    if (require(&in, in.failed || all_below(args.outputs, args.count, panels->shape[0] * PANEL),
                "an output is outside the panels"))
        WITHOUT_GIL(pack(&args));
    return finish(&in);
}

BINDING(compress) {
    arguments in;
    open_unrecorded(&in, items, count, 3);
    const Py_buffer *pairs = read_dense(&in, 0, 3, "I", WRITE), *exceptions = read_dense(&in, 2, 2, "i", WRITE);
    compress_args args = {pairs->buf, read_shaped(&in, 1, "i", WRITE, 2, (ptrdiff_t[]){pairs->shape[0] + 1, 2}),
                          exceptions->buf, pairs->shape[0], pairs->shape[1], .room = exceptions->shape[0]};
    require(&in, args.lines % 4 == 0 && args.lines <= INT32_MAX / (2 * PANEL) && pairs->shape[2] == PANEL,
            "pairs must be [panels, a multiple of 4, 16]");
    if (require(&in, exceptions->shape[1] == 2 && args.room <= INT32_MAX, "exceptions must be [fewer than 2^31, 2]"))
        WITHOUT_GIL(compress(&args));
    return close_arguments(&in) ? PyBool_FromLong(args.fits) : NULL;
}
