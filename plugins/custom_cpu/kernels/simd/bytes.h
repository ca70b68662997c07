/* Small integers in vectors of words.
 *
 * widen_unsigned   LANES bytes, one to a lane
 * store_saturated  four vectors of int32, clamped to 0..255, as bytes with `flip` applied
 * any_lane         whether a mask holds anywhere
 * larger_words     the maximum of words that are below 2^31
 * add_pairs        in each lane, the dot product of two pairs of int16
 * add_byte_pairs   in each 16 bits, that of two uint8 and two int8, saturated; not on every path
 * add_quad         a sum, plus the dot product of four uint8 and four int8; only with VNNI */
#pragma once

#include <stdbool.h>

#include "kernels/simd/vector.h"

typedef uint16_t shorts __attribute__((vector_size(VECTOR_BYTES)));

ALWAYS_INLINE words load_words(const void *from) { return (words)load(from); }
ALWAYS_INLINE void store_words(void *to, words x) { store(to, (floats)x); }

#if VECTOR_BYTES == 64

ALWAYS_INLINE words widen_unsigned(const uint8_t *from) {
  return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}
ALWAYS_INLINE void store_saturated(uint8_t *to, const mask x[4], uint8_t flip) {
  const mask order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
                                      _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]));
  store_words(to, (words)_mm512_permutexvar_epi32((__m512i)order, bytes) ^ flip * 0x01010101u);
}
ALWAYS_INLINE bool any_lane(mask m) { return _mm512_movepi32_mask((__m512i)m) != 0; }
ALWAYS_INLINE words larger_words(words a, words b) {
  return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}
ALWAYS_INLINE words add_pairs(words a, words b) {
  return (words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}
ALWAYS_INLINE shorts add_byte_pairs(words a, words b) {
  return (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

#if defined(WITH_VNNI)
ALWAYS_INLINE words add_quad(words sum, words x, words y) {
#if defined(__AVX512VNNI__)
  ADD_PRODUCT_WITH("vpdpbusd", sum, x, y);
  return sum;
#else /* emulated */
  return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)y);
#endif
}
#endif

#elif VECTOR_BYTES == 32

ALWAYS_INLINE words widen_unsigned(const uint8_t *from) {
  return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}
ALWAYS_INLINE void store_saturated(uint8_t *to, const mask x[4], uint8_t flip) {
  __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                      _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  store_words(to, (words)bytes ^ flip * 0x01010101u);
}
ALWAYS_INLINE bool any_lane(mask m) { return _mm256_movemask_ps((floats)m) != 0; }
ALWAYS_INLINE words larger_words(words a, words b) {
  return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}
ALWAYS_INLINE words add_pairs(words a, words b) {
  return (words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}
ALWAYS_INLINE shorts add_byte_pairs(words a, words b) {
  return (shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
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

#if VECTOR_BYTES == 16
ALWAYS_INLINE bool any_lane(mask m) { return (m[0] | m[1] | m[2] | m[3]) != 0; }
ALWAYS_INLINE words larger_words(words a, words b) {
  return (words)choose((mask)a > (mask)b, (floats)a, (floats)b);
}
#endif
