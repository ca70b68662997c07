/* AVX-512 in software, for a build that is given none of its compiler flags. */
#include <immintrin.h>
#include <math.h>

#define SIMDE_NO_INLINE /* which builds much sooner */
#include <simde/x86/avx2.h>
#define SIMDE_X86_AVX512F_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512BW_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512DQ_ENABLE_NATIVE_ALIASES
#define SIMDE_X86_AVX512VNNI_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* The rest follows Intel's manual. SIMDe 0.7 lacks it, or keeps the subnormals of dpbf16. */
typedef unsigned short halves16 __attribute__((vector_size(32)));
typedef unsigned char bytes16_in __attribute__((vector_size(16)));
#define EACH_LANE for (int i = 0; i < 16; i++)

static inline __m512i emulated_cvtepu8_epi32(__m128i x) {
  return (__m512i) __builtin_convertvector((bytes16_in)x, __v16si);
}

static inline __m512i emulated_cvtepu16_epi32(__m256i x) {
  return (__m512i) __builtin_convertvector((halves16)x, __v16si);
}

static inline __m512 emulated_cvtph_ps(__m256i x) {
  __m512 y = {0};
  EACH_LANE y[i] = _cvtsh_ss(((halves16)x)[i]);
  return y;
}

static inline __m256i emulated_cvtps_ph(__m512 x) {
  halves16 y = {0};
  EACH_LANE y[i] = _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
  return (__m256i)y;
}

static inline __m512 emulated_mask_loadu_ps(__m512 rest, __mmask16 bits, const void *from) {
  EACH_LANE if (bits >> i & 1) rest[i] = ((const float *)from)[i];
  return rest;
}

static inline void emulated_mask_storeu_ps(void *to, __mmask16 bits, __m512 x) {
  EACH_LANE if (bits >> i & 1)((float *)to)[i] = x[i];
}

static inline float emulated_reduce(__m512 x, int adds) {
  for (int half = 8; half > 0; half /= 2) {
    for (int i = 0; i < half; i++) {
      x[i] = adds ? x[i] + x[i + half] : x[i] > x[i + half] ? x[i] : x[i + half];
    }
  }
  return x[0];
}

static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static inline __m512 emulated_dpbf16_ps(__m512 sum, __v16su x, __v16su y) {
  __m512 a[] = {(__m512)(x >> 16 << 16), (__m512)(x << 16)};
  __m512 b[] = {(__m512)(y >> 16 << 16), (__m512)(y << 16)};
  for (int term = 0; term < 2; term++) {
    EACH_LANE sum[i] = flushed(fmaf(flushed(a[term][i]), flushed(b[term][i]), flushed(sum[i])));
  }
  return sum;
}

#undef _mm512_madd_epi16 /* whose alias is mistyped */
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_mask_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtepu8_epi32 emulated_cvtepu8_epi32
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(x, rounding) emulated_cvtps_ph(x)
#define _mm512_mask_loadu_ps emulated_mask_loadu_ps
#define _mm512_mask_storeu_ps emulated_mask_storeu_ps
#define _mm512_reduce_add_ps(x) emulated_reduce(x, 1)
#define _mm512_reduce_max_ps(x) emulated_reduce(x, 0)
#define _mm512_dpbf16_ps(sum, x, y) emulated_dpbf16_ps(sum, (__v16su)(x), (__v16su)(y))
