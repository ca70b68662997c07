/* From the exact sums of an 8-bit product to its output: the scales, the bias, the activation, the
 * residual and requantisation, all while the sums are in the L1 cache. */
#pragma once

#include "kernels/integer/operands.h"

/* Sums come in bands of at most this many rows, which are INTEGER_BLOCK_COLUMNS apart. */
#define BAND_ROWS 24 /* whole strips, in every form */
#define BAND_ELEMENTS (BAND_ROWS * INTEGER_BLOCK_COLUMNS)

/* The output is seen as a matrix with a column for each channel. */
typedef struct {
  const simd_path *simd;
  loop_nest rows; /* each step is 1 */
  loop columns;
  format out_type, float_type;
  bool has_x_zero, has_weight_zero, has_scales, has_bias;
  bool rounds_directly, rectifies; /* only a ReLU may stand between the sums and their bytes */
  uint8_t x_flip, weight_flip, out_flip;
  int64_t zero_stride, scale_stride, bias_stride;      /* from one channel to the next */
  map_routine *activation, *add_residual, *requantize; /* or NULL */
} epilogue;

/* The output's rows run along `row_axes`, in row-major order, and its channels along `axis`. */
dsdk_status epilogue_plan(epilogue *self, const simd_path *simd, const dsdk_call *call,
                          axis_set row_axes, uint32_t axis, dsdk_sink *sink);

/* The loop along an axis of the output, with the strides of the output and the residual. */
loop output_loop(const dsdk_call *call, uint32_t axis);

/* The zero point of x as it is stored. */
static inline uint8_t x_zero_of(const epilogue *self, const operands *at) {
  return self->has_x_zero ? *(const uint8_t *)at->data[X_ZERO] : 0;
}

/* What one task knows of its columns. */
typedef struct {
  int64_t count;
  char *out, *residual; /* their first rows */
  /* After the flips. Those past `count` are zero. */
  uint32_t x_zero, weight_zeros[INTEGER_BLOCK_COLUMNS];
  bool has_weight_zeros; /* that are not zero */
  _Alignas(CACHE_LINE) float scales[INTEGER_BLOCK_COLUMNS], bias[INTEGER_BLOCK_COLUMNS];
  float out_scale;
  uint8_t out_zero;
  bool counts_steps; /* whether `scales` and `bias` are already divided by `out_scale` */
} column_block;

/* Readies a block for any number of calls of epilogue_select. */
void epilogue_begin(const epilogue *self, const operands *at, column_block *block);

/* Moves it to `count` columns. `offsets` are those of a cursor at the first. */
void epilogue_select(const epilogue *self, const operands *at, const int64_t offsets[],
                     int64_t count, column_block *block);

/* Finds the output and the residual from `row` on. Returns for how many rows those tiles hold. */
int64_t epilogue_locate(const epilogue *self, const column_block *block, int64_t row,
                        tile found[2]);

/* Writes the output of a band. The sums are lost. */
void epilogue_finish(const epilogue *self, const column_block *block, int64_t first_row,
                     int64_t rows, uint32_t *sums);
