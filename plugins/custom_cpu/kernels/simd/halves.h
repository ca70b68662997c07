/* Vectors of floats that are stored in a half type. The portable path has none for float16. */
#pragma once

#include "kernels/simd/vector.h"

#if VECTOR_BYTES == 64

ALWAYS_INLINE floats load_bfloat16(const void *from) {
  return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
ALWAYS_INLINE floats load_float16(const void *from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}
ALWAYS_INLINE void store_float16(void *to, floats x) {
  _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif VECTOR_BYTES == 32

ALWAYS_INLINE floats load_bfloat16(const void *from) {
  return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}
ALWAYS_INLINE floats load_float16(const void *from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(from));
}
ALWAYS_INLINE void store_float16(void *to, floats x) {
  _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

ALWAYS_INLINE floats load_bfloat16(const void *from) {
  typedef uint16_t four_halves __attribute__((vector_size(8), aligned(1)));
  return (floats)(__builtin_convertvector(*(const four_halves *)from, words) << 16);
}

#endif
