/* Between floats and 8-bit integers. */
#include "kernels/simd/bytes.h"
#include "kernels/simd/functions.h"
#include "kernels/simd/internal.h"

#define GROUP (4 * LANES)

/* An int8 is made as a uint8 with its top bit flipped. */
ALWAYS_INLINE void quantise_group(uint8_t *out, const float *x, const float *scales,
                                  const uint8_t *zeros, uint8_t flip) {
  const floats shift = splat(ROUNDING_SHIFT), far = splat(256); /* which always saturates */
  mask levels[4];
  UNROLLED for (int i = 0; i < 4; i++) {
    floats steps = load(x + i * LANES) / load(scales + i * LANES);
    steps = at_most(at_least((floats)((mask)steps & ~IS_NAN(steps)), -far), far);
    words zero = widen_unsigned(zeros + i * LANES) ^ flip;
    levels[i] = (mask)((words)(steps + shift) - (words)shift + zero);
  }
  store_saturated(out, levels, flip);
}

ALWAYS_INLINE void quantise(uint8_t *out, const void *const in[], int64_t count, uint8_t flip) {
  const float *x = in[0], *scales = in[1];
  const uint8_t *zeros = in[2];
  int64_t i = 0;
  for (; i + GROUP <= count; i += GROUP)
    quantise_group(out + i, x + i, scales + i, zeros + i, flip);
  if (i == count) return;
  size_t left = (size_t)(count - i);
  float last_x[GROUP] = {0}, last_scales[GROUP] = {0};
  uint8_t last[GROUP] = {0};
  memcpy(last_x, x + i, left * sizeof *x);
  memcpy(last_scales, scales + i, left * sizeof *x);
  memcpy(last, zeros + i, left);
  quantise_group(last, last_x, last_scales, last, flip);
  memcpy(out + i, last, left);
}

static void quantise_int8(void *out, const void *const in[], int64_t count) {
  quantise(out, in, count, 0x80);
}

static void quantise_uint8(void *out, const void *const in[], int64_t count) {
  quantise(out, in, count, 0);
}

#define DEQUANTISE(name, In)                                           \
  static void name(void *out, const void *const in[], int64_t count) { \
    const In *x = in[0], *zeros = in[2];                               \
    const float *scales = in[1];                                       \
    INDEPENDENT for (int64_t i = 0; i < count; i++) {                  \
      ((float *)out)[i] = (float)(x[i] - zeros[i]) * scales[i];        \
    }                                                                  \
  }

DEQUANTISE(dequantise_int8, int8_t)
DEQUANTISE(dequantise_uint8, uint8_t)
DEQUANTISE(dequantise_int32, int32_t)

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
  range->has_nan |= sum_of_lanes(choose(unordered, splat(1), splat(0))) > 0;
}

static void rescale(const tile *out, const uint32_t *sums, const float *scales, const float *bias,
                    const tile *addend, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row++, sums += INTEGER_BLOCK_COLUMNS) {
    float *y = (float *)(out->data + row * out->row_stride);
    const float *more = addend ? (const float *)(addend->data + row * addend->row_stride) : NULL;
    INDEPENDENT for (int64_t i = 0; i < columns; i++) {
      float value = (float)(int32_t)sums[i] * scales[i] + bias[i];
      y[i] = addend ? value + more[i] : value;
    }
  }
}

const quantising_routines SIMD(quantising) = {
    .quantise = {[TYPE_INT8] = quantise_int8, [TYPE_UINT8] = quantise_uint8},
    .dequantise = {[TYPE_INT8] = dequantise_int8,
                   [TYPE_UINT8] = dequantise_uint8,
                   [TYPE_INT32] = dequantise_int32},
    .extend_range = extend_range,
    .rescale = rescale};
