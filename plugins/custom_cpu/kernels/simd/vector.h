/* Vectors of floats in the compiler's own vector types. Operators work on them lane by lane, and
 * the few functions that operators cannot express well have one form for each path. */
#pragma once

#include <stdint.h>
#include <string.h>

/* The build sets VECTOR_BYTES: 64 for AVX-512, 32 for AVX2, and 16 for any CPU. */
#if VECTOR_BYTES > 16
#include <immintrin.h>
#endif

#define LANES (VECTOR_BYTES / 4)
#define ALWAYS_INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t mask __attribute__((vector_size(VECTOR_BYTES))); /* what a comparison gives */
typedef float unaligned_floats __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

ALWAYS_INLINE floats load(const void *from) { return *(const unaligned_floats *)from; }
ALWAYS_INLINE void store(void *to, floats x) { *(unaligned_floats *)to = x; }
ALWAYS_INLINE floats splat(float x) { return x - (floats){0}; }

/* Four bytes in every lane. */
ALWAYS_INLINE words repeat_word(const char *from) {
  uint32_t word;
  memcpy(&word, from, sizeof word);
  return word + (words){0};
}

/* Hides a vector's history from the optimiser, at no cost. The loops that keep their sums in
 * registers need it: compilers otherwise reorder an unrolled loop, and run out of registers. */
#if VECTOR_BYTES == 64 ? defined(__AVX512F__) : defined(__SSE2__)
#define PIN(vector) __asm__ volatile("" : "+v"(vector))
#else
#define PIN(vector) (void)0
#endif

/* Keeps a product from being fused with the sum that follows it. */
#if VECTOR_BYTES == 64 ? defined(__AVX512F__) : defined(__SSE2__)
#define KEEP_ROUNDING(vector) __asm__("" : "+v"(vector))
#else
#define KEEP_ROUNDING(vector) __asm__("" : "+m"(vector))
#endif

/* sum + x * y, in the register that holds the sum. Left to themselves, compilers mix the steps of
 * several terms and move the sums about, or run out of registers and keep one in memory. */
#if VECTOR_BYTES == 64 ? defined(__AVX512F__) : VECTOR_BYTES == 32
#define ADD_PRODUCT_WITH(instruction, sum, x, y) \
  __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y))
#endif

/* choose(m, a, b)          a where m holds, else b
 * at_least, at_most        clamp x, and keep it if it is NaN
 * first_lanes              a mask that holds in the first `count` lanes
 * load_first, store_first  touch only the first `count` floats; other lanes come from `rest`
 * load_indexed             from[index] in each lane, for indices below `count`
 * load_quads               four floats from every fourth row, one group for each four lanes
 * zip_low, zip_high        interleave halves of each group of four lanes */
#if VECTOR_BYTES == 64

ALWAYS_INLINE floats choose(mask m, floats a, floats b) {
  return (floats)((m & (mask)a) | (~m & (mask)b)); /* one instruction */
}
ALWAYS_INLINE floats at_least(floats x, floats low) { return _mm512_max_ps(low, x); }
ALWAYS_INLINE floats at_most(floats x, floats high) { return _mm512_min_ps(high, x); }
ALWAYS_INLINE floats square_root(floats x) { return _mm512_sqrt_ps(x); }

ALWAYS_INLINE mask first_lanes(int64_t count) {
  return (mask){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} < (int32_t)count;
}
ALWAYS_INLINE __mmask16 first_bits(int64_t count) {
  return (__mmask16)(count < LANES ? (1u << count) - 1 : 0xffff);
}
ALWAYS_INLINE floats load_first(const void *from, int64_t count, floats rest) {
  return _mm512_mask_loadu_ps(rest, first_bits(count), from);
}
ALWAYS_INLINE void store_first(float *to, int64_t count, floats x) {
  _mm512_mask_storeu_ps(to, first_bits(count), x);
}
ALWAYS_INLINE floats load_indexed(const float *from, int64_t count, mask index) {
  return _mm512_permutexvar_ps((__m512i)index, load_first(from, count, splat(0)));
}

ALWAYS_INLINE floats load_quads(const char *from, int64_t pitch) {
  __m512 all = _mm512_castps128_ps512(_mm_loadu_ps((const float *)from));
  all = _mm512_insertf32x4(all, _mm_loadu_ps((const float *)(from + 4 * pitch)), 1);
  all = _mm512_insertf32x4(all, _mm_loadu_ps((const float *)(from + 8 * pitch)), 2);
  return _mm512_insertf32x4(all, _mm_loadu_ps((const float *)(from + 12 * pitch)), 3);
}
ALWAYS_INLINE floats zip_low(floats a, floats b) { return _mm512_unpacklo_ps(a, b); }
ALWAYS_INLINE floats zip_high(floats a, floats b) { return _mm512_unpackhi_ps(a, b); }

ALWAYS_INLINE float sum_of_lanes(floats x) { return _mm512_reduce_add_ps(x); }
ALWAYS_INLINE float largest_lane(floats x) { return _mm512_reduce_max_ps(x); }

#elif VECTOR_BYTES == 32

ALWAYS_INLINE floats choose(mask m, floats a, floats b) {
  return _mm256_blendv_ps(b, a, (floats)m);
}
ALWAYS_INLINE floats at_least(floats x, floats low) { return _mm256_max_ps(low, x); }
ALWAYS_INLINE floats at_most(floats x, floats high) { return _mm256_min_ps(high, x); }
ALWAYS_INLINE floats square_root(floats x) { return _mm256_sqrt_ps(x); }

