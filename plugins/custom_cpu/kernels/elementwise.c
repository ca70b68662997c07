/* Elementwise ops. simd/maps.h lists them, and the arithmetic is in simd/map_template.h. */
#include "kernels/mapping.h"
#include "kernels/registry.h"

/* The cost of one element. */
enum { CHEAP = 1, POLYNOMIAL = 4, LIBRARY_CALL = 32 };

static dsdk_status describe(const simd_path *simd, const mapped_op *entry, const dsdk_call *call,
                            map_step *step, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  format type;
  TRY(format_for_arithmetic(simd, x, &type, sink));

  map_op op = entry->op == MAP_INVERT && is_bool(x) ? MAP_IS_ZERO : entry->op;
  bool vectorised = entry->cost != POLYNOMIAL || type.compute == TYPE_FLOAT32;
  *step =
      (map_step){.routine = simd->maps[type.compute][op],
                 .input_count = (int)call->input_count,
                 .formats = {is_bool(out) ? format_for_moving(simd, out) : type, type, type, type},
                 .element_cost = vectorised ? entry->cost : LIBRARY_CALL};
  return step->routine ? DSDK_OK : unsupported_dtype(x, sink);
}

#define ELEMENTWISE(op, name, cost) \
  KERNEL(#name, prepare_mapping, &(const mapped_op){describe, op, cost}),

const dsdk_kernel elementwise_kernels[] = {ALL_MAPS(ELEMENTWISE){0}};
