/* tprank.kernels._native: the binding. tprank/kernels/interface.py documents each kernel.

   Kernels keep the GIL: getting it back from a busy thread would cost more than most of them take. */
#include "arguments.h"

#include <errno.h>
#include <math.h>

#include "barrier.h"
#include "pool.h"

#define BINDING(name) static PyObject *name(PyObject *self, PyObject *const *items, Py_ssize_t count)
#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}

/* A kernel's `self` is a module of its own for each instruction set, whose state points at the set. */
static const kernel_set *set_of(PyObject *self) { return *(const kernel_set **)PyModule_GetState(self); }

static PyObject *finish(arguments *in) { return close_arguments(in) ? Py_NewRef(Py_None) : NULL; }

BINDING(matmul) {
    arguments in;
    open_arguments(&in, items, count, 7);
    matmul_args args = {.out = read_matrix(&in, 0, WRITE)};
    args.x = read_matrix(&in, 1, READ);
    const Py_buffer *weights = read_dense(&in, 2, 3, STORED, READ);
    args.weights = weights->buf, args.type = type_of(weights), args.panels = weights->shape[0];
    args.bias = given(&in, 3) ? read_vector(&in, 3, "f", args.panels * PANEL) : NULL;
    ptrdiff_t kind = read_integer(&in, 4);
    args.activation = kind, args.gated = read_integer(&in, 5), args.accumulate = read_integer(&in, 6);
    require(&in, kind >= 0 && kind < ACTIVATIONS, "unknown activation");
    require(&in, weights->shape[1] == args.x.columns && weights->shape[2] == PANEL, "weights must be [panels, K, 16]");
    require(&in, args.panels == ceil_div(args.out.columns, PANEL) << args.gated, "out's columns must match the panels");
    if (require(&in, args.out.rows == args.x.rows, "out and x must have the same rows")) set_of(self)->matmul(&args);
    return finish(&in);
}

BINDING(norm) {
    arguments in;
    open_arguments(&in, items, count, 6);
    norm_args args = {.out = read_matrix(&in, 0, WRITE)};
    args.x = read_matrix(&in, 1, READ);
    const Py_buffer *weight = read_dense(&in, 2, 1, "f", READ);
    args.weight = weight->buf, args.width = weight->shape[0];
    args.bias = given(&in, 3) ? read_vector(&in, 3, "f", args.width) : NULL;
    args.epsilon = read_real(&in, 4), args.centered = read_integer(&in, 5);
    require(&in, args.width > 0 && args.x.columns % args.width == 0, "x's columns must be a multiple of the weight's");
    if (require(&in, args.out.rows == args.x.rows && args.out.columns == args.x.columns, "out must have x's shape"))
        set_of(self)->norm(&args);
    return finish(&in);
}

/* Scalar and once a step, so all sets share it. The angle is rounded to float32, as transformers rounds it. */
BINDING(rotation) {
    (void)self;
    arguments in;
    open_arguments(&in, items, count, 4);
    const matrix out = read_matrix(&in, 0, WRITE);
    const ptrdiff_t half = out.columns / 2;
    const int32_t *positions = read_vector(&in, 1, "i", out.rows);
    const float *frequencies = read_vector(&in, 2, "f", half), scale = read_real(&in, 3);
    if (require(&in, out.columns % 2 == 0, "out must have an even number of columns"))
        for (ptrdiff_t row = 0; row < out.rows; row++)
            for (ptrdiff_t i = 0; i < half; i++) {
                float angle = (float)positions[row] * frequencies[i];
                out.data[row * out.stride + i] = (float)cos(angle) * scale;
                out.data[row * out.stride + half + i] = (float)sin(angle) * scale;
            }
    return finish(&in);
}

BINDING(rotate_and_store) {
    arguments in;
    open_arguments(&in, items, count, 5);
    store_args args = {.qkv = read_matrix(&in, 0, WRITE)};
    args.slots = read_vector(&in, 2, "i", args.qkv.rows);
    args.cache = read_cache(&in, 3, WRITE);
    const ptrdiff_t dim = args.cache.dim;
    if (given(&in, 1)) {
        args.rotation = read_matrix(&in, 1, READ);
        require(&in, args.rotation.rows == args.qkv.rows && args.rotation.columns == dim && dim % 2 == 0,
                "the rotation must be [rows, dim], and dim even");
    }
    require_below(&in, args.slots, args.qkv.rows, args.cache.blocks * PANEL, "a slot is outside the cache");
    if (require(&in, dim && args.qkv.columns % dim == 0 && args.qkv.columns >= 2 * args.cache.heads * dim,
                "qkv must hold whole heads, the cache's keys and values among them"))
        set_of(self)->store(&args);
    return close_arguments(&in) ? PyBool_FromLong(args.overflowed) : NULL;
}

