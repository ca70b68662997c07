#include "kernels/mapping.h"

/* If an input runs across the output's rows, makes its fastest loop the tiles' second one. */
static bool align_with_transposed_input(loop_nest *nest, int input_count) {
  for (int input = 1; input <= input_count; input++) {
    int fastest = 0;
    for (int level = 1; level < nest->depth; level++) {
      if (is_transposed(&nest->loops[level], &nest->loops[fastest], input)) fastest = level;
    }
    if (fastest == 0) continue;
    loop second = nest->loops[1];
    nest->loops[1] = nest->loops[fastest];
    nest->loops[fastest] = second;
    return true;
  }
  return false;
}

map_step copying_step(const simd_path *simd, const dsdk_tensor *tensor) {
  format type = format_for_moving(simd, tensor);
  return (map_step){.routine = simd->moves[type.size],
                    .input_count = 1,
                    .formats = {type, type},
                    .element_cost = 1,
                    .only_copies = true};
}

void mapping_plan(mapping *self, const map_step *step, const dsdk_tensor *const tensors[]) {
  int64_t element_cost = step->element_cost;
  self->step = *step;
  self->nest = nest_over(tensors, 1 + self->step.input_count, OUT, ALL_AXES);
  bool transposed = align_with_transposed_input(&self->nest, self->step.input_count);
  int64_t fitting = (int64_t)sizeof(tile_buffer) / self->step.formats[OUT].compute_size;
  loop *columns = &self->nest.loops[0], *rows = &self->nest.loops[1];
  choose_tile(rows, columns, min64(fitting, TILE_ELEMENTS), transposed);
  self->work = split_work(nest_iterations(&self->nest), rows->step * columns->step * element_cost);
  self->cost = dsdk_element_count(tensors[OUT]) * element_cost;
}

typedef struct {
  const mapping *plan;
  char *const *data;
} mapping_job;

static tile tile_at(const mapping_job *job, const cursor *at, int operand) {
  const loop *loops = job->plan->nest.loops;
  return tile_of(job->data[operand] + at->offsets[operand], &loops[1], &loops[0], operand);
}

static void copy_tiles(void *context, int64_t begin, int64_t end, int slot) {
  const mapping_job *job = context;
  const loop_nest *nest = &job->plan->nest;
  const format *type = &job->plan->step.formats[OUT];
  cursor at;
  cursor_seek(&at, nest, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, nest)) {
    tile to = tile_at(job, &at, OUT), from = tile_at(job, &at, 1);
    type->copy(&to, &from, cursor_span(&at, nest, 1), cursor_span(&at, nest, 0), type->size);
  }
}

static void map_tiles(void *context, int64_t begin, int64_t end, int slot) {
  const mapping_job *job = context;
  const mapping *plan = job->plan;
  tile_buffer buffers[1 + MAP_INPUTS];
  const void *values[1 + MAP_INPUTS];
  /* What `values` were read from. A scalar or a bias is the same tile each time, staged once. */
  const char *sources[1 + MAP_INPUTS] = {0};
  int64_t rows = 0, columns = 0;

  cursor at;
  cursor_seek(&at, &plan->nest, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, &plan->nest)) {
    int64_t previous_rows = rows, previous_columns = columns;
    rows = cursor_span(&at, &plan->nest, 1);
    columns = cursor_span(&at, &plan->nest, 0);
    bool same_shape = rows == previous_rows && columns == previous_columns;
    for (int input = 1; input <= plan->step.input_count; input++) {
      tile from = tile_at(job, &at, input);
      if (same_shape && from.data == sources[input]) continue;
      sources[input] = from.data;
      bool is_single = input > plan->step.input_count - plan->step.single_inputs;
      values[input] = is_single ? from.data
                                : tile_read(&plan->step.formats[input], from, rows, columns,
                                            buffers[input].bytes);
    }
    tile to = tile_at(job, &at, OUT);
    char *results = tile_target(&plan->step.formats[OUT], to, rows, columns, buffers[OUT].bytes);
    plan->step.routine(results, &values[1], rows * columns);
    tile_write(&plan->step.formats[OUT], to, rows, columns, results);
  }
}

void mapping_run(const mapping *self, thread_pool *pool, char *const data[]) {
  mapping_job job = {.plan = self, .data = data};
  pool_run(pool, self->work, self->step.only_copies ? copy_tiles : map_tiles, &job);
}

/* ---- As a kernel --------------------------------------------------------------------------- */

typedef struct {
  dsdk_executable base;
  mapping mapping;
} mapping_kernel;

static dsdk_status run_tiled(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  mapping_run(&((const mapping_kernel *)base)->mapping, base->pool, at->data);
  return DSDK_OK;
}

static dsdk_status run_whole(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const mapping *plan = &((const mapping_kernel *)base)->mapping;
  plan->step.routine(at->data[OUT], (const void *const *)&at->data[1], plan->nest.loops[0].extent);
  return DSDK_OK;
}

/* Whether one call of the routine does it all, which is the usual small op. */
static bool is_small_and_dense(const mapping *plan) {
  const loop *loops = plan->nest.loops;
  if (plan->cost > SMALL_COST || loops[1].extent != 1) return false;
  for (int i = 0; i <= plan->step.input_count; i++) {
    tile whole = tile_of(NULL, &loops[1], &loops[0], i);
    if (!is_direct(&plan->step.formats[i], whole, 1, loops[0].extent)) return false;
  }
  return plan->cost > 0;
}

dsdk_status prepare_mapping(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                            dsdk_sink *sink) {
  const mapped_op *op = call->kernel_data;
  map_step step;
  TRY(op->describe(device->simd, op, call, &step, sink));
  const dsdk_tensor *tensors[MAX_OPERANDS];
  list_operands(call, tensors);
  mapping_kernel plan = {0};
  mapping_plan(&plan.mapping, &step, tensors);
  plan.base.run = is_small_and_dense(&plan.mapping) ? run_whole : run_tiled;
  plan.base.cost = plan.mapping.cost;
  return kernel_publish(device, call, &plan.base, sizeof plan, 0, prepared, sink);
}
