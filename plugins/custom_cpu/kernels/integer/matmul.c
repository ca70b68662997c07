/* integer_matmul and quantized_linear. */
#include "kernels/integer/gemm.h"
#include "kernels/registry.h"

typedef struct {
  integer_gemm gemm;
  int64_t row_stride, term_stride; /* of x */
} matmul_plan;

static tile find_rows(const integer_gemm *gemm, char *x, uint8_t zero, int64_t first, int64_t count,
                      tile buffer) {
  const matmul_plan *plan = (const matmul_plan *)gemm;
  int64_t terms = term_count(&gemm->weight);
  tile rows = tile_from((tile){x, plan->row_stride, plan->term_stride}, first, 0);
  if (gemm->finds_in_place) return rows;
  gemm->device->simd->copy(&buffer, &rows, count, terms, 1);
  return buffer;
}

static dsdk_status run_matmul(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  integer_gemm_run((const integer_gemm *)base, at);
  return DSDK_OK;
}

static dsdk_status prepare_matmul(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *tensors[MAX_OPERANDS];
  list_operands(call, tensors);
  const dsdk_tensor *x = tensors[X], *weight = tensors[WEIGHT];
  uint32_t row = x->rank - 2, column = row + 1;
  weight_layout layout = {.groups.extent = 1,
                          .down.extent = 1,
                          .across.extent = 1,
                          .channels = {weight->shape[row], byte_stride(weight, row)},
                          .columns = {weight->shape[column], byte_stride(weight, column)},
                          .flip = flip_to_signed(weight)};
  matmul_plan plan = {.gemm = {.base.run = run_matmul,
                               .source = find_rows,
                               .finds_in_place = x->shape[column] <= 1 || x->strides[column] == 1,
                               .weight = layout,
                               .keeps_weight = is_constant(weight)},
                      .row_stride = byte_stride(x, row),
                      .term_stride = byte_stride(x, column)};
  TRY(epilogue_plan(&plan.gemm.epilogue, device->simd, call, only_axis(row), column, sink));
  loop_nest batch = nest_over(tensors, WEIGHT + 1, OUT, ~(only_axis(row) | only_axis(column)));
  for (int level = 0; level < batch.depth; level++) {
    plan.gemm.keeps_weight &= batch.loops[level].strides[WEIGHT] == 0;
  }
  int64_t workspace_bytes = integer_gemm_plan(&plan.gemm, device, &batch);
  return kernel_publish(device, call, &plan.gemm.base, sizeof plan, workspace_bytes, prepared,
                        sink);
}

const dsdk_kernel integer_matmul_kernels[] = {
    KERNEL("integer_matmul", prepare_matmul, NULL),
    KERNEL("quantized_linear", prepare_matmul, NULL),
    {0},
};
