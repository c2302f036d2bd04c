/* Data parallelism among a rank's threads: each takes some rows, a micro-batch, through a whole program.

   Its activations then stay in one core's caches, and no thread waits for another until the end. A row's bits depend on
   no other row's in its batch, so they are those of the ordinary run. The caller sees to it that attention stays within
   a micro-batch. */
#pragma once

#include "program.h"

/* The rows first..first + count, out of `total`. */
typedef struct {
    ptrdiff_t first, count, total;
} row_range;

static bool narrow_matrix(matrix *m, row_range rows) {
    if (!m->data) return true;
    if (m->rows != rows.total) return false;
    m->data += rows.first * m->stride, m->rows = rows.count;
    return true;
}

static bool narrow_pair(matrix *out, matrix *x, row_range rows) {
    return narrow_matrix(out, rows) && narrow_matrix(x, rows);
}

static bool narrow_matmul(matmul_args *args, row_range rows) {
    return !args->visits.chosen && narrow_pair(&args->out, &args->x, rows);
}

/* Makes a call one on these rows alone. False if it is not a call on each of all the rows. */
static bool narrow(call *c, row_range rows) {
    switch (c->kind) {
    case MATMUL: return narrow_matmul(&c->matmul, rows);
    case MATMUL_QUANTISED: return narrow_matmul(&c->quantised.matmul, rows);
    case NORM: return narrow_pair(&c->norm.out, &c->norm.x, rows);
    case SCALE_ADD: return narrow_pair(&c->scale_add.out, &c->scale_add.x, rows) && narrow_matrix(&c->scale_add.y, rows);
    case GATE: return narrow_pair(&c->gate.out, &c->gate.x, rows) && narrow_matrix(&c->gate.gates, rows);
    case LOOK_UP: c->look_up.ids += rows.first; return narrow_matrix(&c->look_up.out, rows);
    case STORE: /* a float16 cache may overflow, and nobody would hear of it */
        c->store.slots += rows.first;
        return c->store.cache.type != FLOAT16 && narrow_pair(&c->store.qkv, &c->store.rotation, rows);
    case ATTEND:
        c->attention.positions += rows.first, c->attention.sequences += rows.first;
        if (c->attention.bias.data) c->attention.shifts += rows.first;
        return narrow_pair(&c->attention.out, &c->attention.queries, rows);
    default: return false;
    }
}

static bool can_narrow(const program *p, ptrdiff_t total) {
    for (ptrdiff_t i = 0; i < p->count; i++) {
        call copy = p->calls[i];
        if (!narrow(&copy, (row_range){0, total, total})) return false;
    }
    return true;
}

typedef struct {
    const program *program;
    const int32_t *bounds; /* micro-batch i has the rows bounds[i]..bounds[i + 1] */
    int32_t *performed;    /* each one's calls so far */
    ptrdiff_t total;
    double deadline;
    const char *_Atomic fault;
    _Atomic ptrdiff_t unfinished;
} micro_batches;

/* Goes on with a micro-batch until the deadline, and by one call at least. */
static void micro_batch_task(void *context, ptrdiff_t nth, int thread) {
    (void)thread;
    micro_batches *job = context;
    const row_range rows = {job->bounds[nth], job->bounds[nth + 1] - job->bounds[nth], job->total};
    outcome result = {0};
    size_t next = job->performed[nth];
    const size_t count = job->program->count;
    for (bool has_time = true; next < count && has_time && !result.fault; has_time = seconds_now() < job->deadline) {
        call own = job->program->calls[next++];
        narrow(&own, rows);
        result.fault = perform(&own, &result, false);
    }
    job->performed[nth] = next;
    if (next < count) job->unfinished++;
    if (result.fault) job->fault = result.fault;
}
