/* Between floats and 8-bit integers. */
#include <math.h>

#include "kernels/simd/bytes.h"
#include "kernels/simd/functions.h"
#include "kernels/simd/internal.h"

#define GROUP (4 * LANES)

/* Rounds numbers of steps, which are within 2^22, to nearest even, and adds the zero point. */
ALWAYS_INLINE mask level_of(floats steps, words zero) {
  const floats shift = splat(ROUNDING_SHIFT);
  return (mask)((words)(steps + shift) + (zero - (words)shift));
}

/* ---- Quantising. An int8 is made as a uint8 with its top bit flipped. ---------------------- */

ALWAYS_INLINE mask quantized(floats x, floats scale, words zero) {
  const floats far = splat(256); /* which always saturates */
  floats steps = x / scale;
  return level_of(at_most(at_least((floats)((mask)steps & ~IS_NAN(steps)), -far), far), zero);
}

ALWAYS_INLINE void quantize_group(uint8_t *out, const float *x, const float *scales,
                                  const uint8_t *zeros, uint8_t flip) {
  mask levels[4];
  UNROLLED for (int i = 0; i < 4; i++) {
    words zero = widen_unsigned(zeros + i * LANES) ^ flip;
    levels[i] = quantized(load(x + i * LANES), load(scales + i * LANES), zero);
  }
  store_saturated(out, levels, flip);
}

ALWAYS_INLINE void quantize_each(uint8_t *out, const void *const in[], int64_t count,
                                 uint8_t flip) {
  const float *x = in[0], *scales = in[1];
  const uint8_t *zeros = in[2];
  int64_t i = 0;
  for (; i + GROUP <= count; i += GROUP)
    quantize_group(out + i, x + i, scales + i, zeros + i, flip);
  if (i == count) return;
  size_t left = (size_t)(count - i);
  float last_x[GROUP] = {0}, last_scales[GROUP] = {0};
  uint8_t last[GROUP] = {0};
  memcpy(last_x, x + i, left * sizeof *x);
  memcpy(last_scales, scales + i, left * sizeof *x);
  memcpy(last, zeros + i, left);
  quantize_group(last, last_x, last_scales, last, flip);
  memcpy(out + i, last, left);
}

/* Division is slow. The product with the reciprocal differs from the rounded quotient by less than
 * 2^-22 of its size, so below 256 both round alike unless they are this near to a tie. */
#define NEAR_TIE 0x1p-13f

/* False if the group needs division, as one with a NaN does. */
ALWAYS_INLINE bool multiply_group(mask levels[4], const floats x[4], floats reciprocal,
                                  words zero) {
  const floats shift = splat(ROUNDING_SHIFT), far = splat(256);
  words furthest = {0}; /* as bits, which grow with the size, up to NaN */
  UNROLLED for (int i = 0; i < 4; i++) {
    floats steps = at_most(at_least(x[i] * reciprocal, -far), far);
    furthest = larger_words(furthest, (words)magnitude(steps - ((steps + shift) - shift)));
    levels[i] = level_of(steps, zero);
  }
  return !any_lane((mask)furthest > (mask)splat(0.5f - NEAR_TIE));
}

/* One scale and zero point, in every lane. */
typedef struct {
  floats scale, reciprocal;
  words zero;
  bool multiplies;
  uint8_t flip;
} grid;

ALWAYS_INLINE grid grid_of(const void *scale_at, const void *zero_at, uint8_t flip) {
  float scale = *(const float *)scale_at;
  return (grid){.scale = splat(scale),
                .reciprocal = splat(1 / scale),
                .zero = (uint32_t)(*(const uint8_t *)zero_at ^ flip) + (words){0},
                .multiplies = fabsf(scale) > 0x1p-100f && fabsf(scale) < 0x1p100f,
                .flip = flip};
}

ALWAYS_INLINE void store_levels(uint8_t *out, const floats x[4], const grid *to) {
  mask levels[4];
  if (__builtin_expect(!to->multiplies || !multiply_group(levels, x, to->reciprocal, to->zero),
                       0)) {
    UNROLLED for (int i = 0; i < 4; i++) levels[i] = quantized(x[i], to->scale, to->zero);
  }
  store_saturated(out, levels, to->flip);
}

ALWAYS_INLINE void quantize_group_alike(uint8_t *out, const float *x, const grid *to) {
  store_levels(out, (floats[]){load(x), load(x + LANES), load(x + 2 * LANES), load(x + 3 * LANES)},
               to);
}

ALWAYS_INLINE void quantize_alike(uint8_t *out, const float *x, int64_t count, const grid to) {
  int64_t at = 0;
  for (; at + GROUP <= count; at += GROUP) quantize_group_alike(out + at, x + at, &to);
  if (at == count) return;
  float last_x[GROUP] = {0};
  uint8_t last[GROUP];
  memcpy(last_x, x + at, (size_t)(count - at) * sizeof *x);
  quantize_group_alike(last, last_x, &to);
  memcpy(out + at, last, (size_t)(count - at));
}

