/* matmul, linear and feed_forward. */
#include "kernels/activation.h"
#include "kernels/gemm.h"
#include "kernels/registry.h"
#include "runtime/host.h"

/* ---- Describing a product ------------------------------------------------------------------ */

/* `tensors` are the operands in gemm.h's order. The bias and the residual may be NULL. */
static dsdk_status describe_product(const simd_path *simd, const dsdk_tensor *const tensors[],
                                    gemm_problem *problem, dsdk_sink *sink) {
  const dsdk_tensor *out = tensors[OUT], *a = tensors[GEMM_A], *b = tensors[GEMM_B];
  const dsdk_tensor *bias = tensors[GEMM_BIAS], *residual = tensors[GEMM_RESIDUAL];
  uint32_t row = out->rank - 2, column = out->rank - 1;
  *problem = (gemm_problem){
      .batch = nest_over(tensors, 3, OUT, ~(only_axis(row) | only_axis(column))),
      .rows = {.extent = out->shape[row],
               .strides = {[OUT] = byte_stride(out, row),
                           [GEMM_A] = byte_stride(a, row),
                           [GEMM_RESIDUAL] = byte_stride(residual, row)}},
      .columns = {.extent = out->shape[column],
                  .strides = {[OUT] = byte_stride(out, column),
                              [GEMM_B] = byte_stride(b, column),
                              [GEMM_BIAS] = byte_stride(bias, 0),
                              [GEMM_RESIDUAL] = byte_stride(residual, column)}},
      .depth = {.extent = a->shape[column],
                .strides = {[GEMM_A] = byte_stride(a, column), [GEMM_B] = byte_stride(b, row)}},
      .has_bias = bias != NULL,
      .has_residual = residual != NULL,
      .b_is_constant = is_constant(b)};
  return format_for_arithmetic(simd, out, &problem->type, sink);
}

/* ---- matmul and linear --------------------------------------------------------------------- */

typedef struct {
  dsdk_executable base;
  gemm gemm;
} matmul_plan;

static dsdk_status run_matmul(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  (void)sink;
  gemm_run(&((const matmul_plan *)base)->gemm, at, NULL);
  return DSDK_OK;
}

/* Computes the transpose of the output, as b^T @ a^T. */
static dsdk_status run_swapped(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  operands given = *at;
  operands_move(&given, GEMM_A, at, GEMM_B);
  operands_move(&given, GEMM_B, at, GEMM_A);
  return run_matmul(base, &given, sink);
}

static loop with_factors_swapped(loop along) {
  int64_t of_a = along.strides[GEMM_A];
  along.strides[GEMM_A] = along.strides[GEMM_B];
  along.strides[GEMM_B] = of_a;
  return along;
}

static void transpose_problem(gemm_problem *problem, const dsdk_tensor *a) {
  loop rows = problem->rows;
  problem->rows = with_factors_swapped(problem->columns);
  problem->columns = with_factors_swapped(rows);
  problem->depth = with_factors_swapped(problem->depth);
  for (int level = 0; level < problem->batch.depth; level++) {
    problem->batch.loops[level] = with_factors_swapped(problem->batch.loops[level]);
  }
  problem->b_is_constant = is_constant(a);
}

static dsdk_status prepare_matmul(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *tensors[MAX_OPERANDS];
  list_operands(call, tensors);
  gemm_problem problem;
  dsdk_status status = describe_product(device->simd, tensors, &problem, sink);
  if (status != DSDK_OK) return status;
  status = find_activation(device->simd, call, problem.type.compute, &problem.activation, sink);
  if (status != DSDK_OK) return status;

  /* Vectors run along the output's rows, so those should be its long, dense direction. */
  bool by_columns =
      problem.columns.extent == 1 || is_transposed(&problem.rows, &problem.columns, OUT);
  bool swapped = by_columns && !problem.has_bias;
  if (swapped) transpose_problem(&problem, tensors[GEMM_A]);
  matmul_plan plan;
  gemm_plan(&plan.gemm, device, &problem);
  plan.base = (dsdk_executable){.run = swapped ? run_swapped : run_matmul, .cost = plan.gemm.cost};
  return kernel_publish(device, call, &plan.base, sizeof plan, plan.gemm.workspace_bytes, prepared,
                        sink);
}

/* ---- feed_forward -------------------------------------------------------------------------- */

