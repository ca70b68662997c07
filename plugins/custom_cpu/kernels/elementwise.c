/* Elementwise ops. The arithmetic is in simd/map_template.h. */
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

#define ELEMENTWISE(name, op, cost) \
  KERNEL(name, prepare_mapping, &(const mapped_op){describe, op, cost})

const dsdk_kernel elementwise_kernels[] = {
    ELEMENTWISE("abs", MAP_ABS, CHEAP),
    ELEMENTWISE("acos", MAP_ACOS, POLYNOMIAL),
    ELEMENTWISE("add", MAP_ADD, CHEAP),
    ELEMENTWISE("asin", MAP_ASIN, POLYNOMIAL),
    ELEMENTWISE("atan", MAP_ATAN, POLYNOMIAL),
    ELEMENTWISE("atan2", MAP_ATAN2, POLYNOMIAL),
    ELEMENTWISE("bitwise_and", MAP_AND, CHEAP),
    ELEMENTWISE("bitwise_invert", MAP_INVERT, CHEAP),
    ELEMENTWISE("bitwise_left_shift", MAP_LEFT_SHIFT, CHEAP),
    ELEMENTWISE("bitwise_or", MAP_OR, CHEAP),
    ELEMENTWISE("bitwise_right_shift", MAP_RIGHT_SHIFT, CHEAP),
    ELEMENTWISE("bitwise_xor", MAP_XOR, CHEAP),
    ELEMENTWISE("ceil", MAP_CEIL, CHEAP),
    ELEMENTWISE("clip", MAP_CLIP, CHEAP),
    ELEMENTWISE("cos", MAP_COS, LIBRARY_CALL),
    ELEMENTWISE("divide", MAP_DIVIDE, CHEAP),
    ELEMENTWISE("equal", MAP_EQUAL, CHEAP),
    ELEMENTWISE("erf", MAP_ERF, POLYNOMIAL),
    ELEMENTWISE("exp", MAP_EXP, POLYNOMIAL),
    ELEMENTWISE("expm1", MAP_EXPM1, LIBRARY_CALL),
    ELEMENTWISE("floor", MAP_FLOOR, CHEAP),
    ELEMENTWISE("floor_divide", MAP_FLOOR_DIVIDE, LIBRARY_CALL),
    ELEMENTWISE("gelu", MAP_GELU, POLYNOMIAL),
    ELEMENTWISE("gelu_tanh", MAP_GELU_TANH, POLYNOMIAL),
    ELEMENTWISE("greater", MAP_GREATER, CHEAP),
    ELEMENTWISE("greater_equal", MAP_GREATER_EQUAL, CHEAP),
    ELEMENTWISE("isnan", MAP_IS_NAN, CHEAP),
    ELEMENTWISE("less", MAP_LESS, CHEAP),
    ELEMENTWISE("less_equal", MAP_LESS_EQUAL, CHEAP),
    ELEMENTWISE("log", MAP_LOG, LIBRARY_CALL),
    ELEMENTWISE("log1p", MAP_LOG1P, LIBRARY_CALL),
    ELEMENTWISE("maximum", MAP_MAXIMUM, CHEAP),
    ELEMENTWISE("minimum", MAP_MINIMUM, CHEAP),
    ELEMENTWISE("multiply", MAP_MULTIPLY, CHEAP),
    ELEMENTWISE("negative", MAP_NEGATIVE, CHEAP),
    ELEMENTWISE("not_equal", MAP_NOT_EQUAL, CHEAP),
    ELEMENTWISE("pow", MAP_POW, POLYNOMIAL), /* between a square's cost and a general power's */
    ELEMENTWISE("relu", MAP_RELU, CHEAP),
    ELEMENTWISE("remainder", MAP_REMAINDER, LIBRARY_CALL),
    ELEMENTWISE("round", MAP_ROUND, CHEAP),
    ELEMENTWISE("rsqrt", MAP_RSQRT, CHEAP),
    ELEMENTWISE("sigmoid", MAP_SIGMOID, POLYNOMIAL),
    ELEMENTWISE("sign", MAP_SIGN, CHEAP),
    ELEMENTWISE("silu", MAP_SILU, POLYNOMIAL),
    ELEMENTWISE("sin", MAP_SIN, LIBRARY_CALL),
    ELEMENTWISE("sqrt", MAP_SQRT, CHEAP),
    ELEMENTWISE("subtract", MAP_SUBTRACT, CHEAP),
    ELEMENTWISE("tanh", MAP_TANH, POLYNOMIAL),
    ELEMENTWISE("trunc", MAP_TRUNC, CHEAP),
    {0},
};
