/* For checked.sh: the AVX-512 intrinsics as SIMDe's portable code, and those that it lacks from two AVX2 halves. */
#include <immintrin.h>

#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VNNI_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define JOINED(type, half, low, high) ((union { half halves[2]; type whole; }){{low, high}}).whole
#define HALF(type, half, value, index) ((union { type whole; half halves[2]; }){value}).halves[index]
#define WIDENED(type, half, convert, x)                                                                                \
    JOINED(type, half, convert(HALF(__m256i, __m128i, x, 0)), convert(HALF(__m256i, __m128i, x, 1)))

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#undef _mm512_madd_epi16 /* SIMDe 0.7.4 gives this alias the wrong arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_cvtph_ps(x) WIDENED(__m512, __m256, _mm256_cvtph_ps, x)
#define _mm512_cvtepu16_epi32(x) WIDENED(__m512i, __m256i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtepu8_epi32(x)                                                                                        \
    JOINED(__m512i, __m256i, _mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtps_ph(x, mode)                                                                                       \
    JOINED(__m256i, __m128i, _mm256_cvtps_ph(HALF(__m512, __m256, x, 0), mode),                                        \
           _mm256_cvtps_ph(HALF(__m512, __m256, x, 1), mode))
