/* sum, prod, max, min and mean over any axes.
 *
 * Outputs are made in groups. One step of a group reads a tile with a row for each output, and
 * folds each row. Steps are combined pairwise, which keeps long sums accurate. The order depends
 * on the layout alone, so the number of threads never changes a result. */
#include "kernels/kernel.h"
#include "kernels/registry.h"
#include "kernels/tile.h"

#define X 1
#define SEQUENTIAL_STEPS 32 /* longer runs of steps are halved */
#define ENOUGH_TASKS 32     /* with fewer groups than this, their steps are split into parts */

typedef struct {
  fold_op fold;
  map_op combine;
  bool averages;
} reduction_op;

typedef struct {
  dsdk_executable base;
  const reduction_op *op;
  format type;
  fold_routine *fold;
  map_routine *combine;
  map_routine *from_uint8;
  loop_nest kept;    /* an iteration is a group */
  loop_nest reduced; /* an iteration is a step */
  int64_t terms, groups, steps;
  int64_t parts; /* of each group's steps; if more than 1, their results meet in the workspace */
  work_split work;
} reduction_plan;

static void combine(const reduction_plan *plan, char *totals, const char *values, int64_t width) {
  plan->combine(totals, (const void *[]){totals, values}, width);
}

/* Not inlined, so that the recursion below does not hold these buffers at each level. */
__attribute__((noinline)) static void reduce_in_order(const reduction_plan *plan, char *x,
                                                      int64_t width, int64_t begin, int64_t end,
                                                      char *totals) {
  tile_buffer staged, folded;
  cursor at;
  cursor_seek(&at, &plan->reduced, begin);
  for (int64_t step = begin; step < end; step++, cursor_next(&at, &plan->reduced)) {
    int64_t span = cursor_span(&at, &plan->reduced, 0);
    tile piece = tile_of(x + at.offsets[X], &plan->kept.loops[0], &plan->reduced.loops[0], X);
    const char *values = tile_read(&plan->type, piece, width, span, staged.bytes);
    if (step == begin) {
      plan->fold(totals, values, width, span);
    } else if (span == 1) {
      combine(plan, totals, values, width);
    } else {
      plan->fold(folded.bytes, values, width, span);
      combine(plan, totals, folded.bytes, width);
    }
  }
}

static void reduce_steps(const reduction_plan *plan, char *x, int64_t width, int64_t begin,
                         int64_t end, char *totals) {
  if (end - begin <= SEQUENTIAL_STEPS) {
    reduce_in_order(plan, x, width, begin, end, totals);
    return;
  }
  tile_buffer second_half;
  int64_t middle = begin + (end - begin) / 2;
  reduce_steps(plan, x, width, begin, middle, totals);
  reduce_steps(plan, x, width, middle, end, second_half.bytes);
  combine(plan, totals, second_half.bytes, width);
}

static void fill_with_identity(const reduction_plan *plan, char *totals, int64_t width) {
  uint8_t identities[TILE_ELEMENTS];
  memset(identities, plan->op->fold == FOLD_PRODUCT, sizeof identities);
  convert(plan->from_uint8, totals, identities, width);
}

static void divide_by_terms(const reduction_plan *plan, char *totals, int64_t width) {
  double terms = (double)plan->terms;
  for (int64_t i = 0; i < width; i++) {
    if (plan->type.compute == TYPE_FLOAT32) {
      ((float *)totals)[i] = (float)(((float *)totals)[i] / terms);
    } else {
      ((double *)totals)[i] /= terms;
    }
  }
}

static char *part_result(const kernel_job *job, int64_t task) {
  const reduction_plan *plan = job->plan;
  return job->at->workspace + task * plan->kept.loops[0].step * plan->type.compute_size;
}

static void reduce_parts(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const reduction_plan *plan = job->plan;
  for (int64_t task = begin; task < end; task++) {
    cursor at;
    cursor_seek(&at, &plan->kept, task / plan->parts);
    int64_t part = task % plan->parts;
    reduce_steps(plan, job->at->data[X] + at.offsets[X], cursor_span(&at, &plan->kept, 0),
                 plan->steps * part / plan->parts, plan->steps * (part + 1) / plan->parts,
                 part_result(job, task));
  }
}

