/* What the products with weights of 4 or 8 bits share: the walk of their `dots`.
 *
 * It reads the rows of W a vector at a time, where they are. A lane thus has 8 or 4 neighbouring
 * weights, all of one group. The row of a has a chunk for each vector, which is laid out so that
 * the weights need no shuffling. */
#ifndef KERNELS_SIMD_NBITS_H
#define KERNELS_SIMD_NBITS_H

#include "kernels/simd/bytes.h"
#include "kernels/simd/internal.h"

ALWAYS_INLINE floats to_floats(words x) { return __builtin_convertvector((mask)x, floats); }

/* The zero point of a matrix that has none. */
ALWAYS_INLINE int middle_of(int bits) { return 1 << (bits - 1); }

ALWAYS_INLINE int64_t chunks_for(int64_t depth, int bits) {
  return (depth * bits / 8 + VECTOR_BYTES - 1) / VECTOR_BYTES;
}

ALWAYS_INLINE const float *floats_at(tile matrix, int64_t row, int64_t column) {
  return (const float *)(matrix.data + row * matrix.row_stride) + column;
}

/* Writes a vector of sums, with their addends, to c from [row, column] on. */
ALWAYS_INLINE void finish(const product *p, int64_t row, int64_t column, floats sums) {
  int64_t count = p->columns - column, at = column * (int64_t)sizeof(float);
  if (count <= 0) return;
  if (p->addend) sums += load_first(p->addend + row * p->addend_pitch + at, count, splat(0));
  if (p->residual) sums += load_first(p->residual + row * p->residual_pitch + at, count, splat(0));
  store_first((float *)(p->c + row * p->c_pitch + at), count, sums);
}

/* In each lane, the sum of (weight - zero) * a. */
typedef floats chunk_product(int bits, words weights, floats zeros, const void *chunk);

/* All of it is constant wherever these functions are inlined. */
typedef struct {
  chunk_product *multiply;
  int chunk_bytes, bits;
  bool has_zeros;
} dots_form;

/* Where a vector lies in a row of W. */
typedef struct {
  int64_t index, lanes;  /* the last may not be full */
  int64_t group, groups; /* those that it touches */
  mask group_of_lane;    /* counted from `group` */
} vector_place;

ALWAYS_INLINE void add_vectors(const dots_form form, floats sums[DOT_COLUMNS], const char *a,
                               const nbits_rows *w, const int64_t rows[DOT_COLUMNS],
                               vector_place at, int64_t ahead) {
  UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
    const char *from = w->weight.data + rows[j] * w->weight.row_stride + at.index * VECTOR_BYTES;
    const float *scales = floats_at(w->scales, rows[j], at.group);
    prefetch_stream(from, ahead * w->weight.row_stride);
    prefetch_stream(scales, ahead * w->scales.row_stride);
    words weights = (words)(at.lanes == LANES ? load(from) : load_first(from, at.lanes, splat(0)));
    floats zeros = splat((float)middle_of(form.bits));
    if (form.has_zeros) {
      zeros =
          load_indexed(floats_at(w->zero_points, rows[j], at.group), at.groups, at.group_of_lane);
    }
    sums[j] += form.multiply(form.bits, weights, zeros, a + at.index * form.chunk_bytes) *
               load_indexed(scales, at.groups, at.group_of_lane);
  }
}

ALWAYS_INLINE void dots_of_row(const dots_form form, const product *p, const nbits_rows *matrix,
                               int64_t row) {
  const nbits_rows w = *matrix;
  const int per_lane = 32 / form.bits, per_vector = LANES * per_lane;
  const int64_t ahead = lines_ahead(p->depth * form.bits / 8, DOT_COLUMNS);
  vector_place whole = {.lanes = LANES, .groups = ((per_vector - 1) >> w.group_shift) + 1};
  for (int i = 0; i < LANES; i++) whole.group_of_lane[i] = i * per_lane >> w.group_shift;
  vector_place last = {.index = p->depth / per_vector, .lanes = p->depth % per_vector / per_lane};
  last.group = last.index * per_vector >> w.group_shift;
  last.groups = (p->depth >> w.group_shift) - last.group;
  last.group_of_lane = whole.group_of_lane & first_lanes(last.lanes);

  const char *a = p->a + row * p->a_pitch;
  float totals[NBITS_COLUMNS] = {0};
  for (int64_t column = 0; column < p->columns; column += DOT_COLUMNS) {
    floats sums[DOT_COLUMNS];
    int64_t rows[DOT_COLUMNS];
    /* At the edge a row of W is repeated, and its results are dropped. */
    UNROLLED for (int j = 0; j < DOT_COLUMNS; j++) {
      sums[j] = splat(0);
      rows[j] = column + j < p->columns ? column + j : column;
    }
    for (whole.index = 0; whole.index < last.index; whole.index++) {
      whole.group = whole.index * per_vector >> w.group_shift;
      add_vectors(form, sums, a, &w, rows, whole, ahead);
    }
    if (last.lanes > 0) add_vectors(form, sums, a, &w, rows, last, ahead);
    *(four_floats *)(totals + column) = sums_of_lanes(sums);
  }
  for (int64_t column = 0; column < p->columns; column += LANES) {
    finish(p, row, column, load(totals + column));
  }
}

ALWAYS_INLINE void dots_of(chunk_product multiply, const int chunk_bytes, const int bits,
                           const product *p, const nbits_rows *w) {
  for (int64_t row = 0; row < p->rows; row++) {
    if (w->zero_points.data) {
      dots_of_row((dots_form){multiply, chunk_bytes, bits, true}, p, w, row);
    } else {
      dots_of_row((dots_form){multiply, chunk_bytes, bits, false}, p, w, row);
    }
  }
}

#endif
