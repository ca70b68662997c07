/* Conversions between element types. */
#include <math.h>
#include <string.h>

#include "kernels/simd/halves.h"
#include "kernels/simd/internal.h"

/* ---- Half types, which round to nearest, ties to even -------------------------------------- */

ALWAYS_INLINE uint32_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

ALWAYS_INLINE float float_of(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

/* Drops the low `count` bits. A carry into the exponent is the right result. */
ALWAYS_INLINE uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

UNARY_MAP(widen_bfloat16, uint16_t, float, float_of((uint32_t)x << 16))
UNARY_MAP(narrow_bfloat16, float, uint16_t,
          isnan(x) ? bits_of(x) >> 16 | 0x40 : round_off(bits_of(x), 16))

#if VECTOR_BYTES > 16

static void widen_float16(void *out, const void *const in[], int64_t count) {
  const uint16_t *x = in[0];
  float *y = out;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store(y + i, load_float16(x + i));
  for (; i < count; i++) y[i] = _cvtsh_ss(x[i]);
}

static void narrow_float16(void *out, const void *const in[], int64_t count) {
  const float *x = in[0];
  uint16_t *y = out;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store_float16(y + i, load(x + i));
  for (; i < count; i++) y[i] = _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
}

#else

#define REBIAS ((127u - 15) << 23)

ALWAYS_INLINE float from_float16(uint32_t half) {
  uint32_t size = half & 0x7fff;
  uint32_t bits = size >= 0x7c00   ? size << 13 | bits_of(INFINITY)
                  : size >= 0x0400 ? (size << 13) + REBIAS
                                   : bits_of((float)(int32_t)size * 0x1p-24f);
  return float_of(bits | (half & 0x8000) << 16);
}

ALWAYS_INLINE uint32_t to_float16(float x) {
  float size = fabsf(x);
  /* Floats near 0.5 have the spacing of float16's subnormals, so the addition rounds to one. */
  uint32_t half = isnan(x)           ? 0x7e00
                  : size >= 0x1p16f  ? 0x7c00
                  : size >= 0x1p-14f ? round_off(bits_of(size) - REBIAS, 13)
                                     : bits_of(size + 0.5f) - bits_of(0.5f);
  return half | (bits_of(x) >> 16 & 0x8000);
}

UNARY_MAP(widen_float16, uint16_t, float, from_float16(x))
UNARY_MAP(narrow_float16, float, uint16_t, to_float16(x))

#endif

/* ---- Integers that have no arithmetic of their own ----------------------------------------- */

UNARY_MAP(widen_int8, int8_t, int32_t, x)
UNARY_MAP(widen_int16, int16_t, int32_t, x)
UNARY_MAP(widen_uint16, uint16_t, int32_t, x)
UNARY_MAP(widen_uint32, uint32_t, int64_t, x)
UNARY_MAP(narrow_to_16_bits, int32_t, uint16_t, x)

/* ---- Among the compute types --------------------------------------------------------------- */

#define TEMPLATE "kernels/simd/convert_template.h"
#include "kernels/simd/each_type.h"

#define CASTS(from)                                                     \
  [TYPE_UINT8] = uint8_from_##from, [TYPE_INT32] = int32_from_##from,   \
  [TYPE_INT64] = int64_from_##from, [TYPE_UINT64] = uint64_from_##from, \
  [TYPE_FLOAT32] = float32_from_##from, [TYPE_FLOAT64] = float64_from_##from

map_routine *const SIMD(conversions)[TYPE_COUNT][TYPE_COUNT] = {
    [TYPE_UINT8] = {CASTS(uint8)},
    [TYPE_INT32] = {CASTS(int32), [TYPE_INT8] = uint8_from_int32, [TYPE_INT16] = narrow_to_16_bits,
                    [TYPE_UINT16] = narrow_to_16_bits},
    [TYPE_INT64] = {CASTS(int64), [TYPE_UINT32] = int32_from_int64},
    [TYPE_UINT64] = {CASTS(uint64)},
    [TYPE_FLOAT32] = {CASTS(float32), [TYPE_FLOAT16] = narrow_float16,
                      [TYPE_BFLOAT16] = narrow_bfloat16},
    [TYPE_FLOAT64] = {CASTS(float64)},
    [TYPE_INT8] = {[TYPE_INT32] = widen_int8},
    [TYPE_INT16] = {[TYPE_INT32] = widen_int16},
    [TYPE_UINT16] = {[TYPE_INT32] = widen_uint16},
    [TYPE_UINT32] = {[TYPE_INT64] = widen_uint32},
    [TYPE_FLOAT16] = {[TYPE_FLOAT32] = widen_float16},
    [TYPE_BFLOAT16] = {[TYPE_FLOAT32] = widen_bfloat16},
};
