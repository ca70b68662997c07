/* out = x @ W^T + bias + residual, or activation(x @ gate^T) * (x @ W^T).
 *
 * The rows of x are first brought into the form that the inner loop reads. Each task then computes
 * one block of the output. W is read where it is, and no copy of it is kept. */
#pragma once

#include "kernels/nbits/matrix.h"

typedef struct {
  /* The caller sets these. */
  int64_t rows;
  bool may_round; /* x, to int8 */
  matrix_operand x, out, bias, residual;
  nbits_matrix weight, gate;
  map_routine *activation; /* NULL if there is no gate */

  const simd_path *simd;
  const nbits_form *form;
  bool unpacks; /* the form is `panels` */
  int64_t block_rows, block_columns, cost;
  /* The workspace has the rows of x, and then each thread's share. */
  int64_t x_pitch, slots_at, slot_bytes, workspace_bytes;
  /* Where each buffer lies in a share. */
  int64_t line_at, weight_at, scales_at, zero_points_at, scratch_at;
  int64_t out_at, gate_at, bias_at, residual_at;
} nbits_product;

void nbits_plan(nbits_product *self, const dsdk_device *device);

/* For at most as many rows as were planned. */
void nbits_run(const nbits_product *self, thread_pool *pool, const operands *at, int64_t rows);