ALWAYS_INLINE mask first_lanes(int64_t count) {
  return (mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count;
}
ALWAYS_INLINE floats load_first(const void *from, int64_t count, floats rest) {
  return choose(first_lanes(count), _mm256_maskload_ps(from, (__m256i)first_lanes(count)), rest);
}
ALWAYS_INLINE void store_first(float *to, int64_t count, floats x) {
  /* A masked store takes dozens of cycles on AMD's CPUs, and cannot be forwarded to a load. */
  if (count >= LANES) {
    store(to, x);
    return;
  }
  __m128 part = _mm256_castps256_ps128(x);
  if (count & 4) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps(x, 1), to += 4;
  if (count & 2) to[0] = part[0], to[1] = part[1], part = _mm_movehl_ps(part, part), to += 2;
  if (count & 1) to[0] = part[0];
}
ALWAYS_INLINE floats load_indexed(const float *from, int64_t count, mask index) {
  floats all = _mm256_maskload_ps(from, (__m256i)first_lanes(count));
  return _mm256_permutevar8x32_ps(all, (__m256i)index);
}

ALWAYS_INLINE floats load_quads(const char *from, int64_t pitch) {
  return _mm256_loadu2_m128((const float *)(from + 4 * pitch), (const float *)from);
}
ALWAYS_INLINE floats zip_low(floats a, floats b) { return _mm256_unpacklo_ps(a, b); }
ALWAYS_INLINE floats zip_high(floats a, floats b) { return _mm256_unpackhi_ps(a, b); }

ALWAYS_INLINE float sum_of_lanes(floats x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}
ALWAYS_INLINE float largest_lane(floats x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return half[0] > half[1] ? half[0] : half[1];
}

#else

ALWAYS_INLINE floats choose(mask m, floats a, floats b) {
  return (floats)((m & (mask)a) | (~m & (mask)b));
}
ALWAYS_INLINE floats at_least(floats x, floats low) { return choose(low > x, low, x); }
ALWAYS_INLINE floats at_most(floats x, floats high) { return choose(high < x, high, x); }
ALWAYS_INLINE floats square_root(floats x) {
  for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

ALWAYS_INLINE mask first_lanes(int64_t count) { return (mask){0, 1, 2, 3} < (int32_t)count; }
ALWAYS_INLINE floats load_first(const void *from, int64_t count, floats rest) {
  typedef float unaligned_float __attribute__((aligned(1)));
  for (int i = 0; i < LANES; i++)
    rest[i] = i < count ? ((const unaligned_float *)from)[i] : rest[i];
  return rest;
}
ALWAYS_INLINE void store_first(float *to, int64_t count, floats x) {
  for (int i = 0; i < LANES && i < count; i++) to[i] = x[i];
}
ALWAYS_INLINE floats load_indexed(const float *from, int64_t count, mask index) {
  if (count == 1) return splat(*from);
  return (floats){from[index[0]], from[index[1]], from[index[2]], from[index[3]]};
}

ALWAYS_INLINE floats load_quads(const char *from, int64_t pitch) { return load(from); }
ALWAYS_INLINE floats zip_low(floats a, floats b) { return (floats){a[0], b[0], a[1], b[1]}; }
ALWAYS_INLINE floats zip_high(floats a, floats b) { return (floats){a[2], b[2], a[3], b[3]}; }

ALWAYS_INLINE float sum_of_lanes(floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
ALWAYS_INLINE float largest_lane(floats x) {
  x = at_least(x, (floats){x[2], x[3], x[0], x[1]});
  return x[0] > x[1] ? x[0] : x[1];
}

#endif

/* Four floats from each of LANES rows. Lane j of columns[i] gets float i of row j. */
ALWAYS_INLINE void load_transposed(floats columns[4], const char *from, int64_t pitch) {
  floats a = load_quads(from, pitch), b = load_quads(from + pitch, pitch);
  floats c = load_quads(from + 2 * pitch, pitch), d = load_quads(from + 3 * pitch, pitch);
  floats ac_low = zip_low(a, c), ac_high = zip_high(a, c);
  floats bd_low = zip_low(b, d), bd_high = zip_high(b, d);
  columns[0] = zip_low(ac_low, bd_low);
  columns[1] = zip_high(ac_low, bd_low);
  columns[2] = zip_low(ac_high, bd_high);
  columns[3] = zip_high(ac_high, bd_high);
}

typedef float four_floats __attribute__((vector_size(16), aligned(1)));

/* sum_of_lanes of four vectors, in half the time. */
ALWAYS_INLINE four_floats sums_of_lanes(const floats x[4]) {
  floats even = zip_low(x[0], x[2]) + zip_high(x[0], x[2]);
  floats odd = zip_low(x[1], x[3]) + zip_high(x[1], x[3]);
  floats quads = zip_low(even, odd) + zip_high(even, odd);
  four_floats sums = {quads[0], quads[1], quads[2], quads[3]};
#if VECTOR_BYTES == 64
  sums += _mm512_extractf32x4_ps(quads, 1);
  sums += _mm512_extractf32x4_ps(quads, 2) + _mm512_extractf32x4_ps(quads, 3);
#elif VECTOR_BYTES == 32
  sums += _mm256_extractf128_ps(quads, 1);
#endif
  return sums;
}
