/* Ops that move or convert elements: copy, where and cast. */
#include "kernels/mapping.h"
#include "kernels/registry.h"

static dsdk_status prepare_copy(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  format type = format_for_moving(device->simd, call->outputs[0]);
  mapping plan = {.input_count = 1, .formats = {type, type}};
  return mapping_publish(device, call, &plan, 1, prepared, sink);
}

static dsdk_status prepare_where(dsdk_device *device, const dsdk_call *call,
                                 dsdk_prepared *prepared, dsdk_sink *sink) {
  format condition = format_for_moving(device->simd, call->inputs[0]);
  format type = format_for_moving(device->simd, call->outputs[0]);
  mapping plan = {.routine = device->simd->selects[type.size],
                  .input_count = 3,
                  .formats = {type, condition, type, type}};
  return mapping_publish(device, call, &plan, 1, prepared, sink);
}

static dsdk_status prepare_cast(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                                dsdk_sink *sink) {
  const simd_path *simd = device->simd;
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  format from, to;
  dsdk_status status = format_for_arithmetic(simd, x, &from, sink);
  if (status == DSDK_OK) status = format_for_arithmetic(simd, out, &to, sink);
  if (status != DSDK_OK) return status;

  mapping plan = {.routine = simd->conversions[from.compute][to.compute],
                  .input_count = 1,
                  .formats = {to, from}};
  if (is_bool(out)) {
    plan.routine = simd->maps[from.compute][MAP_IS_NONZERO];
  } else if (from.compute == to.compute && from.widen) { /* widening is the whole conversion */
    plan.routine = from.widen;
    plan.formats[1] = format_for_moving(simd, x);
  } else if (from.compute == to.compute && to.narrow) {
    plan.routine = to.narrow;
    plan.formats[OUT] = format_for_moving(simd, out);
  }
  return mapping_publish(device, call, &plan, 1, prepared, sink);
}

const dsdk_kernel movement_kernels[] = {
    KERNEL("copy", prepare_copy, NULL),
    KERNEL("where", prepare_where, NULL),
    KERNEL("cast", prepare_cast, NULL),
    {0},
};
