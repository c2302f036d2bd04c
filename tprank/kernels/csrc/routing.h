/* The two ends of a mixture of experts: choosing each row's experts, and adding up their results. */
#pragma once

#include "functions.h"
#include "pool.h"
#include "rows.h"

typedef enum { OPEN, TAKEN, BARRED } standing;

/* Takes the largest open score, the first of equals. Whatever is NaN, it takes one. */
static ptrdiff_t take_best(const float *scores, uint8_t *standings, ptrdiff_t count) {
    ptrdiff_t best = 0;
    while (standings[best] != OPEN) best++;
    float peak = scores[best];
    for (ptrdiff_t i = best + 1; i < count; i++)
        if (scores[i] > peak && standings[i] == OPEN) peak = scores[best = i];
    standings[best] = TAKEN;
    return best;
}

/* A group counts as the sum of its two best experts. */
static void bar_weak_groups(const route_args *args, const float *scores, uint8_t *standings) {
    const ptrdiff_t size = args->logits.columns / args->groups;
    float totals[MAX_EXPERTS];
    uint8_t groups[MAX_EXPERTS];
    for (ptrdiff_t group = 0; group < args->groups; group++) {
        const float *own = scores + group * size;
        totals[group] = own[take_best(own, standings + group * size, size)];
        totals[group] += own[take_best(own, standings + group * size, size)];
        groups[group] = OPEN;
    }
    for (ptrdiff_t i = 0; i < args->top_groups; i++) take_best(totals, groups, args->groups);
    for (ptrdiff_t group = 0; group < args->groups; group++)
        memset(standings + group * size, groups[group] == TAKEN ? OPEN : BARRED, size);
}

static void route_row(const route_args *args, ptrdiff_t row) {
    const ptrdiff_t experts = args->logits.columns, k = args->weights.columns;
    const float *logits = args->logits.data + row * args->logits.stride;
    float odds[MAX_EXPERTS], scores[MAX_EXPERTS], peak = logits[0];
    for (ptrdiff_t i = 1; i < experts; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (ptrdiff_t i = 0; i < experts; i += LANES) {
        const vec logit = load_some(logits + i, experts - i);
        store(odds + i, args->sigmoid ? sigmoid(logit) : exponential(smaller(splat(0), logit - peak)));
    }
    float total = 0;
    for (ptrdiff_t i = 0; i < experts; i++) total += odds[i];
    if (args->sigmoid) total = 1 + 0 * total; /* a NaN, chosen or not, reaches the weights */
    for (ptrdiff_t i = 0; i < experts; i++) {
        odds[i] /= total;
        scores[i] = args->bias ? odds[i] + args->bias[i] : args->sigmoid ? odds[i] : logits[i];
    }

    uint8_t standings[MAX_EXPERTS];
    memset(standings, OPEN, experts);
    if (args->top_groups < args->groups) bar_weak_groups(args, scores, standings);
    for (ptrdiff_t i = 0; i < k; i++) take_best(scores, standings, experts);

    total = args->normalise ? 1e-20f : 1;
    for (ptrdiff_t i = 0; args->normalise && i < experts; i++)
        if (standings[i] == TAKEN) total += odds[i];
    for (ptrdiff_t i = 0, nth = 0; i < experts; i++) {
        if (standings[i] != TAKEN) continue;
        args->chosen[row * k + nth] = i;
        const float weight = odds[i] / total * args->scale;
        args->weights.data[row * args->weights.stride + nth++] =
            args->expert_scales ? weight * args->expert_scales[i] : weight;
    }
}

static void route_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const route_args *args = context;
    for (ptrdiff_t row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args->logits.rows); row++)
        route_row(args, row);
}

static void route(route_args *args) { pool_run(route_task, args, ceil_div(args->logits.rows, TASK_ROWS)); }

static void weighted_sum_task(void *context, ptrdiff_t task, int thread) {
    (void)thread;
    const weighted_sum_args args = *(const weighted_sum_args *)context;
    const ptrdiff_t k = args.weights.columns;
    for (ptrdiff_t row = task * TASK_ROWS; row < min((task + 1) * TASK_ROWS, args.out.rows); row++)
        for (ptrdiff_t i = 0, left; (left = args.out.columns - i) > 0; i += LANES) {
            const float *weights = args.weights.data + row * args.weights.stride;
            vec sum = args.y.data ? load_some(args.y.data + row * args.y.stride + i, left) : splat(0);
            for (ptrdiff_t nth = 0; nth < k; nth++)
                sum += load_some(args.x.data + (row * k + nth) * args.x.stride + i, left) * weights[nth];
            store_some(args.out.data + row * args.out.stride + i, sum, left);
        }
}

static void weighted_sum(weighted_sum_args *args) {
    pool_run(weighted_sum_task, args, ceil_div(args->out.rows, TASK_ROWS));
}
