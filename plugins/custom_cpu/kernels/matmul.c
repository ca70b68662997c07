/* matmul, linear and the feed-forward layers. */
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
  TRY(describe_product(device->simd, tensors, &problem, sink));
  TRY(find_activation(device->simd, call, problem.type.compute, &problem.activation, sink));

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

/* ---- feed_forward and gated_feed_forward --------------------------------------------------- */

#define X 1
#define ABSENT (CALL_OPERANDS - 1) /* a position that neither op uses */

/* The positions of a layer's operands. With a gate, that is the first weight. */
typedef struct {
  int up, weight1, bias1, weight2, bias2, residual;
} layer_operands;

static const layer_operands plain_layer = {
    .up = ABSENT, .weight1 = 2, .bias1 = 3, .weight2 = 4, .bias2 = 5, .residual = 6};
static const layer_operands gated_layer = {
    .up = 3, .weight1 = 2, .bias1 = ABSENT, .weight2 = 4, .bias2 = ABSENT, .residual = 5};

/* The rows pass through all products a band at a time, so that the hidden values stay in the
 * last-level cache. Each band reads the weights again, which too few rows would not repay. */
#define HIDDEN_BYTES (2 << 20)
#define FEWEST_BAND_ROWS 256

typedef struct {
  dsdk_executable base;
  const layer_operands *positions;
  gemm up, first, second;
  loop rows; /* a step is a band; the strides are those of gemm.h's operands */
  int64_t hidden_at, up_at;
} feed_forward_plan;

static void multiply(const gemm *plan, const operands *at, char *out, char *a, int weight, int bias,
                     char *residual) {
  operands given = *at;
  operands_move(&given, GEMM_B, at, weight);
  operands_move(&given, GEMM_BIAS, at, bias);
  given.data[OUT] = out;
  given.data[GEMM_A] = a;
  given.data[GEMM_RESIDUAL] = residual;
  gemm_run(plan, &given, NULL);
}

static dsdk_status run_feed_forward(const dsdk_executable *base, const operands *at,
                                    dsdk_sink *sink) {
  const feed_forward_plan *plan = (const feed_forward_plan *)base;
  const layer_operands *of = plan->positions;
  const loop *rows = &plan->rows;
  char *hidden = at->workspace + plan->hidden_at, *up = at->workspace + plan->up_at;
  for (int64_t next = 0; next < rows->extent; next += rows->step) {
    /* All bands have one height, so the last may repeat a few rows of its neighbour. */
    int64_t row = min64(next, rows->extent - rows->step);
    char *x = at->data[X] + row * rows->strides[GEMM_A];
    char *out = at->data[OUT] + row * rows->strides[OUT];
    char *residual = at->data[of->residual] + row * rows->strides[GEMM_RESIDUAL];
    if (of->up != ABSENT) multiply(&plan->up, at, up, x, of->up, ABSENT, up);
    multiply(&plan->first, at, hidden, x, of->weight1, of->bias1, up);
    multiply(&plan->second, at, out, hidden, of->weight2, of->bias2, residual);
  }
  return DSDK_OK;
}

static dsdk_status prepare_feed_forward(dsdk_device *device, const dsdk_call *call,
                                        dsdk_prepared *prepared, dsdk_sink *sink) {
  const layer_operands *of = call->kernel_data;
  const dsdk_tensor *t[CALL_OPERANDS];
  for (uint32_t i = 0; i < CALL_OPERANDS; i++) t[i] = operand_of(call, i);
  bool gates = t[of->up] != NULL;
  int64_t m = t[X]->shape[0], width = t[of->weight1]->shape[1];
  int64_t pitch = spread_pitch(width * element_size(t[OUT]));
  dsdk_tensor hidden = {.dtype = t[OUT]->dtype,
                        .rank = 2,
                        .shape = (const int64_t[]){m, width},
                        .strides = (const int64_t[]){pitch / element_size(t[OUT]), 1}};
  const dsdk_tensor *upward[] = {&hidden, t[X], t[of->up], NULL, NULL};
  const dsdk_tensor *inward[] = {&hidden, t[X], t[of->weight1], t[of->bias1],
                                 gates ? &hidden : NULL};
  const dsdk_tensor *outward[] = {t[OUT], &hidden, t[of->weight2], t[of->bias2], t[of->residual]};
  gemm_problem up, first, second;
  TRY(describe_product(device->simd, inward, &first, sink));
  TRY(find_activation(device->simd, call, first.type.compute, &first.activation, sink));
  TRY(describe_product(device->simd, outward, &second, sink));
  if (gates) TRY(describe_product(device->simd, upward, &up, sink));

  int64_t bands = max64(divide_up(m, max64(HIDDEN_BYTES / pitch, FEWEST_BAND_ROWS)), 1);
  feed_forward_plan plan = {.positions = of, .rows = second.rows};
  plan.rows.step = divide_up(m, bands);
  plan.rows.strides[GEMM_A] = first.rows.strides[GEMM_A];
  first.gates = gates;
  up.rows.extent = first.rows.extent = second.rows.extent = plan.rows.step;
  if (gates) gemm_plan(&plan.up, device, &up);
  gemm_plan(&plan.first, device, &first);
  gemm_plan(&plan.second, device, &second);
  int64_t used = max64(plan.first.workspace_bytes, plan.second.workspace_bytes);
  used = max64(used, plan.up.workspace_bytes);
  plan.hidden_at = reserve(&used, plan.rows.step * pitch);
  plan.up_at = reserve(&used, gates ? plan.rows.step * pitch : 0);
  plan.base = (dsdk_executable){
      .run = run_feed_forward, .cost = bands * (plan.up.cost + plan.first.cost + plan.second.cost)};
  return kernel_publish(device, call, &plan.base, sizeof plan, used, prepared, sink);
}

const dsdk_kernel matmul_kernels[] = {
    KERNEL("matmul", prepare_matmul, NULL),
    KERNEL("linear", prepare_matmul, NULL),
    KERNEL("feed_forward", prepare_feed_forward, &plain_layer),
    KERNEL("gated_feed_forward", prepare_feed_forward, &gated_layer),
    {0},
};