BINDING(attend) {
    arguments in;
    open_arguments(&in, items, count, 11);
    attention_args args = {.out = read_matrix(&in, 0, WRITE)};
    args.queries = read_matrix(&in, 1, READ);
    args.cache = read_cache(&in, 2, READ);
    const ptrdiff_t rows = args.queries.rows, columns = args.queries.columns, dim = args.cache.dim;
    args.positions = read_vector(&in, 4, "i", rows);
    args.sequences = read_vector(&in, 5, "i", rows);
    const Py_buffer *tables = read_dense(&in, 6, 2, "i", READ);
    args.tables = tables->buf, args.table_width = tables->shape[1];
    args.group = read_integer(&in, 7), args.offset = read_integer(&in, 8);
    args.scale = read_real(&in, 9), args.window = read_integer(&in, 10);
    require(&in, args.out.rows == rows && args.out.columns == columns, "out must have the queries' shape");
    require(&in, args.offset >= 0 && args.offset < args.group && args.group <= INT32_MAX && args.window >= 0,
            "the offset must be within the group, and the window not negative");
    require(&in, !in.failed && columns % dim == 0 && rows * (columns / dim) <= INT32_MAX &&
                     (!columns || columns / dim + args.offset <= args.cache.heads * args.group),
            "the queries must be whole heads whose KV heads are in the cache");
    require_below(&in, args.sequences, rows, tables->shape[0], "a row's sequence has no block table");
    require_below(&in, args.positions, rows, args.table_width * PANEL, "a position is beyond its block table");
    require_below(&in, args.tables, tables->shape[0] * args.table_width, args.cache.blocks,
                  "a block is outside the cache");
    if (!in.failed && !set_of(self)->attend(&args)) {
        PyErr_NoMemory();
        in.failed = true;
    }
    return finish(&in);
}

static PyMethodDef kernel_methods[] = {
    METHOD(matmul), METHOD(norm), METHOD(rotation), METHOD(rotate_and_store), METHOD(attend), {0},
};
static PyModuleDef set_module = {PyModuleDef_HEAD_INIT, .m_name = "tprank.kernels._native.set",
                                 .m_size = sizeof(kernel_set *), .m_methods = kernel_methods};

static bool add_set(PyObject *sets, const kernel_set *set) {
    PyObject *module = PyModule_Create(&set_module);
    if (!module) return false;
    *(const kernel_set **)PyModule_GetState(module) = set;
    bool added = PyDict_SetItemString(sets, set->name, module) == 0;
    Py_DECREF(module);
    return added;
}

BINDING(instruction_sets) {
    (void)self, (void)items, (void)count;
    PyObject *sets = PyDict_New();
    bool fine = sets;
#if defined(__x86_64__)
    bool fused = __builtin_cpu_supports("fma"); /* every processor with AVX2 and FMA has F16C */
    if (fused && __builtin_cpu_supports("avx512f")) fine = fine && add_set(sets, &avx512_set);
    if (fused && __builtin_cpu_supports("avx2")) fine = fine && add_set(sets, &avx2_set);
#elif defined(__aarch64__)
    fine = fine && add_set(sets, &neon_set);
#endif
    if (fine && add_set(sets, &portable_set)) return sets;
    Py_XDECREF(sets);
    return NULL;
}

BINDING(set_threads) {
    (void)self;
    arguments in;
    open_arguments(&in, items, count, 1);
    ptrdiff_t threads = read_integer(&in, 0);
    if (!in.failed && (errno = pool_resize(max(0, min(threads, INT_MAX))))) return PyErr_SetFromErrno(PyExc_OSError);
    return finish(&in);
}

BINDING(barrier) {
    (void)self;
    arguments in;
    open_arguments(&in, items, count, 2);
    const Py_buffer *view = read_dense(&in, 0, 2, "I", WRITE);
    const ptrdiff_t ranks = view->shape[0], words = view->shape[1], rank = read_integer(&in, 1);
    double waited = 0;
    if (require(&in, words >= 2 && rank >= 0 && rank < ranks, "the rank has no counter"))
        waited = meet(view->buf, words * sizeof(uint32_t), ranks, rank);
    return close_arguments(&in) ? PyFloat_FromDouble(waited) : NULL;
}

static PyMethodDef methods[] = {METHOD(instruction_sets), METHOD(set_threads), METHOD(barrier), {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "tprank.kernels._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
