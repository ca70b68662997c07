/* Rows of a matrix of 4- or 8-bit weights. A work-item unpacks one piece. */

typedef struct {
  Matrix matrix;
  IndexedAxis axis;
  index_t count, pieces; /* of the indices, and in a row */
  index_t index_stride;
  index_t out_row_stride, out_stride;
} TakePlan;

KERNEL take_nbits(MATRIX_OPERANDS, OPERAND(indices), OPERAND(out), OPERAND(fault),
                  constant TakePlan *plan) {
  FOR_RUNS(number, plan->count * plan->pieces) {
    index_t taken = number / plan->pieces, piece = number - taken * plan->pieces;
    index_t row = position(&plan->axis, PASS(indices), taken * plan->index_stride, PASS(fault));
    if (row < 0) continue;
    Weights weights = {unpack(read_piece(PASS_MATRIX, &plan->matrix, row, piece))};
#pragma unroll
    for (int i = 0; i < PIECE_VECTORS; i++) {
      index_t at = taken * plan->out_row_stride + (piece * PIECE + i * WIDTH) * plan->out_stride;
      JOIN(store_, STORED)(PASS(out), at, plan->out_stride, WIDTH, narrow(weights.vectors[i]));
    }
  }
}
