/* What the products with weights of 4 or 8 bits share: the walk of their `dots`.
 *
 * It reads the rows of W a vector at a time, where they are. A lane thus has 8 or 4 neighbouring
 * weights, all of one group. The row of a has a chunk for each vector, which is laid out so that
 * the weights need no shuffling. */
#pragma once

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

/* The rows of W that are read side by side. */
typedef struct {
  const char *weights[STREAMS];
  const float *scales[STREAMS], *zero_points[STREAMS];
  int64_t ahead;
} streams;

ALWAYS_INLINE void add_vectors(const dots_form form, floats sums[STREAMS], const char *a,
                               const streams *w, vector_place at) {
  UNROLLED for (int j = 0; j < STREAMS; j++) {
    const char *from = w->weights[j] + at.index * VECTOR_BYTES;
    prefetch_stream(from, w->ahead);
    words weights = (words)(at.lanes == LANES ? load(from) : load_first(from, at.lanes, splat(0)));
    floats zeros = splat((float)middle_of(form.bits));
    if (form.has_zeros)
      zeros = load_indexed(w->zero_points[j] + at.group, at.groups, at.group_of_lane);
    sums[j] += form.multiply(form.bits, weights, zeros, a + at.index * form.chunk_bytes) *
               load_indexed(w->scales[j] + at.group, at.groups, at.group_of_lane);
  }
}

ALWAYS_INLINE void store_sum(const product *p, int64_t row, int64_t column, float sum) {
  if (p->addend) sum += ((const float *)(p->addend + row * p->addend_pitch))[column];
  if (p->residual) sum += ((const float *)(p->residual + row * p->residual_pitch))[column];
  ((float *)(p->c + row * p->c_pitch))[column] = sum;
}

/* Each stream has `span` neighbouring rows of W. */
ALWAYS_INLINE void dots_of_row(const dots_form form, const product *operands,
                               const nbits_rows *matrix, int64_t row) {
  const product p = *operands; /* copies, which stores to c cannot change */
  const nbits_rows w = *matrix;
  const int per_lane = 32 / form.bits, per_vector = LANES * per_lane;
  vector_place whole = {.lanes = LANES, .groups = ((per_vector - 1) >> w.group_shift) + 1};
  for (int i = 0; i < LANES; i++) whole.group_of_lane[i] = (int64_t)i * per_lane >> w.group_shift;
  vector_place last = {.index = p.depth / per_vector, .lanes = p.depth % per_vector / per_lane};
  last.group = last.index * per_vector >> w.group_shift;
  last.groups = (p.depth >> w.group_shift) - last.group;
  last.group_of_lane = whole.group_of_lane & first_lanes(last.lanes);

  const char *a = p.a + row * p.a_pitch;
  const int64_t span = (p.columns + STREAMS - 1) / STREAMS;
  streams from = {.ahead = stream_ahead(p.depth * form.bits / 8, w.weight.row_stride)};
  for (int64_t first = 0; first < span; first++) {
    floats sums[STREAMS];
    /* At the edge a row of W is repeated, and its results are dropped. */
    UNROLLED for (int j = 0; j < STREAMS; j++) {
      int64_t column = first + j * span < p.columns ? first + j * span : first;
      sums[j] = splat(0);
      from.weights[j] = w.weight.data + column * w.weight.row_stride;
      from.scales[j] = floats_at(w.scales, column, 0);
      if (form.has_zeros) from.zero_points[j] = floats_at(w.zero_points, column, 0);
    }
    for (whole.index = 0; whole.index < last.index; whole.index++) {
      whole.group = whole.index * per_vector >> w.group_shift;
      if (whole.index % 4 == 0) {
        UNROLLED for (int j = 0; j < STREAMS; j++) {
          prefetch_stream(from.scales[j] + whole.group, 3 * LINE_BYTES);
        }
      }
      add_vectors(form, sums, a, &from, whole);
    }
    if (last.lanes > 0) add_vectors(form, sums, a, &from, last);
    float totals[STREAMS];
    UNROLLED for (int j = 0; j < STREAMS; j += 4) * (four_floats *)(totals + j) =
        sums_of_lanes(sums + j);
    for (int64_t j = 0, column = first; column < p.columns; j++, column += span) {
      store_sum(&p, row, column, totals[j]);
    }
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
