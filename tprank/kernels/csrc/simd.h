/* `vec`: one register of floats. Operators come from the compiler's vector types; this file adds the few things that
   they lack, and only it, dot.h and amx.h know an instruction set. Loads and stores need no alignment. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define LOOP _Pragma("GCC unroll 1") /* for the compiler to vectorise, which it does badly once a loop is unrolled */
#define ROUNDER 0x1.8p23f            /* adding it leaves the nearest integer in the low bits */

/* The compiler must have this vector in a register here. */
#if defined(__x86_64__)
#define COMPUTE_NOW(value) __asm__ volatile("" : "+v"(value))
#elif defined(__aarch64__)
#define COMPUTE_NOW(value) __asm__ volatile("" : "+w"(value))
#else
#define COMPUTE_NOW(value) (void)0
#endif

/* TILE_REGISTERS: the vector registers, less two for widening a weight. */
#if defined(SET_AVX512BF16)
#include <immintrin.h>
#define SET_AVX512 1
#define SET_AVX512VNNI 1
#define SET avx512bf16_set
#define SET_NAME "avx512bf16"
enum { LANES = 16, TILE_REGISTERS = 30 };
#elif defined(SET_AVX512VNNI)
#include <immintrin.h>
#define SET_AVX512 1
#define SET avx512vnni_set
#define SET_NAME "avx512vnni"
enum { LANES = 16, TILE_REGISTERS = 30 };
#elif defined(SET_AVX512)
#include <immintrin.h>
#define SET avx512_set
#define SET_NAME "avx512"
enum { LANES = 16, TILE_REGISTERS = 30 };
#elif defined(SET_AVXVNNI)
#include <immintrin.h>
#define SET_AVX2 1
#define SET avxvnni_set
#define SET_NAME "avxvnni"
enum { LANES = 8, TILE_REGISTERS = 14 };
#elif defined(SET_AVX2)
#include <immintrin.h>
#define SET avx2_set
#define SET_NAME "avx2"
enum { LANES = 8, TILE_REGISTERS = 14 };
#elif defined(SET_NEONI8MM)
#include <arm_neon.h>
#define SET_NEON 1
#define SET_NEONDOT 1
#define SET neoni8mm_set
#define SET_NAME "neoni8mm"
enum { LANES = 4, TILE_REGISTERS = 30 };
#elif defined(SET_NEONDOT)
#include <arm_neon.h>
#define SET_NEON 1
#define SET neondot_set
#define SET_NAME "neondot"
enum { LANES = 4, TILE_REGISTERS = 30 };
#elif defined(SET_NEON)
#include <arm_neon.h>
#define SET neon_set
#define SET_NAME "neon"
enum { LANES = 4, TILE_REGISTERS = 30 };
#else
#define SET portable_set
#define SET_NAME "portable"
enum { LANES = 4, TILE_REGISTERS = 14 };
#endif

enum { PANEL_VECS = PANEL / LANES };

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE halves load_halves(const void *from) {
    halves value;
    memcpy(&value, from, sizeof value);
    return value;
}

/* Into the second-level cache: asked for the first, Zen 4 reads a quarter less. */
INLINE void fetch(const void *from) { __builtin_prefetch(from, 0, 2); }

INLINE void store(void *to, vec value) { memcpy(to, &value, sizeof value); }

/* `condition` is a comparison of vectors. */
#define where(condition, yes, no) blend((bits)(condition), yes, no)
INLINE vec blend(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }
INLINE vec absolute(vec x) { return (vec)((bits)x & 0x7fffffff); }

/* Beside a NaN `smaller` and `larger` give b, as x86's instructions do. */
#if defined(SET_AVX512)
INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE bool any_above(vec x, float bound) { return _mm512_cmp_ps_mask(x, splat(bound), _CMP_GT_OQ); }
#elif defined(SET_AVX2)
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE bool any_above(vec x, float bound) { return _mm256_movemask_ps((vec)(x > bound)); }
#else
INLINE vec smaller(vec a, vec b) { return where(a < b, a, b); }
INLINE vec larger(vec a, vec b) { return where(a > b, a, b); }
INLINE bool any_above(vec x, float bound) { return (x[0] > bound) | (x[1] > bound) | (x[2] > bound) | (x[3] > bound); }
#endif

