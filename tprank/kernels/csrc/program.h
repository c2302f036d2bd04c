/* A step's kernel calls as data, so that they can be recorded once and replayed without Python.

   The binding has checked a call's shapes. Its indices are values in arrays, which change from one replay to the next,
   so they are checked here, at every run. */
#pragma once

#include "arguments.h"
#include "barrier.h"

#include <stdlib.h>

typedef struct {
    enum {
        LOOK_UP, MATMUL, MATMUL_QUANTISED, NORM, SCALE_ADD, TAKE_ROWS, GATE, CONVOLVE, SCAN, ROUTE, WEIGHTED_SUM, STORE,
        ATTEND, SELECT, ATTEND_SELECTED, SAMPLE, ADD_LORA, BARRIER
    } kind;
    const kernel_set *set;
    union {
        look_up_args look_up;
        matmul_args matmul;
        quantised_args quantised;
        norm_args norm;
        scale_add_args scale_add;
        take_rows_args take_rows;
        gate_args gate;
        convolve_args convolve;
        scan_args scan;
        route_args route;
        weighted_sum_args weighted_sum;
        store_args store;
        attention_args attention;
        select_args select;
        attend_selected_args attend_selected;
        sample_args sample;
        lora_args lora;
        barrier_args barrier;
    };
} call;

/* What some calls came to. */
typedef struct {
    const char *fault;
    double waited; /* seconds, at barriers */
    bool overflowed;
} outcome;

static const char NO_MEMORY[] = "";

static const char *attention_fault(const attention_args *args) {
    const ptrdiff_t rows = args->queries.rows;
    if (!all_below(args->sequences, rows, args->table_count)) return "a row's sequence has no block table";
    if (!all_below(args->positions, rows, args->table_width * PANEL)) return "a position is beyond its block table";
    if (!all_below(args->tables, args->table_count * args->table_width, args->cache.blocks))
        return "a block is outside the cache";
    for (ptrdiff_t row = 0; args->bias.data && row < rows; row++)
        if (args->shifts[row] < 0 || args->shifts[row] >= args->bias.columns - args->positions[row])
            return "a position is outside the bias";
    return NULL;
}

/* A row that has no more positions than a selection holds doesn't read its own. */
static const char *selection_fault(const selection_args *args, bool is_read) {
    const matrix selection = args->selection;
    const char *fault = attention_fault(&(attention_args){
        .queries = args->queries, .cache = args->cache, .positions = args->positions, .sequences = args->sequences,
        .tables = args->tables, .table_count = args->table_count, .table_width = args->table_width});
    if (fault) return fault;
    bool inside = true;
    for (ptrdiff_t row = 0; is_read && row < selection.rows; row++) {
        const float *own = selection.data + row * selection.stride, last = args->positions[row];
        if (args->positions[row] - args->first >= selection.columns)
            for (ptrdiff_t i = 0; i < selection.columns; i++) inside &= (own[i] >= 0) & (own[i] <= last);
    }
    return inside ? NULL : "a selected position is outside its row's";
}

static const char *visits_fault(const matmul_args *args) {
    const visits_args visits = args->visits;
    if (!visits.chosen) return NULL;
    if (!all_below(visits.chosen, args->out.rows, visits.experts)) return "a visit is to an unknown expert";
    ptrdiff_t panels = 0;
    for (const int32_t *own = visits.columns; own < visits.columns + 2 * visits.experts; own += 2) {
        if (own[0] < 0 || own[0] > own[1] || own[1] > args->out.columns) return "an expert's columns are outside out";
        panels += ceil_div(own[1] - own[0], PANEL) << args->gated;
    }
    return panels == args->panels ? NULL : "the experts' columns must match the panels";
}

