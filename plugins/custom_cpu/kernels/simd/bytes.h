/* Small integers in vectors of words.
 *
 * widen_unsigned   LANES bytes, one to a lane
 * store_saturated  four vectors of int32, clamped to 0..255, as bytes with `flip` applied
 * add_pairs        in each lane, the dot product of two pairs of int16 */
#ifndef KERNELS_SIMD_BYTES_H
#define KERNELS_SIMD_BYTES_H

#include <string.h>

#include "kernels/simd/vector.h"

ALWAYS_INLINE words load_words(const void *from) { return (words)load(from); }
ALWAYS_INLINE void store_words(void *to, words x) { store(to, (floats)x); }

#if defined(__AVX2__)

ALWAYS_INLINE words widen_unsigned(const uint8_t *from) {
  return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}
ALWAYS_INLINE void store_saturated(uint8_t *to, const mask x[4], uint8_t flip) {
  __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                      _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  store_words(to, (words)bytes ^ flip * 0x01010101u);
}
ALWAYS_INLINE words add_pairs(words a, words b) {
  return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#elif defined(__SSE2__)
#include <emmintrin.h>

ALWAYS_INLINE words widen_unsigned(const uint8_t *from) {
  int32_t four;
  memcpy(&four, from, sizeof four);
  __m128i zero = _mm_setzero_si128();
  return (words)_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(four), zero), zero);
}
ALWAYS_INLINE void store_saturated(uint8_t *to, const mask x[4], uint8_t flip) {
  __m128i bytes = _mm_packus_epi16(_mm_packs_epi32((__m128i)x[0], (__m128i)x[1]),
                                   _mm_packs_epi32((__m128i)x[2], (__m128i)x[3]));
  store_words(to, (words)bytes ^ flip * 0x01010101u);
}
ALWAYS_INLINE words add_pairs(words a, words b) {
  return (words)_mm_madd_epi16((__m128i)a, (__m128i)b);
}

#else

ALWAYS_INLINE words widen_unsigned(const uint8_t *from) {
  return (words){from[0], from[1], from[2], from[3]};
}
ALWAYS_INLINE void store_saturated(uint8_t *to, const mask x[4], uint8_t flip) {
  int32_t levels[4 * LANES];
  memcpy(levels, x, sizeof levels);
  for (int i = 0; i < 4 * LANES; i++) {
    int32_t level = levels[i] > 0 ? levels[i] : 0;
    to[i] = (uint8_t)(level < UINT8_MAX ? level : UINT8_MAX) ^ flip;
  }
}
ALWAYS_INLINE words add_pairs(words a, words b) {
  mask low = ((mask)(a << 16) >> 16) * ((mask)(b << 16) >> 16);
  return (words)low + (words)(((mask)a >> 16) * ((mask)b >> 16));
}

#endif

#endif
