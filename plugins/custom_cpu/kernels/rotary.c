/* rotary_embedding. The two elements of a pair may be far apart, so lines are staged whole. */
#include "kernels/kernel.h"
#include "kernels/registry.h"
#include "kernels/tile.h"

enum { X = 1, COS, SIN };

#define ELEMENT_COST 2

typedef struct {
  dsdk_executable base;
  const attention_routines *routines;
  format type;
  bool interleaved;
  loop_nest lines;
  loop along;
  int64_t rotated;    /* the elements of a line that are not just copied */
  int64_t line_bytes; /* of a staged line; a thread has one for each input */
} rotary_plan;

static void rotate_lines(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const rotary_plan *plan = job->plan;
  const format *type = &plan->type;
  int64_t rotated = plan->rotated, rest = plan->along.extent - rotated;
  char *buffers[SIN + 1] = {0};
  for (int i = X; plan->line_bytes && i <= SIN; i++) {
    buffers[i] = job->at->workspace + (slot * SIN + i - X) * plan->line_bytes;
  }
  cursor at;
  cursor_seek(&at, &plan->lines, begin);
  for (int64_t line = begin; line < end; line++, cursor_next(&at, &plan->lines)) {
    tile tiles[SIN + 1];
    for (int i = OUT; i <= SIN; i++) {
      tiles[i] = (tile){job->at->data[i] + at.offsets[i], 0, plan->along.strides[i]};
    }
    if (rotated > 0) {
      const char *in[SIN + 1];
      for (int i = X; i <= SIN; i++) in[i] = tile_read(type, tiles[i], 1, rotated, buffers[i]);
      char *results = tile_target(type, tiles[OUT], 1, rotated, buffers[X]);
      plan->routines->rotate(results, in[X], in[COS], in[SIN], rotated, plan->interleaved);
      tile_write(type, tiles[OUT], 1, rotated, results);
    }
    if (rest == 0 || tiles[OUT].data == tiles[X].data) continue;
    tile to = tile_from(tiles[OUT], 0, rotated), from = tile_from(tiles[X], 0, rotated);
    type->copy(&to, &from, 1, rest, type->size);
  }
}

static dsdk_status prepare_rotary(dsdk_device *device, const dsdk_call *call,
                                  dsdk_prepared *prepared, dsdk_sink *sink) {
  const dsdk_tensor *tensors[MAX_OPERANDS];
  list_operands(call, tensors);
  uint32_t axis = tensors[X]->rank - 1;
  rotary_plan plan = {.interleaved = call->attributes[0]->int_value != 0,
                      .lines = nest_over(tensors, SIN + 1, OUT, ~only_axis(axis)),
                      .along = loop_along(tensors, SIN + 1, OUT, axis),
                      .rotated = tensors[COS]->shape[axis]};
  TRY(format_for_arithmetic(device->simd, tensors[X], &plan.type, sink));
  plan.routines = device->simd->attentions[plan.type.compute];
  if (!plan.routines) return unsupported_dtype(tensors[X], sink);
  for (int i = OUT; i <= SIN; i++) {
    if (is_dense(&plan.type, &plan.along, i)) continue;
    plan.line_bytes = round_up(plan.rotated * plan.type.compute_size, CACHE_LINE);
  }
  int64_t line_cost = plan.along.extent * ELEMENT_COST;
  plan.base = split_plan(rotate_lines, nest_iterations(&plan.lines), line_cost);
  int64_t workspace = SIN * plan.line_bytes * pool_slots(device->pool, plan.base.work);
  return kernel_publish(device, call, &plan.base, sizeof plan, workspace, prepared, sink);
}

const dsdk_kernel rotary_kernels[] = {
    KERNEL("rotary_embedding", prepare_rotary, NULL),
    {0},
};
