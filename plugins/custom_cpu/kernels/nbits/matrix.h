/* A matrix of 4- or 8-bit weights, which is three operands of a call. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/tile.h"

/* An operand with two axes. */
typedef struct {
  bool present;
  int position; /* among the call's operands */
  format type;  /* which widens any number to float32 */
  int64_t row_stride, column_stride;
} matrix_operand;

/* `tensor` may be NULL. One with a single axis is a row that repeats. Declines float64. */
dsdk_status describe_floats(const simd_path *simd, const dsdk_tensor *tensor, int position,
                            matrix_operand *operand, dsdk_sink *sink);

static inline tile operand_from(const matrix_operand *operand, const operands *at, int64_t row,
                                int64_t column) {
  tile whole = {at->data[operand->position], operand->row_stride, operand->column_stride};
  return tile_from(whole, row, column);
}

/* Whether an inner loop can use rows of that length where they are. */
static inline bool has_dense_rows(const matrix_operand *operand, int64_t columns) {
  return is_direct(&operand->type, (tile){.column_stride = operand->column_stride}, 1, columns);
}

/* A piece of an operand, with dense rows: itself, or a copy in `buffer`. Its data is NULL if the
 * operand is absent. */
tile read_rows(const matrix_operand *operand, const operands *at, int64_t row, int64_t rows,
               int64_t column, int64_t columns, char *buffer);

typedef struct {
  int bits, group_shift;
  int64_t rows, depth;
  matrix_operand weight, scales, zero_points;
} nbits_matrix;

/* The zero points are the operand after the scales. */
dsdk_status describe_nbits(const simd_path *simd, const dsdk_call *call, int weight, int scales,
                           nbits_matrix *matrix, dsdk_sink *sink);
