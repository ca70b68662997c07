/* quantize, dequantize and dynamic_quantize. Each maps x, with its scale and its zero point
 * broadcast to its shape. */
#include <float.h>
#include <math.h>

#include "kernels/integer/operands.h"
#include "kernels/mapping.h"
#include "kernels/registry.h"

/* These are the second and third outputs of dynamic_quantize, and inputs of the others. */
enum { SCALE = X + 1, ZERO };

#define QUANTISING_COST 2

typedef struct {
  dsdk_executable base;
  mapping mapping;
  bool has_zero;
} scaling_plan;

/* The tensor that holds the integers is x, or else the output. */
static const dsdk_tensor *integers_of(const dsdk_call *call) {
  const dsdk_tensor *x = operand_of(call, X);
  return x->dtype.code == DSDK_FLOAT ? call->outputs[0] : x;
}

static map_step scaling_step(const simd_path *simd, const dsdk_call *call, scaling form) {
  const dsdk_tensor *integers = integers_of(call);
  const quantizing_routines *routines = simd->quantizing;
  format stored = format_for_moving(simd, integers);
  format floats = {.size = sizeof(float), .compute_size = sizeof(float), .copy = simd->copy};
  bool quantizes = integers == call->outputs[0];
  return (map_step){
      .routine =
          (quantizes ? routines->quantize : routines->dequantize)[quantized_type(integers)][form],
      .input_count = form == ONE_SCALE ? 2 : 3,
      .single_inputs = form == FOR_EACH_ELEMENT ? 0
                       : form == ONE_SCALE      ? 1
                                                : 2,
      .formats = {quantizes ? stored : floats, quantizes ? floats : stored, floats, stored},
      .element_cost = quantizes ? QUANTISING_COST : 1};
}

static scaling scaling_of(const dsdk_call *call) {
  if (operand_of(call, SCALE)->rank > 0) return FOR_EACH_ELEMENT;
  return operand_of(call, ZERO) ? ONE_SCALE_AND_ZERO : ONE_SCALE;
}

static dsdk_status describe_scaling(const simd_path *simd, const mapped_op *op,
                                    const dsdk_call *call, map_step *step, dsdk_sink *sink) {
  if (scaling_of(call) == FOR_EACH_ELEMENT) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "only one scale for all elements is fused");
  }
  *step = scaling_step(simd, call, scaling_of(call));
  return DSDK_OK;
}

static void plan_scaling(scaling_plan *plan, const simd_path *simd, const dsdk_call *call,
                         int64_t axis) {
  const dsdk_tensor *x = operand_of(call, X), *tensors[] = {call->outputs[0], x, NULL, NULL};
  dsdk_tensor broadcast[ZERO + 1];
  int64_t strides[ZERO + 1][DSDK_MAX_RANK] = {0};
  for (int i = SCALE; i <= ZERO; i++) {
    const dsdk_tensor *given = operand_of(call, i);
    if (given && given->rank > 0) strides[i][axis] = given->strides[0];
    broadcast[i] = (dsdk_tensor){.dtype = given ? given->dtype : integers_of(call)->dtype,
                                 .rank = x->rank,
                                 .shape = x->shape,
                                 .strides = strides[i]};
    tensors[i] = &broadcast[i];
  }
  map_step step = scaling_step(simd, call, scaling_of(call));
  mapping_plan(&plan->mapping, &step, tensors);
  plan->has_zero = operand_of(call, ZERO) != NULL;
  plan->base.cost = plan->mapping.cost;
}

static dsdk_status run_scaling(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const scaling_plan *plan = (const scaling_plan *)base;
  int32_t zero = 0;
  char *data[] = {at->data[OUT], at->data[X], at->data[SCALE],
                  plan->has_zero ? at->data[ZERO] : (char *)&zero};
  mapping_run(&plan->mapping, base->pool, data);
  return DSDK_OK;
}

static dsdk_status prepare_scaling(dsdk_device *device, const dsdk_call *call,
                                   dsdk_prepared *prepared, dsdk_sink *sink) {
  scaling_plan plan = {.base.run = run_scaling};
  plan_scaling(&plan, device->simd, call, call->attributes[0]->int_value);
  return kernel_publish(device, call, &plan.base, sizeof plan, 0, prepared, sink);
}

/* ---- dynamic_quantize ---------------------------------------------------------------------- */

typedef struct {
  scaling_plan scaling;
  const quantizing_routines *routines;
  int slots; /* the workspace has a range for each, on a cache line of its own */
} dynamic_plan;

static value_range *range_in(const operands *at, int slot) {
  return (value_range *)(at->workspace + slot * CACHE_LINE);
}

/* Walks the mapping's own tiles, so that a thread goes on to quantise what it has in its cache. */
static void find_range(void *context, int64_t begin, int64_t end, int slot) {
  const kernel_job *job = context;
  const dynamic_plan *plan = job->plan;
  const mapping *map = &plan->scaling.mapping;
  const loop_nest *nest = &map->nest;
  tile_buffer buffer;
  cursor at;
  cursor_seek(&at, nest, begin);
  for (int64_t i = begin; i < end; i++, cursor_next(&at, nest)) {
    int64_t rows = cursor_span(&at, nest, 1), columns = cursor_span(&at, nest, 0);
    tile x = tile_of(job->at->data[X] + at.offsets[X], &nest->loops[1], nest->loops, X);
    const char *values = tile_read(&map->step.formats[X], x, rows, columns, buffer.bytes);
    plan->routines->extend_range(range_in(job->at, slot), (const float *)values, rows * columns);
  }
}

static dsdk_status run_dynamic(const dsdk_executable *base, const operands *at, dsdk_sink *sink) {
  const dynamic_plan *plan = (const dynamic_plan *)base;
  for (int slot = 0; slot < plan->slots; slot++) *range_in(at, slot) = (value_range){0};
  pool_run(base->pool, plan->scaling.mapping.work, find_range, &(kernel_job){plan, at});
  value_range all = {0};
  for (int slot = 0; slot < plan->slots; slot++) {
    const value_range *part = range_in(at, slot);
    plan->routines->extend_range(&all, (const float[]){part->low, part->high}, 2);
    all.has_nan |= part->has_nan;
  }
  float scale = all.has_nan ? NAN : (all.high - all.low) / UINT8_MAX, depth = -all.low;
  if (scale < FLT_MIN) scale = 1;
  *(float *)at->data[SCALE] = scale;
  const void *terms[] = {&depth, &scale, &(uint8_t){0}};
  plan->routines->quantize[TYPE_UINT8][ONE_SCALE_AND_ZERO](at->data[ZERO], terms, 1);
  return run_scaling(base, at, sink);
}

static dsdk_status prepare_dynamic(dsdk_device *device, const dsdk_call *call,
                                   dsdk_prepared *prepared, dsdk_sink *sink) {
  dynamic_plan plan = {.scaling.base.run = run_dynamic, .routines = device->simd->quantizing};
  plan_scaling(&plan.scaling, device->simd, call, 0);
  plan.slots = pool_slots(device->pool, plan.scaling.mapping.work);
  return kernel_publish(device, call, &plan.scaling.base, sizeof plan, plan.slots * CACHE_LINE,
                        prepared, sink);
}

static const mapped_op fused_scaling = {.describe = describe_scaling};

const dsdk_kernel quantizing_kernels[] = {
    KERNEL("quantize", prepare_scaling, &fused_scaling),
    KERNEL("dequantize", prepare_scaling, &fused_scaling),
    KERNEL("dynamic_quantize", prepare_dynamic, NULL),
    {0},
};