static const char *lora_fault(const lora_args *args) {
    if (args->chosen && !all_below(args->chosen, args->x.rows, args->adapters)) return "a row has an unknown adapter";
    ptrdiff_t columns = 0, lines = 0;
    bool fits = all_below(args->widths, args->parts, INT32_MAX);
    for (ptrdiff_t part = 0; part < args->parts; part++) columns += args->widths[part];
    for (ptrdiff_t i = 0; i < args->adapters * args->parts; i++) fits &= args->ranks[i] >= 0 && args->ranks[i] % 2 == 0;
    if (args->sums.data) fits &= args->widths[0] == args->widths[1], columns /= 2;
    if (!fits || columns != args->out.columns) return "ranks must be even, and the widths must add up to out's";
    for (ptrdiff_t adapter = 0; adapter < args->adapters; adapter++) lines += lora_lines(args, adapter);
    return lines == args->lines ? NULL : "the lines must match the ranks and widths";
}

static const char *states_fault(const state_rows *states, ptrdiff_t rows) {
    for (ptrdiff_t row = 0; row < rows; row++)
        if (states->slots[row] < 0 || max(states->slots[row], states->saves[row]) >= states->count)
            return "a slot is outside the states";
    return NULL;
}

static const char *draws_fault(const sample_args *args) {
    for (const draw *own = args->draws; own < args->draws + args->count; own++) {
        if (!(own->row >= 0 && own->row < args->logits.rows)) return "a draw's row is outside the logits";
        if (!(own->min_p <= 1 && own->uniform < 1 && (own->temperature == 0 || (float)own->temperature > 0)))
            return "a draw's temperature, min_p or random number is outside its range";
    }
    return NULL;
}

/* It only moves memory, so all sets share it. */
static void copy_rows(const take_rows_args *args) {
    const matrix out = args->out, x = args->x;
    for (ptrdiff_t row = 0; row < out.rows; row++)
        memmove(out.data + row * out.stride, x.data + args->rows[row] * x.stride, out.columns * sizeof(float));
}

/* Returns the call's fault, if it has one. */
static const char *perform(call *c, outcome *result, bool holds_gil) {
    const char *fault;
    switch (c->kind) {
    case LOOK_UP: c->set->look_up(&c->look_up); break;
    case MATMUL:
        if ((fault = visits_fault(&c->matmul))) return fault;
        return c->set->matmul(&c->matmul) ? NULL : NO_MEMORY;
    case MATMUL_QUANTISED:
        if ((fault = visits_fault(&c->quantised.matmul))) return fault;
        if (c->quantised.order) {
            const ptrdiff_t depth = c->quantised.matmul.x.columns;
            if (!all_below(c->quantised.order, depth, depth)) return "the order names a column outside x";
        }
        return c->set->matmul_quantised(&c->quantised) ? NULL : NO_MEMORY;
    case NORM: c->set->norm(&c->norm); break;
    case SCALE_ADD: c->set->scale_add(&c->scale_add); break;
    case TAKE_ROWS:
        if (!all_below(c->take_rows.rows, c->take_rows.out.rows, c->take_rows.x.rows)) return "a row is outside x";
        copy_rows(&c->take_rows);
        break;
    case GATE: c->set->gate(&c->gate); break;
    case CONVOLVE:
        if ((fault = states_fault(&c->convolve.states, c->convolve.x.rows))) return fault;
        c->set->convolve(&c->convolve);
        break;
    case SCAN:
        if ((fault = states_fault(&c->scan.states, c->scan.out.rows))) return fault;
        return c->set->scan(&c->scan) ? NULL : NO_MEMORY;
    case ROUTE: c->set->route(&c->route); break;
    case WEIGHTED_SUM: c->set->weighted_sum(&c->weighted_sum); break;
    case STORE:
        if (!all_below(c->store.slots, c->store.qkv.rows, c->store.cache.blocks * PANEL))
            return "a slot is outside the cache";
        c->store.overflowed = false;
        c->set->store(&c->store);
        result->overflowed |= c->store.overflowed;
        break;
    case ATTEND:
        if ((fault = attention_fault(&c->attention))) return fault;
        return c->set->attend(&c->attention) ? NULL : NO_MEMORY;
    case SELECT:
        if ((fault = selection_fault(&c->select.rows, false))) return fault;
        return c->set->select(&c->select) ? NULL : NO_MEMORY;
    case ATTEND_SELECTED:
        if ((fault = selection_fault(&c->attend_selected.rows, true))) return fault;
        return c->set->attend_selected(&c->attend_selected) ? NULL : NO_MEMORY;
    case SAMPLE:
        if ((fault = draws_fault(&c->sample))) return fault;
        return c->set->sample(&c->sample) ? NULL : NO_MEMORY;
    case ADD_LORA:
        if ((fault = lora_fault(&c->lora))) return fault;
        return c->set->add_lora(&c->lora) ? NULL : NO_MEMORY;
    case BARRIER: result->waited += meet(&c->barrier, holds_gil); break;
    }
    return NULL;
}

