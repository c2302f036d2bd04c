/* Reading quantised panels: their codes, and the factors that turn those into weights.

   A group of 32 inputs takes as many lines as a code has bits, and an output has four bytes of each line.

   bits  lines
   8     line l has inputs 4l..4l + 3, each plus 128
   4     line l has inputs 8l..8l + 3 in its low nibbles, and the next four in its high ones
   5     the low four bits as above; then a line in whose byte j bit i is the fifth bit of input 4i + j
   6     the low four bits as above; then a line for each 16 inputs, in whose byte j bits 2i and 2i + 1 are the top
         two of input 4i + j */
#pragma once

#include "dot.h"

INLINE int lines_of(coding coding) { return coding == INT8 ? 8 : coding == INT6 ? 6 : coding == INT5 ? 5 : 4; }
INLINE bool is_signed(coding coding) { return coding == INT8 || coding == FLOAT4; }

/* The zero point of unsigned codes that have neither zeros nor minima. */
INLINE int midpoint(coding coding) { return is_signed(coding) ? 0 : 1 << (lines_of(coding) - 1); }

/* The inputs that have one set of factors. */
INLINE int run_of(coding coding) { return coding == INT6 ? HALF_GROUP : GROUP; }

INLINE bytes shifted_left(bits x, int places) { return (bytes)(places < 0 ? x >> -places : x << places); }

/* Inputs k..k + 4 of a vector of outputs, whose part of the group's first line is at `from`. */
INLINE bytes load_codes(coding coding, const char *from, int k) {
    if (coding == INT8) return (bytes)load(from + k / 4 * LINE_BYTES) ^ 128;
    const bytes low = (bytes)((bits)load(from + k / 8 * LINE_BYTES) >> (k & 4)) & 15;
    if (coding == INT4 || coding == FLOAT4) return coding == INT4 ? low : doubled_float4(low);
    if (coding == INT5) return low | (shifted_left((bits)load(from + 4 * LINE_BYTES), 4 - k / 4) & 16);
    return low | (shifted_left((bits)load(from + (4 + k / 16) * LINE_BYTES), 4 - k % 16 / 2) & 48);
}

/* The smallest power of two is a subnormal float, and counts as 0. Others are halved, as their codes are doubled. */
INLINE vec load_scales(dtype type, const char *scales, ptrdiff_t at) {
    if (type == EXPONENT) return (vec)((bits)load_bytes(scales + at) << 23) * 0.5f;
    return type == FLOAT16 ? load_float16(scales + 2 * at)
                           : type == BFLOAT16 ? load_bfloat16(scales + 2 * at) : load(scales + 4 * at);
}

/* weight = scale * (code - zero) + minimum. */
typedef struct {
    vec scale, zero, minimum;
} factors;

/* Of a vector of outputs: `coarse` is their index among the scales, and `fine` among the sub-scales. */
INLINE factors load_factors(const quantised_args *args, coding coding, bool has_offsets, ptrdiff_t coarse,
                            ptrdiff_t fine) {
    const dtype type = coding == FLOAT4 ? EXPONENT : args->matmul.type;
    factors f = {load_scales(type, args->matmul.scales, coarse), splat(midpoint(coding)), splat(0)};
    if (!is_signed(coding) && args->sub_scales) f.scale *= to_floats(load_signed(args->sub_scales + fine));
    if (!has_offsets) return f;
    if (args->zeros) return f.zero = to_floats(load_bytes(args->zeros + coarse)) * (1.f / ZERO_STEPS), f;
    f.zero = splat(0), f.minimum = load_scales(type, args->minima, coarse);
    if (args->sub_minima) f.minimum *= to_floats(load_signed(args->sub_minima + fine));
    return f;
}

/* These ask memory for what `load_factors` reads of a panel at each of its two indices. */
INLINE void fetch_coarse(const quantised_args *args, bool has_offsets, ptrdiff_t at) {
    const ptrdiff_t size = size_of(args->matmul.type);
    fetch(args->matmul.scales + at * size);
    if (has_offsets) fetch(args->zeros ? (const char *)args->zeros + at : args->minima + at * size);
}

INLINE void fetch_fine(const quantised_args *args, coding coding, bool has_offsets, ptrdiff_t at) {
    if (!is_signed(coding) && args->sub_scales) fetch(args->sub_scales + at);
    if (has_offsets && args->sub_minima) fetch(args->sub_minima + at);
}

/* Rotated 4-bit codes stand for 8-bit ones: step * code + lowest. The group has one step, and each of its halves a
   lowest value. A grid's 16 bits are, from the lowest: four of step - 1, and for each half six of centre / 2 + 32,
   where the centre is the value of code 8. */
typedef struct {
    words step, lowest[2]; /* each in both halves of its output's lane */
} grid;

INLINE grid load_grid(const uint16_t *from) {
    const bits once = (bits)load_bfloat16(from);
    const words packed = (words)(once | once >> 16), step = (packed & 15) + 1, base = -(8 * step + 64);
    return (grid){step, {base + (packed >> 3 & 126), base + (packed >> 9 & 126)}};
}

/* Inputs k..k + 4 of a vector of outputs, as 8-bit codes are stored. Those all fit, so two are computed in 16 bits. */
INLINE vec expand_line(grid own, const char *from, int k) {
    return (vec)((words)load_codes(INT4, from, k) * own.step + (own.lowest[k / HALF_GROUP] + 128) * 0x101);
}

/* Writes a panel's group as the eight lines of its 8-bit codes. */
INLINE void expand_group(char *to, const char *from, const uint16_t *grids) {
    EACH_VEC(v) {
        const grid own = load_grid(grids + v * LANES);
        UNROLLED for (int k = 0; k < GROUP; k += 4)
            store(to + k / 4 * LINE_BYTES + v * sizeof(vec), expand_line(own, from + v * sizeof(vec), k));
    }
}
