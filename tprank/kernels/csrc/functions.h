/* The exponential and the activations, lane by lane. NaN goes through all of them. */
#pragma once

#include "simd.h"

/* e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Results that would be subnormal are 0. */
INLINE vec exponential(vec x) {
    const vec rounder = splat(ROUNDER);
    vec shifted = multiply_add(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = multiply_add(n, splat(-0.693359375f), x); /* ln 2 in two parts: the first product is exact */
    r = multiply_add(n, splat(2.12194440e-4f), r);
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec sum = splat(1.f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) sum = multiply_add(sum, r, splat(taylor[i]));
    return where(x < -86.f, splat(0), sum * (vec)(((bits)shifted + 127) << 23));
}

INLINE vec sigmoid(vec x) {
    vec small = exponential(-absolute(x));
    return where(x < 0.f, small, splat(1)) / (1.f + small);
}

INLINE vec hyperbolic_tangent(vec x) {
    vec small = exponential(-2.f * absolute(x)), size = (1.f - small) / (1.f + small);
    return where(x < 0.f, -size, size);
}

#define BIASED_ROUNDER (ROUNDER + 127) /* adding it leaves the exponent of the nearest power of two in the low bits */

/* 2^(n + r), for |r| <= 1/2 and `biased` = n + BIASED_ROUNDER. It is shorter than `exponential`. */
INLINE vec power_of_two(vec biased, vec r) {
    const float minimax[] = {9.6715130e-3f, 5.5507337e-2f, 2.4022242e-1f, 6.9314698e-1f, 1};
    vec sum = splat(1.3264727e-3f);
    UNROLLED for (int i = 0; i < 5; i++) sum = multiply_add(sum, r, splat(minimax[i]));
    return sum * (vec)((bits)biased << 23);
}

/* max(x, 0) less |x| times the normal distribution's tail, whose logarithm is a polynomial. That was fitted for the
   least error in the result: 2e-7. */
INLINE vec gelu(vec x) {
    const vec size = smaller(absolute(x), splat(10));
    const float minimax[] = {-6.89340115e-4f, 7.82349985e-3f, -5.30276597e-2f, -4.59041536e-1f, -1.15112185f, -1};
    vec log2_tail = splat(2.38614793e-5f);
    UNROLLED for (int i = 0; i < 6; i++) log2_tail = multiply_add(log2_tail, size, splat(minimax[i]));
    const vec biased = log2_tail + BIASED_ROUNDER;
    return multiply_add(-size, power_of_two(biased, log2_tail - (biased - BIASED_ROUNDER)), larger(splat(0), x));
}

INLINE vec activate(activation kind, vec x) {
    switch (kind) {
    case SILU: return x * sigmoid(x);
    case GELU: return gelu(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); /* 1 + tanh u = 2 sigmoid 2u */
    case RELU: return where(x < 0.f, splat(0), x);
    case QUICK_GELU: return x * sigmoid(1.702f * x);
    case TANH: return hyperbolic_tangent(x);
    case SIGMOID: return sigmoid(x);
    case RELU_SQUARED: return where(x < 0.f, splat(0), x * x);
    default: return x;
    }
}