static PyObject *raise_fault(const char *fault) {
    return fault == NO_MEMORY ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "%s", fault);
}

typedef struct {
    call *calls;
    ptrdiff_t count, capacity;
    PyObject *held; /* a list of the calls' arguments, which keeps their memory alive */
    bool is_dry;    /* calls are recorded without being performed */
} program;

static const char PROGRAM[] = "tprank.kernels._native.program";
static _Thread_local program *recording;

static void free_program(program *p) {
    if (!p) return;
    Py_XDECREF(p->held);
    free(p->calls);
    free(p);
}

static void drop_recording(void) { free_program(recording), recording = NULL; }

static bool append(program *p, const call *c, const arguments *in) {
    if (p->count == p->capacity) {
        call *grown = realloc(p->calls, (2 * p->capacity + 64) * sizeof(call));
        if (!grown) return PyErr_NoMemory();
        p->calls = grown, p->capacity = 2 * p->capacity + 64;
    }
    for (Py_ssize_t i = 0; i < in->count; i++)
        if (PyList_Append(p->held, in->items[i])) return false;
    p->calls[p->count++] = *c;
    return true;
}

/* Performs a call unless its arguments are at fault, and adds it to the recording if there is one. */
static outcome run(arguments *in, call *c) {
    outcome result = {0};
    if (in->failed) return result;
    const bool is_dry = recording && recording->is_dry;
    if (!is_dry && (result.fault = perform(c, &result, true))) raise_fault(result.fault);
    in->failed = result.fault || (recording && !append(recording, c, in));
    return result;
}

/* A replay comes back this often, so that a rank can keep a pipeline's transfers moving, and its watchdog can tell a
   long step from a stuck one. */
static const double REPLAY_SECONDS = 0.004;

static const matmul_args *matmul_of(const call *c) {
    return c->kind == MATMUL ? &c->matmul : c->kind == MATMUL_QUANTISED ? &c->quantised.matmul : NULL;
}

/* Keeps the memory bus busy while threads or ranks wait for each other. After the last matmul comes the next step's
   first. Which experts will be read is not yet known. */
static void read_ahead_of(const program *p, ptrdiff_t index) {
    for (ptrdiff_t i = 1; i <= p->count; i++) {
        const matmul_args *next = matmul_of(&p->calls[index + i - (index + i < p->count ? 0 : p->count)]);
        if (next) return pool_read_ahead(next->weights, next->visits.chosen ? 0 : next->weight_bytes);
    }
}

/* Performs calls from `next` on, without the GIL. Returns the first that is left. */
static ptrdiff_t replay_some(program *p, ptrdiff_t next, outcome *result) {
    PyThreadState *released = PyEval_SaveThread();
    for (double start = seconds_now(); next < p->count && !result->fault && seconds_now() - start < REPLAY_SECONDS;) {
        read_ahead_of(p, next);
        result->fault = perform(&p->calls[next++], result, false);
    }
    PyEval_RestoreThread(released);
    return next;
}
