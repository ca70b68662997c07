/* softmax, log_softmax, layer_norm and rms_norm. They pass over a line several times, so lines that
 * are not dense are staged whole, in the workspace. */
#include "kernels/kernel.h"
#include "kernels/registry.h"
#include "kernels/tile.h"
#include "runtime/host.h"

enum { X = 1, WEIGHT, BIAS };

#define ELEMENT_COST 4
#define GROUP_ELEMENTS 4096
#define TRANSPOSED_LINES 16 /* lines that lie side by side are staged a cache line at a time */

/* An optional 1-d operand. */
typedef struct {
  bool present;
  int64_t stride;
  int64_t staged_at; /* its place in the workspace, or -1 if it is used where it is */
} line_operand;

typedef struct {
  dsdk_executable base;
  norm_routine *routine;
  format type;
  loop_nest lines; /* an iteration is a group of lines */
  loop along;
  double epsilon;
  line_operand weight, bias;
  int64_t slot_bytes; /* each thread's share of the workspace; 0 if no line is staged */
} norm_plan;

typedef struct {
  const norm_plan *plan;
  const operands *at;
  norm_parameters parameters;
} norm_job;

static void normalize_lines(void *context, int64_t begin, int64_t end, int slot) {
  const norm_job *job = context;
  const norm_plan *plan = job->plan;
  const loop *across = &plan->lines.loops[0], *along = &plan->along;
  int64_t length = along->extent;
  char *buffer = plan->slot_bytes ? job->at->workspace + slot * plan->slot_bytes : NULL;
  cursor at;
  cursor_seek(&at, &plan->lines, begin);
  for (int64_t group = begin; group < end; group++, cursor_next(&at, &plan->lines)) {
    int64_t rows = cursor_span(&at, &plan->lines, 0);
    tile x = tile_of(job->at->data[X] + at.offsets[X], across, along, X);
    tile out = tile_of(job->at->data[OUT] + at.offsets[OUT], across, along, OUT);
    const char *values = tile_read(&plan->type, x, rows, length, buffer);
    char *results = tile_target(&plan->type, out, rows, length, buffer);
    plan->routine(results, values, rows, length, &job->parameters);
    tile_write(&plan->type, out, rows, length, results);
  }
}

static const void *read_line(const norm_plan *plan, const line_operand *operand, char *data,
                             char *workspace) {
  if (!operand->present) return NULL;
  if (operand->staged_at < 0) return data;
  tile line = {.data = data, .column_stride = operand->stride};
  return tile_read(&plan->type, line, 1, plan->along.extent, workspace + operand->staged_at);
}

static dsdk_status run_norm(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const norm_plan *plan = (const norm_plan *)base;
  norm_parameters parameters = {
      .weight = read_line(plan, &plan->weight, at->data[WEIGHT], at->workspace),
      .bias = read_line(plan, &plan->bias, at->data[BIAS], at->workspace),
      .epsilon = plan->epsilon};
  pool_run(base->pool, base->work, base->range, &(norm_job){plan, at, parameters});
  return DSDK_OK;
}

/* For one group of lines that needs no staging, which is the usual small op. */
static dsdk_status run_whole(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const norm_plan *plan = (const norm_plan *)base;
  norm_parameters parameters = {.weight = plan->weight.present ? at->data[WEIGHT] : NULL,
                                .bias = plan->bias.present ? at->data[BIAS] : NULL,
                                .epsilon = plan->epsilon};
  plan->routine(at->data[OUT], at->data[X], plan->lines.loops[0].extent, plan->along.extent,
                &parameters);
  return DSDK_OK;
}

/* Adds to `*workspace` what it takes to stage the operand. */
static line_operand plan_line(const format *type, const dsdk_tensor *tensor, int64_t *workspace) {
  if (!tensor) return (line_operand){.present = false};
  line_operand operand = {.present = true, .stride = byte_stride(tensor, 0), .staged_at = -1};
  if (!is_direct(type, (tile){.column_stride = operand.stride}, 1, tensor->shape[0])) {
    operand.staged_at = reserve(workspace, tensor->shape[0] * type->compute_size);
  }
  return operand;
}

static dsdk_status prepare_norm(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  norm_op op = *(const norm_op *)call->kernel_data;
  const dsdk_tensor *tensors[] = {[OUT] = call->outputs[0], [X] = call->inputs[0]};
  const dsdk_attribute *attribute = call->attributes[0];
  bool has_weights = op == NORM_LAYER || op == NORM_RMS;
  uint32_t axis = has_weights ? tensors[X]->rank - 1 : (uint32_t)attribute->int_value;
  norm_plan plan = {.lines = nest_over(tensors, 2, X, ~only_axis(axis)),
                    .along = loop_along(tensors, 2, X, axis)};
  TRY(format_for_arithmetic(device->simd, tensors[X], &plan.type, sink));
  plan.routine = device->simd->norms[plan.type.compute][op];
  if (!plan.routine) return unsupported_dtype(tensors[X], sink);

  loop *across = &plan.lines.loops[0];
  int64_t length = plan.along.extent;
  int64_t fewest = is_transposed(across, &plan.along, X) ? TRANSPOSED_LINES : 1;
  across->step = max64(min64(across->extent, max64(GROUP_ELEMENTS / max64(length, 1), fewest)), 1);
  int64_t group_cost = across->step * length * ELEMENT_COST;
  plan.base = split_plan(normalize_lines, nest_iterations(&plan.lines), group_cost);
  plan.base.run = run_norm;

  for (int i = OUT; i <= X; i++) {
    if (is_direct(&plan.type, tile_of(NULL, across, &plan.along, i), across->step, length))
      continue;
    plan.slot_bytes = round_up(across->step * length * plan.type.compute_size, CACHE_LINE);
  }
  int64_t workspace = plan.slot_bytes * pool_slots(device->pool, plan.base.work);
  if (has_weights) {
    plan.epsilon = attribute->float_value;
    plan.weight = plan_line(&plan.type, operand_of(call, WEIGHT), &workspace);
    plan.bias = plan_line(&plan.type, operand_of(call, BIAS), &workspace);
  }
  if (plan.base.work.count == 1 && workspace == 0) plan.base.run = run_whole;
  return kernel_publish(device, call, &plan.base, sizeof plan, workspace, prepared, sink);
}

const dsdk_kernel normalization_kernels[] = {
    KERNEL("softmax", prepare_norm, &(const norm_op){NORM_SOFTMAX}),
    KERNEL("log_softmax", prepare_norm, &(const norm_op){NORM_LOG_SOFTMAX}),
    KERNEL("layer_norm", prepare_norm, &(const norm_op){NORM_LAYER}),
    KERNEL("rms_norm", prepare_norm, &(const norm_op){NORM_RMS}),
    {0},
};
