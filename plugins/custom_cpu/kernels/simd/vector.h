/* Vectors of floats in the compiler's own vector types. Operators work on them lane by lane, and
 * the few functions that operators cannot express well have one form for each path. */
#ifndef KERNELS_SIMD_VECTOR_H
#define KERNELS_SIMD_VECTOR_H

#include <stdint.h>

#if defined(__AVX2__)
#include <immintrin.h>
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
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

/* choose(m, a, b)          a where m holds, else b
 * at_least, at_most        clamp x, and keep it if it is NaN
 * first_lanes              a mask that holds in the first `count` lanes
 * load_first, store_first  touch only the first `count` floats; other lanes come from `rest`
 * load_quads               four floats from every fourth row, one group for each four lanes
 * zip_low, zip_high        interleave halves of each group of four lanes */
#if defined(__AVX2__)

ALWAYS_INLINE floats choose(mask m, floats a, floats b) {
  return _mm256_blendv_ps(b, a, (floats)m);
}
ALWAYS_INLINE floats at_least(floats x, floats low) { return _mm256_max_ps(low, x); }
ALWAYS_INLINE floats at_most(floats x, floats high) { return _mm256_min_ps(high, x); }

ALWAYS_INLINE mask first_lanes(int64_t count) {
  return (mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count;
}
ALWAYS_INLINE floats load_first(const float *from, int64_t count, floats rest) {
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

ALWAYS_INLINE mask first_lanes(int64_t count) { return (mask){0, 1, 2, 3} < (int32_t)count; }
ALWAYS_INLINE floats load_first(const float *from, int64_t count, floats rest) {
  for (int i = 0; i < LANES; i++) rest[i] = i < count ? from[i] : rest[i];
  return rest;
}
ALWAYS_INLINE void store_first(float *to, int64_t count, floats x) {
  for (int i = 0; i < LANES && i < count; i++) to[i] = x[i];
}

ALWAYS_INLINE floats load_quads(const char *from, int64_t pitch) {
  (void)pitch;
  return load(from);
}
ALWAYS_INLINE floats zip_low(floats a, floats b) { return (floats){a[0], b[0], a[1], b[1]}; }
ALWAYS_INLINE floats zip_high(floats a, floats b) { return (floats){a[2], b[2], a[3], b[3]}; }

ALWAYS_INLINE float sum_of_lanes(floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
ALWAYS_INLINE float largest_lane(floats x) {
  x = at_least(x, (floats){x[2], x[3], x[0], x[1]});
  return x[0] > x[1] ? x[0] : x[1];
}

#endif

#endif
