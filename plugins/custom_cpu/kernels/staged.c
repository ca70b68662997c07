#include "kernels/staged.h"

#include "runtime/packed.h"

enum { DENSE, STORED };

#define PIECE_ELEMENTS (4 * TILE_ELEMENTS)

typedef struct {
  const staged_plan *plan;
  int operand;
  char *dense, *stored;
} staging_job;

static void copy_tiles(void *context, int64_t begin, int64_t end, int slot) {
  const staging_job *job = context;
  const loop_nest *tiles = &job->plan->copies[job->operand].tiles;
  cursor at;
  cursor_seek(&at, tiles, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, tiles)) {
    tile stored = tile_of(job->stored + at.offsets[STORED], &tiles->loops[1], tiles->loops, STORED);
    int64_t rows = cursor_span(&at, tiles, 1), columns = cursor_span(&at, tiles, 0);
    char *dense = job->dense + at.offsets[DENSE];
    int64_t pitch = tiles->loops[1].strides[DENSE];
    if (job->operand == OUT) {
      tile_store(&job->plan->stored, &stored, rows, columns, dense, pitch);
    } else {
      tile_load(&job->plan->stored, &stored, rows, columns, dense, pitch);
    }
  }
}

static void copy_operand(const void *context, char *dense) {
  staging_job job = *(const staging_job *)context;
  job.dense = dense;
  pool_run(job.plan->base.pool, job.plan->copies[job.operand].work, copy_tiles, &job);
}

/* The lasting copy of a constant, or NULL. */
static char *find_constant(const staging_job *job, const operands *at) {
  const staged_plan *plan = job->plan;
  const staging *copy = &plan->copies[job->operand];
  if (!copy->is_constant || copy->tiles.depth > PACKED_RANK) return NULL;
  packed_key key = {.pack = copy_operand,
                    .first = job->stored,
                    .widen = (void (*)(void))plan->stored.widen,
                    .element_bytes = plan->stored.size};
  for (int level = 0; level < copy->tiles.depth; level++) {
    key.extents[level] = copy->tiles.loops[level].extent;
    key.strides[level] = copy->tiles.loops[level].strides[STORED];
  }
  return (char *)packed_find(plan->device, at->memory[job->operand], &key, (uint64_t)copy->bytes,
                             job, &at->ticket);
}

/* The address of the operand's dense elements. Those of an input are there on return. */
static char *stage(const staged_plan *plan, const operands *at, int operand) {
  if (!plan->copies[operand].needed) return at->data[operand];
  char *dense = at->workspace + plan->copies[operand].at;
  if (operand == OUT) return dense;
  staging_job job = {.plan = plan, .operand = operand, .stored = at->data[operand]};
  char *kept = find_constant(&job, at);
  if (kept) return kept;
  copy_operand(&job, dense);
  return dense;
}

static dsdk_status run_staged(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const staged_plan *plan = (const staged_plan *)base;
  operands dense = *at;
  for (int i = 0; i < MAX_OPERANDS; i++) dense.data[i] = stage(plan, at, i);
  if (at->workspace) dense.workspace += plan->copied_bytes;
  plan->compute(plan, &dense);
  if (plan->copies[OUT].needed) {
    copy_operand(&(staging_job){.plan = plan, .operand = OUT, .stored = at->data[OUT]},
                 dense.data[OUT]);
  }
  return DSDK_OK;
}

dsdk_status staged_begin(staged_plan *self, dsdk_device *device, const dsdk_call *call,
                         dsdk_sink *sink) {
  *self = (staged_plan){.base.run = run_staged, .device = device};
  TRY(format_for_arithmetic(device->simd, call->outputs[0], &self->stored, sink));
  if (!device->simd->windows[self->stored.compute])
    return unsupported_dtype(call->outputs[0], sink);
  int size = self->stored.compute_size;
  self->type = (format){.size = size,
                        .compute_size = size,
                        .compute = self->stored.compute,
                        .copy = self->stored.copy};
  return DSDK_OK;
}

void staged_operand(staged_plan *self, int operand, const dsdk_tensor *tensor, const int *order) {
  if (!tensor || is_empty(tensor)) return;
  staging *copy = &self->copies[operand];
  copy->needed = self->stored.widen != NULL;
  int64_t strides[DSDK_MAX_RANK], count = 1;
  for (int i = (int)tensor->rank - 1; i >= 0; i--) {
    int axis = order ? order[i] : i;
    strides[axis] = count;
    count *= tensor->shape[axis];
    copy->needed |= tensor->shape[axis] > 1 && tensor->strides[axis] != strides[axis];
  }
  if (!copy->needed) return;

  dsdk_tensor dense = {.dtype.bits = (uint8_t)(8 * self->type.size),
                       .rank = tensor->rank,
                       .shape = tensor->shape,
                       .strides = strides};
  const dsdk_tensor *both[] = {[DENSE] = &dense, [STORED] = tensor};
  copy->tiles = nest_over(both, 2, DENSE, ALL_AXES);
  loop *columns = &copy->tiles.loops[0], *rows = &copy->tiles.loops[1];
  choose_tile(rows, columns, PIECE_ELEMENTS, is_transposed(rows, columns, STORED));
  copy->work = split_work(nest_iterations(&copy->tiles), rows->step * columns->step);
  copy->is_constant = is_constant(tensor);
  copy->bytes = count * self->type.size;
  copy->at = reserve(&self->copied_bytes, copy->bytes);
  self->base.cost += count;
}

dsdk_status staged_publish(staged_plan *self, size_t plan_bytes, int64_t cost,
                           int64_t workspace_bytes, dsdk_device *device, const dsdk_call *call,
                           dsdk_prepared *prepared, dsdk_sink *sink) {
  self->base.cost += cost;
  return kernel_publish(device, call, &self->base, plan_bytes, self->copied_bytes + workspace_bytes,
                        prepared, sink);
}