#if defined(SET_AVX512)

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec load_float16(const void *from) { return _mm512_cvtph_ps((__m256i)load_halves(from)); }
INLINE halves to_float16(vec x) { return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE vec load_bfloat16(const void *from) {
    return (vec)((bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

#elif defined(SET_AVX2)

INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec load_float16(const void *from) { return _mm256_cvtph_ps((__m128i)load_halves(from)); }
INLINE halves to_float16(vec x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

/* The load unit does the broadcast, so this costs one vector operation where extend-and-shift costs two. */
INLINE vec load_bfloat16(const void *from) {
    const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                             -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)), spread);
}

#elif defined(SET_NEON)

INLINE vec multiply_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE halves to_float16(vec x) { return (halves)vreinterpret_u16_f16(vcvt_f16_f32(x)); }
INLINE vec load_bfloat16(const void *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }

#else

/* Rounded twice: a fused one is a slow library call on a processor that lacks it. */
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec load_bfloat16(const void *from) { return (vec)(__builtin_convertvector(load_halves(from), bits) << 16); }

/* No subnormal float is used on the way, since the float mode may flush those. */
INLINE vec load_float16(const void *from) {
    bits half = __builtin_convertvector(load_halves(from), bits), moved = (half & 0x7fff) << 13;
    vec size = where((half & 0x7c00) == 0x7c00, (vec)(moved | 0x7f800000), (vec)(moved + (112 << 23)));
    size = where((half & 0x7c00) == 0, (vec)(moved + (113 << 23)) - 0x1p-14f, size);
    return (vec)((bits)size | (half & 0x8000) << 16);
}

/* For NaN and values in float16's range. Adding 0.5 rounds a subnormal to its multiple of 2^-24. */
INLINE halves to_float16(vec x) {
    vec size = absolute(x);
    bits normal = ((bits)size - (112u << 23) + 0xfff + ((bits)size >> 13 & 1)) >> 13;
    bits half = (bits)where(size < 0x1p-14f, (vec)((bits)(size + 0.5f) & 0x7ff), (vec)normal);
    half |= (bits)(x != x) & 0x7e00;
    return __builtin_convertvector((half & 0x7fff) | ((bits)x >> 16 & 0x8000), halves);
}

#endif

INLINE vec odd_of(vec pairs) { return (vec)((bits)pairs & 0xffff0000); }
INLINE vec even_of(vec pairs) { return (vec)((bits)pairs << 16); }

INLINE vec nearest_bfloat16(vec x) {
    return odd_of(where(x == x, (vec)((bits)x + 0x7fff + ((bits)x >> 16 & 1)), splat(NAN)));
}

INLINE halves to_bfloat16(vec x) { return __builtin_convertvector((bits)nearest_bfloat16(x) >> 16, halves); }

/* The instruction that multiplies pairs of bfloat16 is two fused multiply-adds, the odd one first, with subnormals
   taken as zero. Sets that lack it do just that, in the float mode FLUSH_SUBNORMALS. */
#if defined(SET_AVX512BF16)
enum { DOTS_PAIRS = true };
INLINE vec dot_pairs(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

/* PAIRS of two lines of bfloat16. */
INLINE vec load_as_pairs(const void *even, const void *odd) {
    const bits order = (bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (32 << 16);
    const __m512i low = _mm512_castsi256_si512(_mm256_loadu_si256(even));
    return (vec)_mm512_permutex2var_epi16(low, (__m512i)order, _mm512_castsi256_si512(_mm256_loadu_si256(odd)));
}

/* Rounds factors i..i + LANES of a row, which are not subnormal, to bfloat16. They stay floats unless the set
   DOTS_PAIRS. */
INLINE void store_factors(float *row, ptrdiff_t i, vec x) {
    _mm256_storeu_si256((__m256i *)(row + i / 2), (__m256i)_mm512_cvtneps_pbh(x));
}
#else
enum { DOTS_PAIRS = false };
INLINE vec dot_pairs(vec a, vec b, vec c) {
    return multiply_add(even_of(a), even_of(b), multiply_add(odd_of(a), odd_of(b), c));
}
INLINE vec load_as_pairs(const void *even, const void *odd) {
    return (vec)((bits)load_bfloat16(odd) | (bits)load_bfloat16(even) >> 16);
}
INLINE void store_factors(float *row, ptrdiff_t i, vec x) { store(row + i, nearest_bfloat16(x)); }
#endif

#if defined(__x86_64__)
INLINE uint32_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(uint32_t mode) { __builtin_ia32_ldmxcsr(mode); }
enum { FLUSH_SUBNORMALS = 1 << 15 | 1 << 6 };
#elif defined(__aarch64__)
INLINE uint32_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
INLINE void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
enum { FLUSH_SUBNORMALS = 1 << 24 };
#else
INLINE uint32_t float_mode(void) { return 0; }
INLINE void set_float_mode(uint32_t mode) { (void)mode; }
enum { FLUSH_SUBNORMALS = 0 };
#endif

/* Moved into place, E4M3's bits are a float16 of its value over FLOAT8_FACTOR, for subnormals too. */
enum { FLOAT8_FACTOR = 256 };
INLINE vec load_half_of_pairs(dtype type, bool odd, const void *from) {
    if (type == PAIRS) return odd ? odd_of(load(from)) : even_of(load(from));
    typedef int16_t signed_halves __attribute__((vector_size(sizeof(halves))));
    const halves codes = load_halves(from), moved = (halves)((signed_halves)(odd ? codes : codes << 8) >> 1) & 0xbf80;
    return load_float16(&moved);
}

/* FLOAT8_PAIRS as PAIRS, over FLOAT8_FACTOR. Only a set that DOTS_PAIRS uses it. */
#if defined(SET_AVX512BF16)
INLINE vec load_float8_pairs(const void *from) {
    /* Indexed by a code's low five bits, of which a subnormal has three. */
    const words subnormals = {0, 0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840, 0x3860};
    const words codes = (words)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
    const __mmask32 is_subnormal = _mm512_testn_epi16_mask((__m512i)codes, _mm512_set1_epi16(0x78));
    const __m512i normal = (__m512i)(((codes & 0x7f) << 4) + (112 << 7));
    const words size = (words)_mm512_mask_permutexvar_epi16(normal, is_subnormal, (__m512i)codes, (__m512i)subnormals);
    return (vec)(size | (codes & 0x8000));
}
#else
INLINE vec load_float8_pairs(const void *from) {
    const vec odd = load_half_of_pairs(FLOAT8_PAIRS, true, from), even = load_half_of_pairs(FLOAT8_PAIRS, false, from);
    return (vec)((bits)odd | (bits)even >> 16);
}
#endif

/* The lanes of a and b in turn: their first halves in `low`, and their second in `high`. */
INLINE void interleave(vec *low, vec *high, vec a, vec b) {
#if defined(SET_AVX512)
    const bits order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = _mm512_permutex2var_ps(a, (__m512i)order, b), *high = _mm512_permutex2var_ps(a, (__m512i)(order + 8), b);
#elif defined(SET_AVX2)
    const vec early = _mm256_unpacklo_ps(a, b), late = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(early, late, 0x20), *high = _mm256_permute2f128_ps(early, late, 0x31);
#else
    *low = (vec){a[0], b[0], a[1], b[1]}, *high = (vec){a[2], b[2], a[3], b[3]};
#endif
}

/* Lane i gets lane i ^ distance. */
INLINE vec swap_lanes(vec x, int distance) {
#define FOUR(i) x[(i) ^ distance], x[((i) + 1) ^ distance], x[((i) + 2) ^ distance], x[((i) + 3) ^ distance]
#if defined(SET_AVX512)
    return (vec){FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#elif defined(SET_AVX2)
    return (vec){FOUR(0), FOUR(4)};
#else
    return (vec){FOUR(0)};
#endif
}

/* None may be NaN. */
INLINE float largest_lane(vec x) {
    UNROLLED for (int step = 1; step < LANES; step *= 2) {
        vec low, high;
        interleave(&low, &high, x, x), x = larger(low, high);
    }
    return x[0];
}

INLINE vec lane_numbers(void) {
    vec numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE void transpose(vec square[LANES]) {
    UNROLLED for (int step = 1; step < LANES; step *= 2) {
        vec next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++)
            interleave(&next[2 * i], &next[2 * i + 1], square[i], square[i + LANES / 2]);
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

/* LANES signed bytes. GCC would widen them one by one. */
INLINE vec load_int8(const void *from) {
#if defined(SET_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif defined(SET_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#else
    typedef int32_t words __attribute__((vector_size(sizeof(vec))));
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return __builtin_convertvector((words)((four + (bits){0}) << (bits){24, 16, 8, 0}) >> 24, vec);
#endif
}

INLINE vec load_as(dtype type, const void *from) {
    if (type == SCALED_BYTES) return load_int8(from);
    return size_of(type) == 4 ? load(from) : type == FLOAT16 ? load_float16(from) : load_bfloat16(from);
}

/* A row's tail goes through the same arithmetic as its body: `count` floats, at most LANES, and then zeros. */
INLINE vec load_some(const float *from, ptrdiff_t count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

INLINE void store_some(float *to, vec value, ptrdiff_t count) {
    if (__builtin_expect(count >= LANES, true)) return store(to, value);
    float lanes[LANES];
    store(lanes, value);
    memcpy(to, lanes, count * sizeof(float));
}

/* PANEL running sums. Every set adds term i to lane i % PANEL and then the lanes in order, so all round alike. */
typedef struct {
    vec parts[PANEL_VECS];
} panel_sums;

#define EACH_VEC(v) UNROLLED for (int v = 0; v < PANEL_VECS; v++)

INLINE float sum_lanes(const panel_sums *sums) {
    float sum = 0;
    EACH_VEC(v) UNROLLED for (int lane = 0; lane < LANES; lane++) sum += sums->parts[v][lane];
    return sum;
}
