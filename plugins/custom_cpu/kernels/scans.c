/* Ops that walk along one axis in order: cumsum, argmax and argmin. */
#include "kernels/kernel.h"
#include "kernels/registry.h"
#include "kernels/tile.h"

#define X 1
#define ELEMENT_COST 4

typedef struct {
  dsdk_executable base;
  scan_routine *routine;
  bool running; /* there is an output for each element, not one for each line */
  format type, out_type;
  loop_nest lines; /* an iteration is a group of lines */
  loop along;
} scan_plan;

static void scan_lines(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const scan_plan *plan = job->plan;
  const loop *across = &plan->lines.loops[0], *along = &plan->along;
  tile_buffer staged, results, state;
  cursor at;
  cursor_seek(&at, &plan->lines, begin);
  for (int64_t group = begin; group < end; group++, cursor_next(&at, &plan->lines)) {
    int64_t rows = cursor_span(&at, &plan->lines, 0);
    tile x = tile_of(job->at->data[X] + at.offsets[X], across, along, X);
    tile out = tile_of(job->at->data[OUT] + at.offsets[OUT], across, along, OUT);
    for (int64_t start = 0; start < along->extent; start += along->step) {
      int64_t span = min64(along->step, along->extent - start);
      const char *values = tile_read(&plan->type, tile_from(x, 0, start), rows, span, staged.bytes);
      plan->routine(results.bytes, values, rows, span, start, state.bytes);
      if (plan->running) {
        tile_write(&plan->out_type, tile_from(out, 0, start), rows, span, results.bytes);
      }
    }
    if (!plan->running) tile_write(&plan->out_type, out, rows, 1, results.bytes);
  }
}

/* Whether one call of the routine does it all, which is the usual small op. */
static bool is_small_and_dense(const scan_plan *plan) {
  const loop *across = &plan->lines.loops[0], *along = &plan->along;
  int64_t outputs = plan->running ? along->extent : 1;
  return plan->base.work.count == 1 && along->step == along->extent &&
         is_direct(&plan->type, tile_of(NULL, across, along, X), across->extent, along->extent) &&
         is_direct(&plan->out_type, tile_of(NULL, across, along, OUT), across->extent, outputs);
}

static dsdk_status run_whole(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const scan_plan *plan = (const scan_plan *)base;
  tile_buffer state;
  plan->routine(at->data[OUT], at->data[X], plan->lines.loops[0].extent, plan->along.extent, 0,
                state.bytes);
  return DSDK_OK;
}

static dsdk_status prepare_scan(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  scan_op op = *(const scan_op *)call->kernel_data;
  const dsdk_tensor *tensors[] = {[OUT] = call->outputs[0], [X] = call->inputs[0]};
  uint32_t axis = (uint32_t)call->attributes[0]->int_value;
  scan_plan plan = {.running = op == SCAN_SUM,
                    .lines = nest_over(tensors, 2, X, ~only_axis(axis)),
                    .along = loop_along(tensors, 2, X, axis)};
  TRY(format_for_arithmetic(device->simd, tensors[X], &plan.type, sink));
  plan.out_type = plan.running ? plan.type : format_for_moving(device->simd, tensors[OUT]);
  plan.routine = device->simd->scans[plan.type.compute][op];

  loop *across = &plan.lines.loops[0];
  choose_tile(across, &plan.along, TILE_ELEMENTS, is_transposed(across, &plan.along, X));
  int64_t group_cost = across->step * plan.along.extent * ELEMENT_COST;
  plan.base = split_plan(scan_lines, nest_iterations(&plan.lines), group_cost);
  if (is_small_and_dense(&plan)) plan.base.run = run_whole;
  return kernel_publish(device, call, &plan.base, sizeof plan, 0, prepared, sink);
}

const dsdk_kernel scan_kernels[] = {
    KERNEL("cumsum", prepare_scan, &(const scan_op){SCAN_SUM}),
    KERNEL("argmax", prepare_scan, &(const scan_op){SCAN_ARGMAX}),
    KERNEL("argmin", prepare_scan, &(const scan_op){SCAN_ARGMIN}),
    {0},
};
