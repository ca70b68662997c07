#include "kernels/nbits/matrix.h"

static matrix_operand place(const dsdk_tensor *tensor, int position, format type) {
  return (matrix_operand){.present = true,
                          .position = position,
                          .type = type,
                          .row_stride = tensor->rank == 2 ? byte_stride(tensor, 0) : 0,
                          .column_stride = byte_stride(tensor, tensor->rank - 1)};
}

dsdk_status describe_floats(const simd_path *simd, const dsdk_tensor *tensor, int position,
                            matrix_operand *operand, dsdk_sink *sink) {
  *operand = (matrix_operand){.present = false};
  if (!tensor) return DSDK_OK;
  format type;
  TRY(format_for_arithmetic(simd, tensor, &type, sink));
  if (type.compute == TYPE_UINT8) {
    type.compute = TYPE_FLOAT32;
    type.compute_size = sizeof(float);
    type.widen = simd->conversions[TYPE_UINT8][TYPE_FLOAT32];
  }
  *operand = place(tensor, position, type);
  return type.compute == TYPE_FLOAT32 ? DSDK_OK : unsupported_dtype(tensor, sink);
}

tile read_rows(const matrix_operand *operand, const operands *at, int64_t row, int64_t rows,
               int64_t column, int64_t columns, char *buffer) {
  if (!operand->present) return (tile){0};
  tile piece = operand_from(operand, at, row, column);
  if (has_dense_rows(operand, columns)) return piece;
  int size = operand->type.compute_size;
  bool repeats = piece.row_stride == 0;
  tile_load(&operand->type, &piece, repeats ? 1 : rows, columns, buffer, columns * size);
  return (tile){buffer, repeats ? 0 : columns * size, size};
}

dsdk_status describe_nbits(const simd_path *simd, const dsdk_call *call, int weight, int scales,
                           nbits_matrix *matrix, dsdk_sink *sink) {
  const dsdk_tensor *bytes = operand_of(call, weight);
  int bits = (int)find_attribute(call, "bits")->int_value;
  *matrix = (nbits_matrix){
      .bits = bits,
      .group_shift = __builtin_ctzll((uint64_t)find_attribute(call, "group_size")->int_value),
      .rows = bytes->shape[0],
      .depth = bytes->shape[1] * 8 / bits,
      .weight = place(bytes, weight, format_for_moving(simd, bytes))};
  TRY(describe_floats(simd, operand_of(call, scales), scales, &matrix->scales, sink));
  return describe_floats(simd, operand_of(call, scales + 1), scales + 1, &matrix->zero_points,
                         sink);
}
