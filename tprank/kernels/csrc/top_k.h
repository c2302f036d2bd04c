/* The ids of the largest scores. One pass keeps them in a heap, whose least rules out most scores at a glance. */
#pragma once

#include "pool.h"
#include "simd.h"

typedef struct {
    float score;
    int32_t id;
} candidate;

INLINE bool worse(candidate a, candidate b) { return a.score < b.score || (a.score == b.score && a.id > b.id); }

/* Puts `entry` in place of heap[at], and lets it sink. The worst of a heap is its first. */
static void sink(candidate *heap, ptrdiff_t size, ptrdiff_t at, candidate entry) {
    for (ptrdiff_t child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && worse(heap[child + 1], heap[child]);
        if (!worse(heap[child], entry)) break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

static bool top_k(top_k_args *args) {
    enum { GLANCE = 64 };
    const ptrdiff_t size = args->wanted, count = args->count;
    const float *scores = args->scores;
    if (!size) return true;
    candidate *heap = pool_scratch(size * sizeof(candidate));
    if (!heap) return false;
    for (ptrdiff_t i = size; i--;) sink(heap, size, i, (candidate){scores[i], i});
    for (ptrdiff_t first = size; first < count; first += GLANCE) {
        if (first + GLANCE <= count) {
            vec peak = load(scores + first);
            UNROLLED for (int i = LANES; i < GLANCE; i += LANES) peak = larger(load(scores + first + i), peak);
            if (!any_above(peak, heap->score)) continue;
        }
        for (ptrdiff_t i = first; i < min(count, first + GLANCE); i++)
            if (scores[i] > heap->score) sink(heap, size, 0, (candidate){scores[i], i});
    }
    for (ptrdiff_t left = size; left--;) {
        args->ids[left] = heap->id;
        sink(heap, left, 0, heap[left]);
    }
    return true;
}