enum { X = 1, WEIGHT1, BIAS1, WEIGHT2, BIAS2, RESIDUAL };

/* The rows pass through both products a band at a time, so that the hidden values stay in the
 * last-level cache. Each band reads the weights again, which too few rows would not repay. */
#define HIDDEN_BYTES (2 << 20)
#define FEWEST_BAND_ROWS 256

typedef struct {
  dsdk_executable base;
  gemm first, second;
  loop rows; /* a step is a band */
  int64_t hidden_at;
} feed_forward_plan;

static dsdk_status run_feed_forward(const dsdk_executable *base, const operands *at,
                                    dsdk_sink *sink) {
  (void)sink;
  const feed_forward_plan *plan = (const feed_forward_plan *)base;
  const loop *rows = &plan->rows;
  operands first = *at, second = *at;
  operands_move(&second, GEMM_B, at, WEIGHT2);
  operands_move(&second, GEMM_BIAS, at, BIAS2);
  first.data[OUT] = second.data[GEMM_A] = at->workspace + plan->hidden_at;
  for (int64_t next = 0; next < rows->extent; next += rows->step) {
    /* All bands have one height, so the last may repeat a few rows of its neighbour. */
    int64_t row = min64(next, rows->extent - rows->step);
    first.data[GEMM_A] = at->data[X] + row * rows->strides[X];
    second.data[OUT] = at->data[OUT] + row * rows->strides[OUT];
    second.data[GEMM_RESIDUAL] = at->data[RESIDUAL] + row * rows->strides[RESIDUAL];
    gemm_run(&plan->first, &first, NULL);
    gemm_run(&plan->second, &second, NULL);
  }
  return DSDK_OK;
}

static dsdk_status prepare_feed_forward(dsdk_device *device, const dsdk_call *call,
                                        dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *t[MAX_OPERANDS];
  list_operands(call, t);
  int64_t m = t[X]->shape[0], width = t[WEIGHT1]->shape[1];
  /* An odd number of cache lines to a row spreads the rows over the cache's sets. */
  int64_t pitch = (divide_up(width * element_size(t[OUT]), CACHE_LINE) | 1) * CACHE_LINE;
  dsdk_tensor hidden = {.dtype = t[OUT]->dtype,
                        .rank = 2,
                        .shape = (const int64_t[]){m, width},
                        .strides = (const int64_t[]){pitch / element_size(t[OUT]), 1}};
  const dsdk_tensor *inward[] = {&hidden, t[X], t[WEIGHT1], t[BIAS1], NULL};
  const dsdk_tensor *outward[] = {t[OUT], &hidden, t[WEIGHT2], t[BIAS2], t[RESIDUAL]};
  gemm_problem first, second;
  dsdk_status status = describe_product(device->simd, inward, &first, sink);
  if (status != DSDK_OK) return status;
  status = find_activation(device->simd, call, first.type.compute, &first.activation, sink);
  if (status == DSDK_OK) status = describe_product(device->simd, outward, &second, sink);
  if (status != DSDK_OK) return status;

  int64_t bands = max64(divide_up(m, max64(HIDDEN_BYTES / pitch, FEWEST_BAND_ROWS)), 1);
  feed_forward_plan plan = {.rows = {.extent = m,
                                     .step = divide_up(m, bands),
                                     .strides = {[OUT] = byte_stride(t[OUT], 0),
                                                 [X] = byte_stride(t[X], 0),
                                                 [RESIDUAL] = byte_stride(t[RESIDUAL], 0)}}};
  first.rows.extent = second.rows.extent = plan.rows.step;
  gemm_plan(&plan.first, device, &first);
  gemm_plan(&plan.second, device, &second);
  plan.hidden_at = max64(plan.first.workspace_bytes, plan.second.workspace_bytes);
  plan.base = (dsdk_executable){.run = run_feed_forward,
                                .cost = bands * (plan.first.cost + plan.second.cost)};
  return kernel_publish(device, call, &plan.base, sizeof plan,
                        plan.hidden_at + plan.rows.step * pitch, prepared, sink);
}

const dsdk_kernel matmul_kernels[] = {
    KERNEL("matmul", prepare_matmul, NULL),
    KERNEL("linear", prepare_matmul, NULL),
    KERNEL("feed_forward", prepare_feed_forward, NULL),
    {0},
};
