#include "kernels/integer/epilogue.h"

#include <math.h>

#include "kernels/activation.h"

/* ---- Planning ------------------------------------------------------------------------------ */

loop output_loop(const dsdk_call *call, uint32_t axis) {
  const dsdk_tensor *tensors[] = {[OUT] = call->outputs[0],
                                  [IN_RESIDUAL] = operand_of(call, RESIDUAL)};
  return loop_along(tensors, IN_RESIDUAL + 1, OUT, axis);
}

static loop_nest plan_rows(const dsdk_call *call, axis_set axes) {
  const dsdk_tensor *out = call->outputs[0];
  int64_t strides[DSDK_MAX_RANK], count = 1;
  for (uint32_t axis = out->rank; axis-- > 0;) {
    strides[axis] = count;
    if (axes & only_axis(axis)) count *= out->shape[axis];
  }
  dsdk_tensor in_order = {
      .dtype = out->dtype, .rank = out->rank, .shape = out->shape, .strides = strides};
  const dsdk_tensor *tensors[] = {
      [OUT] = out, [X] = &in_order, [IN_RESIDUAL] = operand_of(call, RESIDUAL)};
  return nest_over(tensors, IN_RESIDUAL + 1, X, axes);
}

dsdk_status epilogue_plan(epilogue *self, const simd_path *simd, const dsdk_call *call,
                          axis_set row_axes, uint32_t axis, dsdk_sink *sink) {
  const dsdk_tensor *out = call->outputs[0];
  *self = (epilogue){.simd = simd,
                     .rows = plan_rows(call, row_axes),
                     .columns = output_loop(call, axis),
                     .out_type = format_for_moving(simd, out),
                     .float_type = {.size = 4, .compute_size = 4, .copy = simd->copy},
                     .has_x_zero = operand_of(call, X_ZERO) != NULL,
                     .has_weight_zero = operand_of(call, WEIGHT_ZERO) != NULL,
                     .has_scales = operand_of(call, X_SCALE) != NULL,
                     .has_bias = operand_of(call, BIAS) != NULL,
                     .x_flip = flip_to_unsigned(operand_of(call, X)),
                     .weight_flip = flip_to_signed(operand_of(call, WEIGHT)),
                     .zero_stride = byte_stride(operand_of(call, WEIGHT_ZERO), 0),
                     .scale_stride = byte_stride(operand_of(call, WEIGHT_SCALE), 0),
                     .bias_stride = byte_stride(operand_of(call, BIAS), 0)};
  self->columns.strides[IN_CHANNELS] = 1;
  if (operand_of(call, RESIDUAL)) self->add_residual = simd->maps[TYPE_FLOAT32][MAP_ADD];
  dsdk_status status = find_activation(simd, call, TYPE_FLOAT32, &self->activation, sink);
  if (!operand_of(call, OUT_SCALE)) return status;
  self->requantize = simd->quantizing->quantize[quantized_type(out)][ONE_SCALE_AND_ZERO];
  self->out_flip = flip_to_unsigned(out);
  self->rectifies = self->activation == simd->maps[TYPE_FLOAT32][MAP_RELU];
  self->rounds_directly = !self->add_residual && (self->rectifies || !self->activation);
  return status;
}

/* ---- Running ------------------------------------------------------------------------------- */

void epilogue_begin(const epilogue *self, const operands *at, column_block *block) {
  block->x_zero = x_zero_of(self, at) ^ self->x_flip;
  memset(block->scales, 0, sizeof block->scales);
  memset(block->bias, 0, sizeof block->bias);
  if (!self->requantize) return;
  block->out_scale = *(const float *)at->data[OUT_SCALE];
  block->out_zero = *(const uint8_t *)at->data[OUT_ZERO];
}

/* Neither its product with a sum nor its quotient by another such can overflow or underflow. */
static bool is_moderate(float x) {
  return (fabsf(x) < 0x1p45f) & ((fabsf(x) > 0x1p-45f) | (x == 0));
}

/* Dividing each column's parameters spares a division of every output. */
static bool count_in_steps(column_block *block) {
  int fits = block->out_scale > 0 && is_moderate(block->out_scale);
  for (int64_t i = 0; i < block->count; i++) {
    fits &= (int)is_moderate(block->scales[i]) & is_moderate(block->bias[i]);
  }
  if (!fits) return false;
  float divisor = block->out_scale;
  for (int64_t i = 0; i < block->count; i++) block->scales[i] /= divisor, block->bias[i] /= divisor;
  return true;
}

static void read_floats(const epilogue *self, char *data, int64_t stride, int64_t first,
                        int64_t count, float *to) {
  tile line = {.data = data + first * stride, .column_stride = stride};
  tile_load(&self->float_type, &line, 1, count, (char *)to, 0);
}

