/* tprank.kernels._native: the instruction sets that run here, the threads, the barrier, and recording. */
#include "bindings.h"
#include "micro_batches.h"

#include <errno.h>

#if defined(__x86_64__)
#include <cpuid.h>
enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 }; /* few compilers have names for these */
static bool has_feature(unsigned bit) {
    unsigned features, unused;
    return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & bit;
}

/* Linux lets a process use the tile registers once it has asked for them. */
static bool may_use_amx(void) {
#ifdef __linux__
    enum { AMX_TILE_AND_INT8 = 3 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned features, unused;
    return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) &&
           (features & AMX_TILE_AND_INT8) == AMX_TILE_AND_INT8 &&
           !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
#else
    return false;
#endif
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) & 1 << 13; }
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
static bool has_dot_product(void) { return true; }
static bool has_i8mm(void) { return false; }
#elif defined(__aarch64__)
static bool has_dot_product(void) { return false; }
static bool has_i8mm(void) { return false; }
#endif

static PyModuleDef set_module = {PyModuleDef_HEAD_INIT, .m_name = "tprank.kernels._native.set",
                                 .m_size = sizeof(kernel_set *), .m_methods = kernel_methods};

static bool add_set(PyObject *sets, const kernel_set *set) {
    if (!set) return true;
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
    bool wide = fused && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    bool vnni = wide && __builtin_cpu_supports("avx512vnni");
    if (vnni && has_feature(AVX512_BF16) && may_use_amx()) fine = fine && add_set(sets, &amx_set);
    if (vnni && has_feature(AVX512_BF16)) fine = fine && add_set(sets, &avx512bf16_set);
    if (vnni) fine = fine && add_set(sets, &avx512vnni_set);
    if (wide) fine = fine && add_set(sets, &avx512_set);
    if (fused && has_feature(AVX_VNNI)) fine = fine && add_set(sets, &avxvnni_set);
    if (fused && __builtin_cpu_supports("avx2")) fine = fine && add_set(sets, &avx2_set);
#elif defined(__aarch64__)
    if (has_dot_product() && has_i8mm()) fine = fine && add_set(sets, &neoni8mm_set);
    if (has_dot_product()) fine = fine && add_set(sets, &neondot_set);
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
    require(&in, words >= 2 && rank >= 0 && rank < ranks, "the rank has no counter");
    const outcome result = run(&in, &(call){BARRIER, .barrier = {view->buf, words * sizeof(uint32_t), ranks, rank}});
    return close_arguments(&in) ? PyFloat_FromDouble(result.waited) : NULL;
}

BINDING(start_recording) {
    (void)self;
    arguments in;
    open_unrecorded(&in, items, count, count > 0);
    const bool is_dry = count && read_integer(&in, 0);
    if (!close_arguments(&in)) return NULL;
    if ((recording = calloc(1, sizeof(program))) && (recording->held = PyList_New(0)))
        return recording->is_dry = is_dry, Py_NewRef(Py_None);
    drop_recording();
    return PyErr_NoMemory();
}

static void free_capsule(PyObject *capsule) { free_program(PyCapsule_GetPointer(capsule, PROGRAM)); }

BINDING(stop_recording) {
    (void)self, (void)items, (void)count;
    PyObject *result = recording ? PyCapsule_New(recording, PROGRAM, free_capsule) : Py_NewRef(Py_None);
    if (result) recording = NULL;
    return result;
}

BINDING(replay) {
    (void)self;
    arguments in;
    drop_recording();
    open_arguments(&in, items, count, 2);
    ptrdiff_t next = read_integer(&in, 1);
    program *p = require(&in, next >= 0, "the first call must be one of the program's")
                     ? PyCapsule_GetPointer(items[0], PROGRAM) : NULL;
    if (!p) return NULL;
    outcome result = {0};
    next = replay_some(p, next, &result);
    if (result.fault) return raise_fault(result.fault);
    return Py_BuildValue("NdN", next < p->count ? PyLong_FromSsize_t(next) : Py_NewRef(Py_None), result.waited,
                         PyBool_FromLong(result.overflowed));
}

BINDING(replay_micro_batches) {
    (void)self;
    arguments in;
    open_unrecorded(&in, items, count, 5);
    const ptrdiff_t total = read_integer(&in, 1);
    const Py_buffer *view = read_dense(&in, 2, 1, "i", READ);
    const int32_t *bounds = view->buf;
    const ptrdiff_t batches = view->shape[0] - 1;
    for (ptrdiff_t i = 0; !in.failed && i < batches; i++)
        require(&in, bounds[i] >= 0 && bounds[i] < bounds[i + 1] && bounds[i + 1] <= total,
                "the bounds must rise, within the rows");
    int32_t *performed = read_shaped(&in, 3, "i", WRITE, 1, &batches);
    const double deadline = seconds_now() + read_real(&in, 4);
    const program *p = in.failed ? NULL : PyCapsule_GetPointer(items[0], PROGRAM);
    micro_batches job = {p, bounds, performed, total, .deadline = deadline};
    in.failed = !job.program;
    const bool fits = !in.failed && can_narrow(job.program, total);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS pool_run(micro_batch_task, &job, batches);
        Py_END_ALLOW_THREADS
    }
    if (job.fault) in.failed = !raise_fault(job.fault);
    if (!close_arguments(&in)) return NULL;
    return fits ? PyLong_FromSsize_t(job.unfinished) : Py_NewRef(Py_None);
}

BINDING(threads) {
    (void)self, (void)items, (void)count;
    return PyLong_FromLong(pool_threads());
}

static PyMethodDef methods[] = {
    METHOD(instruction_sets), METHOD(set_threads), METHOD(threads), METHOD(barrier), METHOD(start_recording),
    METHOD(stop_recording), METHOD(replay), METHOD(replay_micro_batches), {0},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "tprank.kernels._native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
