/* Softmax, layer norm and RMS norm.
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
  return largest_lane(at_least(even, odd));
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
  float *y = out;
  float scale = 1 / (float)sum_of(vector_exp_of_negative, in, largest_of(in, count), count, y);
  for (int64_t i = 0; i < count; i++) y[i] *= scale;
}

static void log_softmax_float32(void *out, const void *in, int64_t count,
                                const norm_parameters *p) {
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

static void rms_norm_float32(void *out, const void *in, int64_t count, const norm_parameters *p) {
  const float *x = in, *weight = p->weight;
  float *y = out;
  float scale = (float)(1 / sqrt(sum_of(squared, x, 0, count, NULL) / (double)count + p->epsilon));
  INDEPENDENT for (int64_t i = 0; i < count; i++) y[i] = x[i] * scale * (weight ? weight[i] : 1);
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
  sum->lost = isinf(total) ? 0 : (total - sum->total) - corrected;
  sum->total = total;
}

static void softmax_float64(void *out, const void *in, int64_t count, const norm_parameters *p) {
  const double *x = in;
  double *y = out, largest = largest_double(x, count);
  careful_sum sum = {0};
  for (int64_t i = 0; i < count; i++) add_term(&sum, y[i] = exp(x[i] - largest));
  for (int64_t i = 0; i < count; i++) y[i] /= sum.total;
}

static void log_softmax_float64(void *out, const void *in, int64_t count,
                                const norm_parameters *p) {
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

static void rms_norm_float64(void *out, const void *in, int64_t count, const norm_parameters *p) {
  const double *x = in, *weight = p->weight;
  double *y = out;
  careful_sum squares = {0};
  for (int64_t i = 0; i < count; i++) add_term(&squares, x[i] * x[i]);
  double scale = 1 / sqrt(squares.total / (double)count + p->epsilon);
  for (int64_t i = 0; i < count; i++) y[i] = x[i] * scale * (weight ? weight[i] : 1);
}

/* ---- Whole tiles --------------------------------------------------------------------------- */

#define EACH_ROW(name, Element)                                                              \
  static void name##_rows(void *out, const void *in, int64_t rows, int64_t columns,          \
                          const norm_parameters *p) {                                        \
    for (int64_t row = 0; row < rows; row++) {                                               \
      name((Element *)out + row * columns, (const Element *)in + row * columns, columns, p); \
    }                                                                                        \
  }

EACH_ROW(softmax_float32, float)
EACH_ROW(log_softmax_float32, float)
EACH_ROW(layer_norm_float32, float)
EACH_ROW(rms_norm_float32, float)
EACH_ROW(softmax_float64, double)
EACH_ROW(log_softmax_float64, double)
EACH_ROW(layer_norm_float64, double)
EACH_ROW(rms_norm_float64, double)

/* A row that fits one vector never leaves the registers. */
static void softmax_float32_any_rows(void *out, const void *in, int64_t rows, int64_t columns,
                                     const norm_parameters *p) {
  if (columns > LANES) {
    softmax_float32_rows(out, in, rows, columns, p);
    return;
  }
  const floats lowest = splat(-INFINITY);
  for (int64_t first = 0; first < rows * columns; first += columns) {
    floats x = load_first((const float *)in + first, columns, lowest);
    floats terms = vector_exp_of_negative(x - largest_lane(at_least(lowest, x)));
    store_first((float *)out + first, columns, terms * (1 / sum_of_lanes(terms)));
  }
}

norm_routine *const SIMD(norms)[COMPUTE_TYPE_COUNT][NORM_COUNT] = {
    [TYPE_FLOAT32] = {[NORM_SOFTMAX] = softmax_float32_any_rows,
                      [NORM_LOG_SOFTMAX] = log_softmax_float32_rows,
                      [NORM_LAYER] = layer_norm_float32_rows,
                      [NORM_RMS] = rms_norm_float32_rows},
    [TYPE_FLOAT64] = {[NORM_SOFTMAX] = softmax_float64_rows,
                      [NORM_LOG_SOFTMAX] = log_softmax_float64_rows,
                      [NORM_LAYER] = layer_norm_float64_rows,
                      [NORM_RMS] = rms_norm_float64_rows},
};

/* ---- Attention's softmax, which comes in pieces -------------------------------------------- */

/* Takes in a piece's largest score, and returns the factor by which earlier weights shrink. */
static double raise_largest(softmax_state *state, double largest) {
  if (largest <= state->largest) return 1;
  double shrink = state->total == 0 ? 0 : exp(state->largest - largest);
  state->largest = largest;
  state->total *= shrink;
  return shrink;
}

/* While every score is minus infinity, every weight is zero. */
static double centre_of(const softmax_state *state) {
  return state->largest == -INFINITY ? 0 : state->largest;
}

/* Replaces x by x * factor + added, and returns the largest of those. `added` may be NULL. */
ALWAYS_INLINE float scale_scores(float *x, const float *added, int64_t count, float factor) {
  floats largest[] = {splat(-INFINITY), splat(-INFINITY)};
  int64_t i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES) {
    UNROLLED for (int j = 0; j < 2; j++) {
      int64_t at = i + j * LANES;
      floats score = added ? load(x + at) * factor + load(added + at) : load(x + at) * factor;
      store(x + at, score);
      largest[j] = at_least(largest[j], score);
    }
  }
  float result = largest_lane(at_least(largest[0], largest[1]));
  for (; i < count; i++) {
    x[i] = added ? x[i] * factor + added[i] : x[i] * factor;
    result = x[i] > result ? x[i] : result;
  }
  return result;
}

static double weigh_float32(void *scores, const void *added, int64_t count, double scale,
                            softmax_state *state) {
  float *x = scores;
  double shrink = raise_largest(state, scale_scores(x, added, count, (float)scale));
  state->total += sum_of(vector_exp_of_negative, x, (float)centre_of(state), count, x);
  return shrink;
}

static double weigh_float64(void *scores, const void *added, int64_t count, double scale,
                            softmax_state *state) {
  double *x = scores;
  const double *mask = added;
  for (int64_t i = 0; i < count; i++) x[i] = x[i] * scale + (mask ? mask[i] : 0);
  double shrink = raise_largest(state, largest_double(x, count));
  careful_sum sum = {.total = state->total};
  for (int64_t i = 0; i < count; i++) add_term(&sum, x[i] = exp(x[i] - centre_of(state)));
  state->total = sum.total;
  return shrink;
}

#define TEMPLATE "kernels/simd/attention_template.h"
#include "kernels/simd/each_type.h"

const attention_routines *const SIMD(attentions)[COMPUTE_TYPE_COUNT] = {
    [TYPE_FLOAT32] = &attention_float32, [TYPE_FLOAT64] = &attention_float64};