void epilogue_select(const epilogue *self, const operands *at, const int64_t offsets[],
                     int64_t count, column_block *block) {
  int64_t first = offsets[IN_CHANNELS];
  block->count = count;
  block->out = at->data[OUT] + offsets[OUT];
  block->residual = at->data[RESIDUAL] + offsets[IN_RESIDUAL];
  block->has_weight_zeros = false;
  memset(block->weight_zeros, 0, sizeof block->weight_zeros);
  for (int64_t i = 0; (self->has_weight_zero || self->weight_flip) && i < count; i++) {
    char stored =
        self->has_weight_zero ? at->data[WEIGHT_ZERO][(first + i) * self->zero_stride] : 0;
    block->weight_zeros[i] = (uint32_t)(int8_t)(stored ^ self->weight_flip);
    block->has_weight_zeros |= block->weight_zeros[i] != 0;
  }
  if (!self->has_scales) return;
  float x_scale = *(const float *)at->data[X_SCALE];
  read_floats(self, at->data[WEIGHT_SCALE], self->scale_stride, first, count, block->scales);
  for (int64_t i = 0; i < count; i++) block->scales[i] *= x_scale;
  if (self->has_bias) {
    read_floats(self, at->data[BIAS], self->bias_stride, first, count, block->bias);
  }
  block->counts_steps = self->rounds_directly && count_in_steps(block);
}

int64_t epilogue_locate(const epilogue *self, const column_block *block, int64_t row,
                        tile found[2]) {
  const loop *down = &self->rows.loops[0];
  cursor at;
  cursor_seek(&at, &self->rows, row);
  found[0] = tile_of(block->out + at.offsets[OUT], down, &self->columns, OUT);
  found[1] = tile_of(block->residual + at.offsets[IN_RESIDUAL], down, &self->columns, IN_RESIDUAL);
  return down->extent - at.indices[0];
}

/* The last step of the arithmetic writes straight to a float output whose rows are dense. */
static void scale_sums(const epilogue *self, const column_block *block, tile out, tile residual,
                       int64_t rows, uint32_t *sums) {
  _Alignas(CACHE_LINE) float values[BAND_ELEMENTS], addends[BAND_ELEMENTS];
  int64_t columns = block->count, count = rows * columns;
  tile buffer = {(char *)values, columns * (int64_t)sizeof(float), sizeof(float)};
  bool is_in_place = !self->requantize && out.column_stride == sizeof(float);
  tile result = is_in_place ? out : buffer;
  if (self->add_residual && residual.column_stride != sizeof(float)) {
    tile_load(&self->float_type, &residual, rows, columns, (char *)addends, buffer.row_stride);
    residual = (tile){(char *)addends, buffer.row_stride, sizeof(float)};
  }
  const tile *addend = self->add_residual && !self->activation ? &residual : NULL;
  scaled_sums band = {sums, rows, columns, block->scales, block->bias};
  self->simd->quantizing->rescale(self->activation ? &buffer : &result, &band, addend);
  if (self->activation && !is_in_place && !self->add_residual) {
    convert(self->activation, values, values, count);
  } else if (self->activation) {
    for (int64_t row = 0; row < rows; row++) {
      char *line = tile_from(buffer, row, 0).data, *to = tile_from(result, row, 0).data;
      convert(self->activation, self->add_residual ? line : to, line, columns);
      if (!self->add_residual) continue;
      self->add_residual(to, (const void *[]){line, tile_from(residual, row, 0).data}, columns);
    }
  }
  if (self->requantize) {
    self->requantize(sums, (const void *[]){values, &block->out_scale, &block->out_zero}, count);
    result.data = (char *)sums;
  }
  tile_write(&self->out_type, out, rows, columns, result.data);
}

static void round_sums(const epilogue *self, const column_block *block, tile out, int64_t rows,
                       const uint32_t *sums) {
  _Alignas(CACHE_LINE) char bytes[BAND_ELEMENTS];
  tile result = out.column_stride == 1 ? out : (tile){bytes, block->count, 1};
  byte_rounding rounding = {self->rectifies ? 0 : -UINT8_MAX, block->out_zero ^ self->out_flip,
                            self->out_flip};
  scaled_sums band = {sums, rows, block->count, block->scales, block->bias};
  self->simd->quantizing->requantize(&result, &band, rounding);
  tile_write(&self->out_type, out, rows, block->count, result.data);
}

void epilogue_finish(const epilogue *self, const column_block *block, int64_t first_row,
                     int64_t rows, uint32_t *sums) {
  for (int64_t row = 0, run; row < rows; row += run, sums += run * INTEGER_BLOCK_COLUMNS) {
    tile found[2];
    run = min64(rows - row, epilogue_locate(self, block, first_row + row, found));
    if (self->has_scales && block->counts_steps) {
      round_sums(self, block, found[0], run, sums);
    } else if (self->has_scales) {
      scale_sums(self, block, found[0], found[1], run, sums);
    } else {
      tile_store(&self->out_type, &found[0], run, block->count, (char *)sums,
                 INTEGER_BLOCK_COLUMNS * sizeof *sums);
    }
  }
}
