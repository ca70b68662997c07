/* matmul and linear. */
#include "kernels/gemm.h"
#include "kernels/registry.h"

typedef struct {
  dsdk_executable base;
  bool swapped; /* the gemm computes the transpose of the output, as b^T @ a^T */
  gemm gemm;
} matmul_plan;

static dsdk_status run_matmul(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  (void)sink;
  const matmul_plan *plan = (const matmul_plan *)base;
  operands given = *at;
  if (plan->swapped) {
    given.data[GEMM_A] = at->data[GEMM_B];
    given.data[GEMM_B] = at->data[GEMM_A];
  }
  gemm_run(&plan->gemm, base->pool, &given, NULL);
  return DSDK_OK;
}

static dsdk_status describe_product(const simd_path *simd, const dsdk_call *call,
                                    gemm_problem *problem, dsdk_sink *sink) {
  const dsdk_tensor *out = call->outputs[0], *a = call->inputs[0], *b = call->inputs[1];
  const dsdk_tensor *tensors[] = {[OUT] = out, [GEMM_A] = a, [GEMM_B] = b};
  uint32_t row = out->rank - 2, column = out->rank - 1;
  *problem = (gemm_problem){
      .batch = nest_over(tensors, 3, OUT, ~(only_axis(row) | only_axis(column))),
      .rows = {.extent = out->shape[row],
               .strides = {[OUT] = byte_stride(out, row), [GEMM_A] = byte_stride(a, row)}},
      .columns = {.extent = out->shape[column],
                  .strides = {[OUT] = byte_stride(out, column), [GEMM_B] = byte_stride(b, column)}},
      .depth = {.extent = a->shape[column],
                .strides = {[GEMM_A] = byte_stride(a, column), [GEMM_B] = byte_stride(b, row)}}};
  return format_for_arithmetic(simd, out, &problem->type, sink);
}

static loop with_factors_swapped(loop along) {
  int64_t of_a = along.strides[GEMM_A];
  along.strides[GEMM_A] = along.strides[GEMM_B];
  along.strides[GEMM_B] = of_a;
  return along;
}

static void transpose_problem(gemm_problem *problem) {
  loop rows = problem->rows;
  problem->rows = with_factors_swapped(problem->columns);
  problem->columns = with_factors_swapped(rows);
  problem->depth = with_factors_swapped(problem->depth);
  for (int level = 0; level < problem->batch.depth; level++) {
    problem->batch.loops[level] = with_factors_swapped(problem->batch.loops[level]);
  }
}

static dsdk_status publish(dsdk_device *device, const dsdk_call *call, gemm_problem *problem,
                           dsdk_prepared *prepared, dsdk_sink *sink) {
  /* Vectors run along the output's rows, so those should be its long, dense direction. */
  bool by_columns =
      problem->columns.extent == 1 || is_transposed(&problem->rows, &problem->columns, OUT);
  matmul_plan plan = {.swapped = by_columns && !problem->has_bias};
  if (plan.swapped) transpose_problem(problem);
  gemm_plan(&plan.gemm, device, problem);
  plan.base = (dsdk_executable){.run = run_matmul, .cost = plan.gemm.cost};
  return kernel_publish(device, call, &plan.base, sizeof plan, plan.gemm.workspace_bytes, prepared,
                        sink);
}

static dsdk_status prepare_matmul(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  gemm_problem problem;
  dsdk_status status = describe_product(device->simd, call, &problem, sink);
  return status == DSDK_OK ? publish(device, call, &problem, prepared, sink) : status;
}

static dsdk_status find_activation(map_routine *const maps[], const char *name,
                                   map_routine **routine, dsdk_sink *sink) {
  const struct {
    const char *name;
    map_routine *routine;
  } activations[] = {{"none", NULL},
                     {"relu", maps[MAP_RELU]},
                     {"gelu", maps[MAP_GELU]},
                     {"gelu_tanh", maps[MAP_GELU_TANH]}};
  for (size_t i = 0; i < sizeof activations / sizeof *activations; i++) {
    if (strcmp(name, activations[i].name) != 0) continue;
    *routine = activations[i].routine;
    return DSDK_OK;
  }
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "the activation %s is not fused", name);
}

static dsdk_status prepare_linear(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  gemm_problem problem;
  dsdk_status status = describe_product(device->simd, call, &problem, sink);
  if (status != DSDK_OK) return status;
  status = find_activation(device->simd->maps[problem.type.compute],
                           call->attributes[0]->string_value, &problem.activation, sink);
  if (status != DSDK_OK) return status;
  if (call->inputs[3]) return dsdk_fail(sink, DSDK_UNSUPPORTED, "the residual is not fused");
  const dsdk_tensor *bias = call->inputs[2];
  problem.has_bias = bias != NULL;
  if (bias) problem.columns.strides[GEMM_BIAS] = byte_stride(bias, 0);
  return publish(device, call, &problem, prepared, sink);
}

const dsdk_kernel matmul_kernels[] = {
    KERNEL("matmul", prepare_matmul, NULL),
    KERNEL("linear", prepare_linear, NULL),
    {0},
};