#define QUANTISE(name, flip)                                                         \
  static void name##_each(void *out, const void *const in[], int64_t count) {        \
    quantize_each(out, in, count, flip);                                             \
  }                                                                                  \
  static void name##_alike(void *out, const void *const in[], int64_t count) {       \
    quantize_alike(out, in[0], count, grid_of(in[1], in[2], flip));                  \
  }                                                                                  \
  static void name##_around_zero(void *out, const void *const in[], int64_t count) { \
    name##_alike(out, (const void *[]){in[0], in[1], &(uint8_t){0}}, count);         \
  }

QUANTISE(quantize_int8, 0x80)
QUANTISE(quantize_uint8, 0)

/* ---- Dequantising -------------------------------------------------------------------------- */

/* `flip` makes the bytes unsigned. */
ALWAYS_INLINE void dequantize_bytes(float *y, const uint8_t *x, int64_t count, float scale,
                                    uint8_t zero_point, uint8_t flip) {
  int32_t zero = zero_point ^ flip;
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + LANES <= count; i += LANES) {
    mask steps = (mask)(widen_unsigned(x + i) ^ flip) - zero;
    store(y + i, __builtin_convertvector(steps, floats) * scale);
  }
  for (; i < count; i++) y[i] = (float)((x[i] ^ flip) - zero) * scale;
}

#define DEQUANTISE_EACH(name, In)                                             \
  static void name##_each(void *out, const void *const in[], int64_t count) { \
    const In *x = in[0], *zeros = in[2];                                      \
    const float *scales = in[1];                                              \
    INDEPENDENT for (int64_t i = 0; i < count; i++) {                         \
      ((float *)out)[i] = (float)(x[i] - zeros[i]) * scales[i];               \
    }                                                                         \
  }

#define DEQUANTISE(name, In, flip)                                                             \
  DEQUANTISE_EACH(name, In)                                                                    \
  static void name##_alike(void *out, const void *const in[], int64_t count) {                 \
    dequantize_bytes(out, in[0], count, *(const float *)in[1], *(const uint8_t *)in[2], flip); \
  }                                                                                            \
  static void name##_around_zero(void *out, const void *const in[], int64_t count) {           \
    dequantize_bytes(out, in[0], count, *(const float *)in[1], 0, flip);                       \
  }

DEQUANTISE(dequantize_int8, int8_t, 0x80)
DEQUANTISE(dequantize_uint8, uint8_t, 0)
DEQUANTISE_EACH(dequantize_int32, int32_t)

static void dequantize_int32_around_zero(void *out, const void *const in[], int64_t count) {
  const int32_t *x = in[0];
  float scale = *(const float *)in[1];
  INDEPENDENT for (int64_t i = 0; i < count; i++)((float *)out)[i] = (float)x[i] * scale;
}

/* ---- Sums of two quantised tensors --------------------------------------------------------- */

ALWAYS_INLINE floats dequantized(const uint8_t *x, const grid *from) {
  mask steps = (mask)((widen_unsigned(x) ^ from->flip) - from->zero);
  floats value = __builtin_convertvector(steps, floats) * from->scale;
  KEEP_ROUNDING(value);
  return value;
}

ALWAYS_INLINE void sum_group(uint8_t *out, const uint8_t *a, const uint8_t *b, const grid grids[3],
                             bool rectifies) {
  floats sums[4];
  UNROLLED for (int i = 0; i < 4; i++) {
    sums[i] = dequantized(a + i * LANES, &grids[0]) + dequantized(b + i * LANES, &grids[1]);
    if (rectifies) sums[i] = at_least(sums[i], splat(0));
  }
  store_levels(out, sums, &grids[2]);
}

ALWAYS_INLINE void sum_quantized(uint8_t *out, const void *const in[], int64_t count, uint8_t flip,
                                 bool rectifies) {
  const uint8_t *a = in[0], *b = in[3];
  const grid grids[] = {grid_of(in[1], in[2], flip), grid_of(in[4], in[5], flip),
                        grid_of(in[6], in[7], flip)};
  int64_t at = 0;
  for (; at + GROUP <= count; at += GROUP) sum_group(out + at, a + at, b + at, grids, rectifies);
  if (at == count) return;
  uint8_t last[2][GROUP] = {{0}};
  memcpy(last[0], a + at, (size_t)(count - at));
  memcpy(last[1], b + at, (size_t)(count - at));
  sum_group(last[0], last[0], last[1], grids, rectifies);
  memcpy(out + at, last[0], (size_t)(count - at));
}

#define SUM(name, flip, rectifies)                                     \
  static void name(void *out, const void *const in[], int64_t count) { \
    sum_quantized(out, in, count, flip, rectifies);                    \
  }

SUM(sum_int8, 0x80, false)
SUM(sum_uint8, 0, false)
SUM(rectified_sum_int8, 0x80, true)
SUM(rectified_sum_uint8, 0, true)

