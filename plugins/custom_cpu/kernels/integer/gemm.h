/* Batches of 8-bit products, (x - x_zero) @ (weight - weight_zero), each with its epilogue.
 *
 * The inner loops multiply the values as they are. The zero points are taken out afterwards, with
 * the sums of the weight's columns and of x's rows, so a packed weight does not depend on them. */
#pragma once

#include "kernels/integer/epilogue.h"
#include "kernels/integer/panels.h"

typedef struct integer_gemm integer_gemm;

/* Finds up to BAND_ROWS rows of x, from `first` on, as they are stored and with dense terms: where
 * they are, or written to `buffer`. `x` is the batch's matrix, and `zero` its stored zero point. */
typedef tile row_source(const integer_gemm *self, char *x, uint8_t zero, int64_t first,
                        int64_t count, tile buffer);

/* The start of such a kernel's plan. The kernel fills in the first part. */
struct integer_gemm {
  dsdk_executable base;
  row_source *source;
  bool finds_in_place; /* whether the source never uses its buffer */
  epilogue epilogue;   /* whose columns are those of one group */
  weight_layout weight;
  bool keeps_weight; /* which is constant. The batch's innermost loop then counts its groups. */

  dsdk_device *device;
  loop_nest blocks; /* columns, rows, and then the batch */
  /* Where each buffer lies in a thread's share of the workspace. */
  int64_t rows_at, row_sums_at, source_at, panels_at, slot_bytes;
  work_split work;
};

/* Adds to the plan's cost, and returns the bytes of the workspace. */
int64_t integer_gemm_plan(integer_gemm *self, dsdk_device *device, const loop_nest *batch);
void integer_gemm_run(const integer_gemm *self, const operands *at);
