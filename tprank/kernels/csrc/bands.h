/* How a matmul's work is cut up. A band is some rows that meet the same weights, which are read once for all of them.

   A grouped matmul has a stack of experts, and a row of outputs for each visit of a row of x to one of them. Its visits
   are sorted by expert, and each expert's are a band or several. A plain matmul is the case of a single expert. */
#pragma once

#include "pool.h"
#include "simd.h"

enum { BAND_ROWS = 44 * MAX_ROWS }; /* a whole step's, by default */
enum { OWN_ROWS = 96 };              /* the fewest for which a thread reads all the weights itself */
enum { TASKS_A_THREAD = 16 };

/* Memory is read fastest as one stream, with prefetches only this many bytes ahead: on Zen 5, half as fast again as
   several streams that are fetched a panel ahead. */
enum { STREAM_AHEAD = 6 * 1024 };

typedef struct {
    ptrdiff_t row, rows;   /* of the sorted visits */
    ptrdiff_t tile, tiles; /* of up to the schedule's height in rows */
    ptrdiff_t height;      /* of a tile. The first ones are a row taller, as far as rows are left over */
    ptrdiff_t panel, stop; /* of the stack */
    ptrdiff_t next;        /* the next band's first panel */
    ptrdiff_t column, column_stop;
} band;

/* A task is one band times one share of its panels. */
typedef struct {
    const matmul_args *args;
    band *bands;
    int32_t *visits;  /* sorted: each is a row of the outputs, and reads row visit / sharing of x */
    int32_t *band_of; /* each tile */
    ptrdiff_t count, height, tiles, shares, sharing;
    void *staged; /* memory for x, in the form in which the matmul reads it */
} schedule;

/* If a plain matmul has rows enough, each thread gets bands of its own. It then multiplies the rows that it has
   normed and rounded, and no activation crosses between cores. */
static ptrdiff_t bands_for(const matmul_args *args, ptrdiff_t rows) {
    const ptrdiff_t threads = pool_threads(), owners = !args->visits.chosen && rows >= OWN_ROWS * threads ? threads : 1;
    return ceil_div(rows, owners * BAND_ROWS) * owners;
}

static void add_bands(schedule *s, band whole) {
    const ptrdiff_t count = whole.panel < whole.stop ? bands_for(s->args, whole.rows) : 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        band *own = &s->bands[s->count];
        *own = whole;
        own->row += whole.rows * i / count, own->rows = whole.rows * (i + 1) / count - whole.rows * i / count;
        own->tile = s->tiles, own->tiles = ceil_div(own->rows, s->height), own->next = own->stop;
        own->height = own->rows / own->tiles;
        while (s->tiles < own->tile + own->tiles) s->band_of[s->tiles++] = s->count;
        if (s->count++) own[-1].next = own->panel;
    }
}

/* False if there is no memory. */
static bool make_schedule(schedule *s, const matmul_args *args, ptrdiff_t height, ptrdiff_t staged_bytes) {
    const int32_t *chosen = args->visits.chosen, all_columns[] = {0, args->out.columns};
    const int32_t *columns = chosen ? args->visits.columns : all_columns;
    const ptrdiff_t rows = args->out.rows, experts = chosen ? args->visits.experts : 1;
    const ptrdiff_t staged = ceil_div(staged_bytes, 64) * 64, most_bands = experts + bands_for(args, rows);
    char *memory = pool_scratch(staged + most_bands * sizeof(band) + (2 * rows + experts) * sizeof(int32_t));
    if (!memory) return false;
    *s = (schedule){args, (band *)(memory + staged), .height = height, .sharing = rows / args->x.rows,
                    .staged = memory};
    s->visits = (int32_t *)(s->bands + most_bands), s->band_of = s->visits + rows;

    int32_t *places = memset(s->band_of + rows, 0, experts * sizeof(int32_t)); /* counts, at first */
    for (ptrdiff_t visit = 0; visit < rows; visit++) places[chosen ? chosen[visit] : 0]++;
    band own = {0};
    for (ptrdiff_t expert = 0; expert < experts; expert++, own.row += own.rows, own.panel = own.stop) {
        own.rows = places[expert], places[expert] = own.row;
        own.column = columns[2 * expert], own.column_stop = columns[2 * expert + 1];
        own.stop = own.panel + (ceil_div(own.column_stop - own.column, PANEL) << args->gated);
        add_bands(s, own);
    }
    for (ptrdiff_t visit = 0; visit < rows; visit++) s->visits[places[chosen ? chosen[visit] : 0]++] = visit;
    /* Threads claim several shares each, so a slow one holds up nobody; but a share is at least a pair of panels. */
    const ptrdiff_t tasks = pool_threads() == 1 ? 1 : TASKS_A_THREAD * pool_threads(), bands = max(1, s->count);
    s->shares = min(ceil_div(tasks, bands), ceil_div(args->panels, 2 * experts));
    return true;
}

/* Where a band's nth tile begins, among its rows. Tiles are of even height, so none is thin: 16 rows are 6 + 5 + 5. */
static ptrdiff_t tile_start(const band *b, ptrdiff_t nth) {
    return nth * b->height + min(nth, b->rows - b->tiles * b->height);
}

/* The first panel of a share. A gate stays with its up. */
static ptrdiff_t share_start(const band *b, ptrdiff_t share, ptrdiff_t shares) {
    return min(b->stop, b->panel + ceil_div(b->stop - b->panel, 2) * share / shares * 2);
}

/* What to fetch instead of `panel`, if that lies beyond the band: the next expert of the stack may have no visitor. */
static ptrdiff_t panel_ahead(const band *b, ptrdiff_t panel) { return panel < b->stop ? panel : b->next; }

static const float *input_row(const schedule *s, ptrdiff_t sorted) {
    return s->args->x.data + s->visits[sorted] / s->sharing * s->args->x.stride;
}

/* The same, for a pass over the rows in order. They lie in part in other cores' caches. */
static const float *next_input_row(const schedule *s, ptrdiff_t sorted) {
    const float *ahead = input_row(s, min(sorted + 1, s->args->out.rows - 1));
    for (ptrdiff_t k = 0; k < s->args->x.columns; k += PANEL) fetch(ahead + k);
    return input_row(s, sorted);
}