/* ---- Ranges -------------------------------------------------------------------------------- */

#define CHAINS 4 /* of comparisons at once, which hides their latency */

static void extend_range(value_range *range, const float *x, int64_t count) {
  floats lows[CHAINS], highs[CHAINS];
  mask unordered = {0};
  for (int j = 0; j < CHAINS; j++) lows[j] = splat(range->low), highs[j] = splat(range->high);
  int64_t i = 0;
  for (; i + CHAINS * LANES <= count; i += CHAINS * LANES) {
    UNROLLED for (int j = 0; j < CHAINS; j++) {
      floats next = load(x + i + j * LANES);
      lows[j] = at_most(lows[j], next);
      highs[j] = at_least(highs[j], next);
      unordered |= IS_NAN(next);
    }
  }
  for (; i < count; i += LANES) {
    floats next = load_first(x + i, count - i, highs[0]);
    lows[0] = at_most(lows[0], next);
    highs[0] = at_least(highs[0], next);
    unordered |= IS_NAN(next);
  }
  for (int j = 1; j < CHAINS; j++) {
    lows[0] = at_most(lows[0], lows[j]);
    highs[0] = at_least(highs[0], highs[j]);
  }
  range->low = -largest_lane(-lows[0]);
  range->high = largest_lane(highs[0]);
  range->has_nan |= any_lane(unordered);
}

/* ---- The sums of a product ----------------------------------------------------------------- */

ALWAYS_INLINE floats scaled(const scaled_sums *s, const uint32_t *sums, int64_t column) {
  floats exact = __builtin_convertvector((mask)load(sums + column), floats);
  return exact * load(s->scales + column) + load(s->bias + column);
}

static void rescale(const tile *out, const scaled_sums *values, const tile *addend) {
  const scaled_sums s = *values; /* a copy, which no store can change */
  for (int64_t row = 0; row < s.rows; row++) {
    const uint32_t *sums = s.sums + row * INTEGER_BLOCK_COLUMNS;
    float *y = (float *)(out->data + row * out->row_stride);
    const float *more = addend ? (const float *)(addend->data + row * addend->row_stride) : NULL;
    int64_t i = 0;
    for (; i + LANES <= s.columns; i += LANES) {
      store(y + i, more ? scaled(&s, sums, i) + load(more + i) : scaled(&s, sums, i));
    }
    if (i == s.columns) continue;
    floats last = scaled(&s, sums, i);
    if (more) last += load_first(more + i, s.columns - i, splat(0));
    store_first(y + i, s.columns - i, last);
  }
}

static void requantize(const tile *out, const scaled_sums *values, byte_rounding rounding) {
  const scaled_sums s = *values;
  const tile to = *out;
  const floats low = splat((float)rounding.lowest), high = splat(256);
  const words zero = (uint32_t)rounding.zero + (words){0};
  for (int64_t column = 0; column < s.columns; column += GROUP) {
    floats scales[4], bias[4];
    UNROLLED for (int i = 0; i < 4; i++) {
      scales[i] = load(s.scales + column + i * LANES);
      bias[i] = load(s.bias + column + i * LANES);
    }
    for (int64_t row = 0; row < s.rows; row++) {
      mask levels[4];
      UNROLLED for (int i = 0; i < 4; i++) {
        mask sums = (mask)load(s.sums + row * INTEGER_BLOCK_COLUMNS + column + i * LANES);
        floats steps = __builtin_convertvector(sums, floats) * scales[i] + bias[i];
        levels[i] = level_of(at_most(at_least(steps, low), high), zero);
      }
      uint8_t *bytes = (uint8_t *)to.data + row * to.row_stride + column, last[GROUP];
      bool is_whole = column + GROUP <= s.columns;
      store_saturated(is_whole ? bytes : last, levels, rounding.flip);
      if (!is_whole) memcpy(bytes, last, (size_t)(s.columns - column));
    }
  }
}

#define SCALINGS(name)                  \
  {[FOR_EACH_ELEMENT] = name##_each,    \
   [ONE_SCALE_AND_ZERO] = name##_alike, \
   [ONE_SCALE] = name##_around_zero}

const quantizing_routines SIMD(quantizing) = {
    .quantize = {[TYPE_INT8] = SCALINGS(quantize_int8), [TYPE_UINT8] = SCALINGS(quantize_uint8)},
    .dequantize = {[TYPE_INT8] = SCALINGS(dequantize_int8),
                   [TYPE_UINT8] = SCALINGS(dequantize_uint8),
                   [TYPE_INT32] = {[FOR_EACH_ELEMENT] = dequantize_int32_each,
                                   [ONE_SCALE] = dequantize_int32_around_zero}},
    .sum = {[TYPE_INT8] = {sum_int8, rectified_sum_int8},
            [TYPE_UINT8] = {sum_uint8, rectified_sum_uint8}},
    .extend_range = extend_range,
    .rescale = rescale,
    .requantize = requantize};
