/* Softmax and layer norm of one row.
 *
 * The maximum ignores NaN, which reaches every element through the sum instead. The variance is
 * taken around the mean, in a second pass, because the one-pass formula cancels. */
#include <math.h>

#include "kernels/simd/functions.h"
#include "kernels/simd/internal.h"

/* ---- float32 ------------------------------------------------------------------------------- */

#define RUN 512 /* elements that are summed in float before the sum joins one in double */

ALWAYS_INLINE float largest_of(const float *x, int64_t count) {
  floats even = splat(-INFINITY), odd = even;
  int64_t i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES) {
    even = at_least(even, load(x + i));
    odd = at_least(odd, load(x + i + LANES));
  }
  for (; i < count; i += LANES) even = at_least(even, load_first(x + i, count - i, odd));
  even = at_least(even, odd);
  float largest = even[0];
  for (int lane = 1; lane < LANES; lane++) largest = even[lane] > largest ? even[lane] : largest;
  return largest;
}

ALWAYS_INLINE floats itself(floats x) { return x; }
ALWAYS_INLINE floats squared(floats x) { return x * x; }

/* The sum of f(x - centre). The terms are also stored, if `terms` is not NULL. */
ALWAYS_INLINE double sum_of(floats f(floats), const float *x, float centre, int64_t count,
                            float *terms) {
  double total = 0;
  for (int64_t i = 0; i < count;) {
    int64_t end = count - i < RUN ? count : i + RUN;
    floats even = splat(0), odd = even;
    for (; i + 2 * LANES <= end; i += 2 * LANES) {
      floats first = f(load(x + i) - centre), second = f(load(x + i + LANES) - centre);
      if (terms) store(terms + i, first), store(terms + i + LANES, second);
      even += first;
      odd += second;
    }
    for (; i < end; i += LANES) {
      floats last = f(load_first(x + i, end - i, splat(centre)) - centre);
      if (terms) store_first(terms + i, end - i, last);
      even += choose(first_lanes(end - i), last, splat(0));
    }
    total += sum_of_lanes(even + odd);
  }
  return total;
}

static void softmax_float32(void *out, const void *in, int64_t count, const norm_parameters *p) {
  (void)p;
  float *y = out;
  float scale = 1 / (float)sum_of(vector_exp_of_negative, in, largest_of(in, count), count, y);
  for (int64_t i = 0; i < count; i++) y[i] *= scale;
}

static void log_softmax_float32(void *out, const void *in, int64_t count,
                                const norm_parameters *p) {
  (void)p;
  const float *x = in;
  float *y = out;
  float largest = largest_of(x, count);
  float log_sum = (float)log(sum_of(vector_exp_of_negative, x, largest, count, NULL));
  INDEPENDENT for (int64_t i = 0; i < count; i++) y[i] = x[i] - largest - log_sum;
}

static void layer_norm_float32(void *out, const void *in, int64_t count, const norm_parameters *p) {
  const float *x = in, *weight = p->weight, *bias = p->bias;
  float *y = out;
  float mean = (float)(sum_of(itself, x, 0, count, NULL) / (double)count);
  double variance = sum_of(squared, x, mean, count, NULL) / (double)count;
  float scale = (float)(1 / sqrt(variance + p->epsilon));
  INDEPENDENT for (int64_t i = 0; i < count; i++) {
    y[i] = (x[i] - mean) * scale * (weight ? weight[i] : 1) + (bias ? bias[i] : 0);
  }
}

/* ---- float64 ------------------------------------------------------------------------------- */

static double largest_double(const double *x, int64_t count) {
  double largest = -INFINITY;
  for (int64_t i = 0; i < count; i++) largest = x[i] > largest ? x[i] : largest;
  return largest;
}

/* Kahan's compensated sum, since no wider type is at hand. */
typedef struct {
  double total, lost;
} careful_sum;

static void add_term(careful_sum *sum, double term) {
  double corrected = term - sum->lost, total = sum->total + corrected;
  sum->lost = (total - sum->total) - corrected;
  sum->total = total;
}

static void softmax_float64(void *out, const void *in, int64_t count, const norm_parameters *p) {
  (void)p;
  const double *x = in;
  double *y = out, largest = largest_double(x, count);
  careful_sum sum = {0};
  for (int64_t i = 0; i < count; i++) add_term(&sum, y[i] = exp(x[i] - largest));
  for (int64_t i = 0; i < count; i++) y[i] /= sum.total;
}

static void log_softmax_float64(void *out, const void *in, int64_t count,
                                const norm_parameters *p) {
  (void)p;
  const double *x = in;
  double *y = out, largest = largest_double(x, count);
  careful_sum sum = {0};
  for (int64_t i = 0; i < count; i++) add_term(&sum, exp(x[i] - largest));
  double log_sum = log(sum.total);
  for (int64_t i = 0; i < count; i++) y[i] = x[i] - largest - log_sum;
}

static void layer_norm_float64(void *out, const void *in, int64_t count, const norm_parameters *p) {
  const double *x = in, *weight = p->weight, *bias = p->bias;
  double *y = out;
  careful_sum sum = {0}, squares = {0};
  for (int64_t i = 0; i < count; i++) add_term(&sum, x[i]);
  double mean = sum.total / (double)count;
  for (int64_t i = 0; i < count; i++) add_term(&squares, (x[i] - mean) * (x[i] - mean));
  double scale = 1 / sqrt(squares.total / (double)count + p->epsilon);
  for (int64_t i = 0; i < count; i++) {
    y[i] = (x[i] - mean) * scale * (weight ? weight[i] : 1) + (bias ? bias[i] : 0);
  }
}

norm_routine *const SIMD(norms)[COMPUTE_TYPE_COUNT][NORM_COUNT] = {
    [TYPE_FLOAT32] = {[NORM_SOFTMAX] = softmax_float32,
                      [NORM_LOG_SOFTMAX] = log_softmax_float32,
                      [NORM_LAYER] = layer_norm_float32},
    [TYPE_FLOAT64] = {[NORM_SOFTMAX] = softmax_float64,
                      [NORM_LOG_SOFTMAX] = log_softmax_float64,
                      [NORM_LAYER] = layer_norm_float64},
};
