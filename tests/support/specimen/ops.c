/* A custom op with both a decomposition and a reference, and the patterns that lead to it. */
#include "specimen.h"

static dsdk_status swish_reference(const dsdk_call *call, dsdk_sink *sink) {
  const double *x = (const double *)(uintptr_t)call->inputs[0]->memory;
  double *out = (double *)(uintptr_t)call->outputs[0]->memory;
  double beta = call->attributes[0]->float_value;
  for (int64_t i = 0; i < dsdk_element_count(call->outputs[0]); i++) {
    out[i] = x[i] / (1 + exp(-beta * x[i]));
  }
  return DSDK_OK;
}

static const dsdk_op swish = {
    .size = sizeof swish,
    .version = 1,
    .name = "specimen.swish",
    .doc = "x times the sigmoid of beta x.",
    .signature = "x[...], beta=1.0 -> out[...]",
    .dtypes = "float32 float16",
    .decomposition = "multiply(x, sigmoid(multiply(x, beta)))",
    .ulps = 2,
    .reference = swish_reference,
};

static const dsdk_pattern plain = {
    .size = sizeof plain,
    .match = "multiply(y, sigmoid(y))",
    .replacement = "specimen.swish(y, beta=1.0)",
};

static const dsdk_pattern scaled = {
    .size = sizeof scaled,
    .match = "multiply(y, sigmoid(multiply(y, slope)))",
    .replacement = "specimen.swish(y, beta=slope)",
};

const dsdk_op_table op_table = {
    .size = sizeof op_table,
    .op_count = 1,
    .ops = (const dsdk_op *const[]){&swish},
    .pattern_count = 2,
    .patterns = (const dsdk_pattern *const[]){&plain, &scaled},
};