static void reduce_groups(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const reduction_plan *plan = job->plan;
  tile_buffer buffer;
  cursor at;
  cursor_seek(&at, &plan->kept, begin);
  for (int64_t group = begin; group < end; group++, cursor_next(&at, &plan->kept)) {
    int64_t width = cursor_span(&at, &plan->kept, 0);
    char *totals = buffer.bytes;
    if (plan->terms == 0) {
      fill_with_identity(plan, totals, width);
    } else if (plan->parts == 1) {
      reduce_steps(plan, job->at->data[X] + at.offsets[X], width, 0, plan->steps, totals);
    } else {
      totals = part_result(job, group * plan->parts);
      for (int64_t part = 1; part < plan->parts; part++) {
        combine(plan, totals, part_result(job, group * plan->parts + part), width);
      }
    }
    if (plan->op->averages) divide_by_terms(plan, totals, width);
    tile out = {.data = job->at->data[OUT] + at.offsets[OUT],
                .column_stride = plan->kept.loops[0].strides[OUT]};
    tile_write(&plan->type, out, 1, width, totals);
  }
}

static dsdk_status run_reduction(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const reduction_plan *plan = (const reduction_plan *)base;
  kernel_job job = {plan, at};
  pool_run(base->pool, plan->work, plan->parts == 1 ? reduce_groups : reduce_parts, &job);
  if (plan->parts > 1) reduce_groups(&job, 0, plan->groups, 0);
  return DSDK_OK;
}

static void choose_steps(const format *type, loop *kept, loop *reduced) {
  bool transposed = is_transposed(kept, reduced, X);
  if (transposed && kept->extent >= min64(reduced->extent, 16)) {
    /* The outputs' terms lie side by side in memory, so a step takes one term of each. */
    kept->step = min64(kept->extent, TILE_ELEMENTS);
    return;
  }
  choose_tile(kept, reduced, TILE_ELEMENTS, transposed);
  bool whole_rows = kept->extent > 1 && reduced->step == reduced->extent;
  if (whole_rows && is_direct(type, tile_of(NULL, kept, reduced, X), 2, reduced->extent)) {
    /* Nothing is staged, so only the results must fit a buffer. */
    kept->step = min64(min64(kept->extent, TILE_ELEMENTS), SMALL_COST / 2 / reduced->step);
  }
}

static dsdk_status prepare_reduction(dsdk_device *device, const dsdk_call *call,
                                     dsdk_prepared *prepared, dsdk_sink *sink) {
  const simd_path *simd = device->simd;
  const dsdk_tensor *tensors[] = {[OUT] = call->outputs[0], [X] = call->inputs[0]};
  reduction_plan plan = {.op = call->kernel_data, .terms = 1, .parts = 1};
  TRY(format_for_arithmetic(simd, tensors[X], &plan.type, sink));
  plan.fold = simd->folds[plan.type.compute][plan.op->fold];
  plan.combine = simd->maps[plan.type.compute][plan.op->combine];
  plan.from_uint8 = simd->conversions[TYPE_UINT8][plan.type.compute];

  axis_set axes = 0;
  for (uint64_t i = 0; i < call->attributes[0]->int_count; i++) {
    axes |= only_axis(call->attributes[0]->ints[i]);
    plan.terms *= tensors[X]->shape[call->attributes[0]->ints[i]];
  }
  plan.kept = nest_over(tensors, 2, X, ~axes);
  plan.reduced = nest_over(tensors, 2, X, axes);
  choose_steps(&plan.type, &plan.kept.loops[0], &plan.reduced.loops[0]);
  plan.groups = nest_iterations(&plan.kept);
  plan.steps = nest_iterations(&plan.reduced);

  int64_t width = plan.kept.loops[0].step, group_cost = width * max64(plan.terms, 1);
  if (plan.groups > 0 && plan.groups < ENOUGH_TASKS) {
    plan.parts = max64(min64(ENOUGH_TASKS / plan.groups, group_cost / SMALL_COST), 1);
  }
  plan.work = split_work(plan.groups * plan.parts, group_cost / plan.parts);
  plan.base = (dsdk_executable){.run = run_reduction, .cost = plan.groups * group_cost};
  int64_t workspace = plan.parts > 1 ? plan.work.count * width * plan.type.compute_size : 0;
  return kernel_publish(device, call, &plan.base, sizeof plan, workspace, prepared, sink);
}

#define REDUCTION(name, ...) KERNEL(name, prepare_reduction, &(const reduction_op){__VA_ARGS__})

const dsdk_kernel reduction_kernels[] = {
    REDUCTION("sum", .fold = FOLD_SUM, .combine = MAP_ADD),
    REDUCTION("mean", .fold = FOLD_SUM, .combine = MAP_ADD, .averages = true),
    REDUCTION("prod", .fold = FOLD_PRODUCT, .combine = MAP_MULTIPLY),
    REDUCTION("max", .fold = FOLD_MAX, .combine = MAP_MAXIMUM),
    REDUCTION("min", .fold = FOLD_MIN, .combine = MAP_MINIMUM),
    {0},
};
