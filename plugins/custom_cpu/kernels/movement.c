/* Ops that move or convert elements: copy, where and cast. */
#include "kernels/mapping.h"
#include "kernels/registry.h"

static dsdk_status describe_copy(const simd_path *simd, const mapped_op *op, const dsdk_call *call,
                                 map_step *step, dsdk_sink *sink) {
  *step = copying_step(simd, call->outputs[0]);
  return DSDK_OK;
}

static dsdk_status describe_where(const simd_path *simd, const mapped_op *op, const dsdk_call *call,
                                  map_step *step, dsdk_sink *sink) {
  format condition = format_for_moving(simd, call->inputs[0]);
  format type = format_for_moving(simd, call->outputs[0]);
  *step = (map_step){.routine = simd->selects[type.size],
                     .input_count = 3,
                     .formats = {type, condition, type, type},
                     .element_cost = 1};
  return DSDK_OK;
}

static dsdk_status describe_cast(const simd_path *simd, const mapped_op *op, const dsdk_call *call,
                                 map_step *step, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  format from, to;
  TRY(format_for_arithmetic(simd, x, &from, sink));
  TRY(format_for_arithmetic(simd, out, &to, sink));

  *step = (map_step){.routine = simd->conversions[from.compute][to.compute],
                     .input_count = 1,
                     .formats = {to, from},
                     .element_cost = 1};
  if (is_bool(out)) {
    step->routine = simd->maps[from.compute][MAP_IS_NONZERO];
  } else if (from.compute == to.compute && from.widen) { /* widening is the whole conversion */
    step->routine = from.widen;
    step->formats[1] = format_for_moving(simd, x);
  } else if (from.compute == to.compute && to.narrow) {
    step->routine = to.narrow;
    step->formats[OUT] = format_for_moving(simd, out);
  }
  return DSDK_OK;
}

const dsdk_kernel movement_kernels[] = {
    KERNEL("copy", prepare_mapping, &(const mapped_op){.describe = describe_copy}),
    KERNEL("where", prepare_mapping, &(const mapped_op){.describe = describe_where}),
    KERNEL("cast", prepare_mapping, &(const mapped_op){.describe = describe_cast}),
    {0},
};
