/* Elementwise arithmetic. */
#include <math.h>
#include <string.h>

#include "kernels/simd/functions.h"
#include "kernels/simd/internal.h"

/* These define a routine of the template's type T, from an expression in x, or in a and b. */
#define UNARY(name, Out, expression) UNARY_MAP(TYPED(name), T, Out, expression)
#define BINARY(name, Out, expression)                                         \
  static void TYPED(name)(void *out, const void *const in[], int64_t count) { \
    const T *as = in[0], *bs = in[1];                                         \
    INDEPENDENT for (int64_t i = 0; i < count; i++) {                         \
      T a = as[i], b = bs[i];                                                 \
      ((Out *)out)[i] = (Out)(expression);                                    \
    }                                                                         \
  }

/* ---- Functions that are vectorised in float32, and call libm in float64 -------------------- */

ALWAYS_INLINE void map_vectors(float *out, const float *x, int64_t count, floats f(floats)) {
  int64_t i = 0;
  /* Several chains of dependent operations at once hide their latency. */
  for (; i + 4 * LANES <= count; i += 4 * LANES) {
    floats first = f(load(x + i)), second = f(load(x + i + LANES));
    floats third = f(load(x + i + 2 * LANES)), fourth = f(load(x + i + 3 * LANES));
    store(out + i, first);
    store(out + i + LANES, second);
    store(out + i + 2 * LANES, third);
    store(out + i + 3 * LANES, fourth);
  }
  for (; i < count; i += LANES) {
    store_first(out + i, count - i, f(load_first(x + i, count - i, splat(0))));
  }
}

#define TRANSCENDENTAL(name, in_float64)                                         \
  static void name##_float32(void *out, const void *const in[], int64_t count) { \
    map_vectors(out, in[0], count, vector_##name);                               \
  }                                                                              \
  UNARY_MAP(name##_float64, double, double, in_float64)

static double sigmoid(double x) {
  double e = exp(-fabs(x));
  return (x < 0 ? e : 1) / (1 + e);
}

TRANSCENDENTAL(exp, exp(x))
TRANSCENDENTAL(tanh, tanh(x))
TRANSCENDENTAL(erf, erf(x))
TRANSCENDENTAL(sigmoid, sigmoid(x))
TRANSCENDENTAL(gelu, x / 2 * erfc(-x * M_SQRT1_2))
TRANSCENDENTAL(gelu_tanh, sigmoid((GELU_LINEAR + GELU_CUBIC * x * x) * x) * x)
TRANSCENDENTAL(silu, sigmoid(x) * x)
TRANSCENDENTAL(asin, asin(x))
TRANSCENDENTAL(acos, acos(x))
TRANSCENDENTAL(atan, atan(x))

static void atan2_float32(void *out, const void *const in[], int64_t count) {
  const float *y = in[0], *x = in[1];
  float *angles = out;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) store(angles + i, vector_atan2(load(y + i), load(x + i)));
  if (i == count) return;
  floats last =
      vector_atan2(load_first(y + i, count - i, splat(0)), load_first(x + i, count - i, splat(0)));
  store_first(angles + i, count - i, last);
}

static void atan2_float64(void *out, const void *const in[], int64_t count) {
  const double *y = in[0], *x = in[1];
  for (int64_t i = 0; i < count; i++) ((double *)out)[i] = atan2(y[i], x[i]);
}

/* ---- Python's division of floats ----------------------------------------------------------- */

static double floored_remainder(double a, double b) {
  double rest = fmod(a, b);
  if (rest == 0) return copysign(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

static double floored_quotient(double a, double b) {
  if (b == 0 || isinf(a) || isinf(b)) return a / b;
  double rest = fmod(a, b);
  return copysign(rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0)), a / b);
}

/* ---- The tables ---------------------------------------------------------------------------- */

#define ROUTINE(op, name, cost) [op] = TYPED(name),
#define TEMPLATE "kernels/simd/map_template.h"
#include "kernels/simd/each_type.h"

map_routine *const *const SIMD(maps)[COMPUTE_TYPE_COUNT] = {BY_TYPE(maps)};

#define MOVE(size)                                                           \
  static void move##size(void *out, const void *const in[], int64_t count) { \
    memmove(out, in[0], (size_t)count * size);                               \
  }

MOVE(1)
MOVE(2)
MOVE(4)
MOVE(8)
MOVE(16)

map_routine *const SIMD(moves)[] = {
    [1] = move1, [2] = move2, [4] = move4, [8] = move8, [16] = move16};

#define SELECT(name, Bits)                                             \
  static void name(void *out, const void *const in[], int64_t count) { \
    const uint8_t *conditions = in[0];                                 \
    const Bits *as = in[1], *bs = in[2];                               \
    for (int64_t i = 0; i < count; i++) {                              \
      Bits a = as[i], b = bs[i];                                       \
      ((Bits *)out)[i] = conditions[i] ? a : b;                        \
    }                                                                  \
  }

SELECT(select8, uint8_t)
SELECT(select16, uint16_t)
SELECT(select32, uint32_t)
SELECT(select64, uint64_t)
SELECT(select128, bits128)

map_routine *const SIMD(selects)[] = {
    [1] = select8, [2] = select16, [4] = select32, [8] = select64, [16] = select128};
