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

/* The standard normal distribution function, through Abramowitz and Stegun's erf (7.1.26, good to 1.5e-7). */
INLINE vec normal_cdf(vec x) {
    vec z = absolute(x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec sum = splat(1.061405429f);
    UNROLLED for (int i = 0; i < 4; i++) sum = multiply_add(sum, t, splat(terms[i]));
    vec tail = 0.5f * sum * t * exponential(-z * z);
    return where(x < 0.f, tail, 1.f - tail);
}

INLINE vec activate(activation kind, vec x) {
    switch (kind) {
    case SILU: return x * sigmoid(x);
    case GELU: return x * normal_cdf(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); /* 1 + tanh u = 2 sigmoid 2u */
    case RELU: return where(x < 0.f, splat(0), x);
    case QUICK_GELU: return x * sigmoid(1.702f * x);
    case TANH: return hyperbolic_tangent(x);
    case SIGMOID: return sigmoid(x);
    case RELU_SQUARED: return where(x < 0.f, splat(0), x * x);
    default: return x;
    }
}
