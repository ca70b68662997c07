/* The matrix products of one compute type; see each_type.h. */

typedef E V __attribute__((vector_size(VECTOR_BYTES), aligned(1)));

ALWAYS_INLINE V TYPED(multiply_add)(V sum, V x, V y) {
#if T_IS_FLOAT && defined(ADD_PRODUCT_WITH)
  if (sizeof(E) == sizeof(float)) {
    ADD_PRODUCT_WITH("vfmadd231ps", sum, x, y);
  } else {
    ADD_PRODUCT_WITH("vfmadd231pd", sum, x, y);
  }
  return sum;
#else
  return sum + x * y;
#endif
}

#define SPREAD(from) (*(const E *)(from) - (V){0})
#define IS_TUNED T_IS_FLOAT
#include "kernels/simd/strip_template.h"

ALWAYS_INLINE void TYPED(add_rows)(const int terms, V *restrict sums, int64_t vectors, const E *a,
                                   const char *b, int64_t b_pitch) {
  E factors[SWEEP_TERMS];
  UNROLLED for (int k = 0; k < terms; k++) factors[k] = a[k];
  for (int64_t i = 0; i < vectors; i += 2) {
    V left = sums[i], right = sums[i + 1];
    UNROLLED for (int k = 0; k < terms; k++) {
      left += factors[k] * ((const V *)(b + k * b_pitch))[i];
      right += factors[k] * ((const V *)(b + k * b_pitch))[i + 1];
    }
    sums[i] = left;
    sums[i + 1] = right;
  }
}

/* Reads a few rows of b from end to end at a time, which the hardware's prefetcher follows. */
static void TYPED(sweep)(const product *p) {
  _Alignas(LINE_BYTES) V sums[SWEEP_BYTES / VECTOR_BYTES];
  int64_t vectors = p->columns / V_LANES, k = 0;
  for (int64_t i = 0; i < vectors; i++) sums[i] = (V){0};
  for (; k + SWEEP_TERMS <= p->depth; k += SWEEP_TERMS) {
    TYPED(add_rows)(SWEEP_TERMS, sums, vectors, (const E *)p->a + k, p->b + k * p->b_pitch,
                    p->b_pitch);
  }
  for (; k < p->depth; k++) {
    TYPED(add_rows)(1, sums, vectors, (const E *)p->a + k, p->b + k * p->b_pitch, 0);
  }
  TYPED(finish)(p, 0, 0, (const E *)sums, p->columns);
}

/* The shortest vector, which more of the narrow matrices fill. */
typedef E TYPED(short_vector) __attribute__((vector_size(16), aligned(1)));

/* `Sum` is such a vector, or one element. */
#define SMALL_COLUMNS(Sum)                                                                        \
  for (; at + (int64_t)sizeof(Sum) <= bytes; at += sizeof(Sum)) {                                 \
    Sum sum = {0};                                                                                \
    for (int64_t k = 0; k < p.depth; k++) sum += a[k] * *(const Sum *)(p.b + k * p.b_pitch + at); \
    if (p.addend) sum += *(const Sum *)(p.addend + row * p.addend_pitch + at);                    \
    *(Sum *)(p.c + row * p.c_pitch + at) = sum;                                                   \
  }

static void TYPED(small)(const product *operands) {
  const product p = *operands;
  int64_t bytes = p.columns * (int64_t)sizeof(E);
  for (int64_t row = 0; row < p.rows; row++) {
    const E *a = (const E *)(p.a + row * p.a_pitch);
    int64_t at = 0;
    SMALL_COLUMNS(TYPED(short_vector))
    SMALL_COLUMNS(E)
  }
}

#if T_IS_FLOAT

ALWAYS_INLINE E TYPED(total)(V x) {
  if (sizeof(E) == sizeof(float)) return sum_of_lanes((floats)x);
  E total = x[0];
  for (int lane = 1; lane < V_LANES; lane++) total += x[lane];
  return total;
}

/* The dot products of `rows` rows of a with up to DOT_COLUMNS columns of b. */
ALWAYS_INLINE void TYPED(dots_of)(const int rows, const product *p, int64_t row, int64_t column) {
  int64_t columns = p->columns - column < DOT_COLUMNS ? p->columns - column : DOT_COLUMNS;
  const E *a[DOT_ROWS], *b[DOT_COLUMNS];
  V sums[DOT_ROWS][DOT_COLUMNS];
  UNROLLED for (int i = 0; i < rows; i++) {
    a[i] = (const E *)(p->a + (row + i) * p->a_pitch);
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) sums[i][j] = (V){0};
  }
  /* At the edge a column is repeated, and its results are dropped. */
  UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
    b[j] = (const E *)(p->b + (column + (j < columns ? j : 0)) * p->b_pitch);
  }
  int64_t k = 0;
  for (; k + V_LANES <= p->depth; k += V_LANES) {
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
      V y = *(const V *)(b[j] + k);
      UNROLLED for (int i = 0; i < rows; i++) sums[i][j] += *(const V *)(a[i] + k) * y;
    }
  }
  E totals[DOT_ROWS][DOT_COLUMNS];
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) totals[i][j] = TYPED(total)(sums[i][j]);
  }
  for (int i = 0; i < rows; i++) {
    for (int64_t rest = k; rest < p->depth; rest++) {
      for (int j = 0; j < DOT_COLUMNS; j++) totals[i][j] += a[i][rest] * b[j][rest];
    }
    TYPED(finish)(p, row + i, column, totals[i], columns);
  }
}

static void TYPED(dots)(const product *p) {
  for (int64_t column = 0; column < p->columns; column += DOT_COLUMNS) {
    for (int64_t row = 0; row < p->rows; row += DOT_ROWS) {
      switch (p->rows - row) {
        case 1: TYPED(dots_of)(1, p, row, column); break;
        case 2: TYPED(dots_of)(2, p, row, column); break;
        default: TYPED(dots_of)(DOT_ROWS, p, row, column); break;
      }
    }
  }
}

static const product_routines TYPED(products) = {
    .strip = TYPED(strip), .small = TYPED(small), .sweep = TYPED(sweep), .dots = TYPED(dots)};
#else
static const product_routines TYPED(products) = {
    .strip = TYPED(strip), .small = TYPED(small), .sweep = TYPED(sweep)};
#endif
