/* Which nodes the chip takes. The host offers a composite that is declined here, such as softmax,
 * again as its decomposition, and runs what is left itself. */
#include "compiler/compiler.h"

static const struct {
  const char *op;
  ipu_opcode opcode;
} ops[] = {
    {"dsdk.copy", IPU_COPY},     {"dsdk.negative", IPU_NEGATE},   {"dsdk.exp", IPU_EXP},
    {"dsdk.sqrt", IPU_SQRT},     {"dsdk.tanh", IPU_TANH},         {"dsdk.erf", IPU_ERF},
    {"dsdk.add", IPU_ADD},       {"dsdk.subtract", IPU_SUBTRACT}, {"dsdk.multiply", IPU_MULTIPLY},
    {"dsdk.divide", IPU_DIVIDE}, {"dsdk.pow", IPU_POW},           {"dsdk.maximum", IPU_MAXIMUM},
    {"dsdk.sum", IPU_SUM},       {"dsdk.max", IPU_MAX},           {"dsdk.matmul", IPU_MATMUL},
};

ipu_opcode opcode_of(const dsdk_node *node) {
  for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
    if (node->op_version == 1 && strcmp(node->op, ops[i].op) == 0) return ops[i].opcode;
  }
  return IPU_OPCODE_COUNT;
}

dsdk_status claim(dsdk_device *device, const dsdk_node *node, uint64_t *group, dsdk_sink *sink) {
  ipu_opcode opcode = opcode_of(node);
  if (opcode == IPU_OPCODE_COUNT) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "the chip has no instruction for it");
  }
  /* The operands of these ops have one dtype and one rank. */
  const dsdk_tensor *out = node->call->outputs[0];
  if (opcode != IPU_COPY && !dsdk_has_dtype(out, DSDK_FLOAT, 32)) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "the chip computes only in float32");
  }
  if (out->rank > IPU_RANK) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "an instruction has at most %d axes", IPU_RANK);
  }
  return DSDK_OK;
}
