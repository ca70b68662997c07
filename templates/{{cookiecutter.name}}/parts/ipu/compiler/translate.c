/* Instruction selection: each node becomes one instruction. */
#include "compiler/compiler.h"

static ipu_operand operand_of(const dsdk_tensor *tensor, place at) {
  ipu_operand operand = {.slot = at.slot, .offset = at.offset};
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    /* A step of 0 along an axis of one element is also how a reduction names its axes. */
    int64_t stride = tensor->shape[axis] == 1 ? 0 : tensor->strides[axis];
    operand.steps[axis] = stride * (tensor->dtype.bits / 8);
  }
  return operand;
}

static ipu_operand input_of(const dsdk_graph *graph, const dsdk_node *node, uint32_t i,
                            const place *places) {
  const dsdk_tensor *tensor = node->call->inputs[i];
  place at = places[node->inputs[i]];
  /* Another node's output may be read through a view. A graph's input is bound with its offset. */
  if (node->inputs[i] >= graph->call->input_count) at.offset += (int64_t)tensor->offset;
  return operand_of(tensor, at);
}

static ipu_instruction instruction_of(const dsdk_graph *graph, const dsdk_node *node,
                                      const place *places) {
  const dsdk_tensor *a = node->call->inputs[0], *out = node->call->outputs[0];
  uint32_t last = node->call->input_count - 1, b = node->inputs[last];
  ipu_instruction in = {
      .opcode = opcode_of(node),
      .rank = out->rank,
      .element_bytes = out->dtype.bits / 8,
      .out = operand_of(out, places[node->outputs[0]]),
      .a = input_of(graph, node, 0, places),
      .b = input_of(graph, node, last, places),
  };
  const dsdk_tensor *space = in.opcode == IPU_SUM || in.opcode == IPU_MAX ? a : out;
  for (uint32_t axis = 0; axis < in.rank; axis++) in.shape[axis] = space->shape[axis];
  if (in.opcode == IPU_MATMUL) {
    in.depth = a->shape[in.rank - 1];
    if (in.rank == 2 && b < graph->call->input_count && graph->constant_ids[b]) {
      in.opcode = IPU_MATMUL_PACKED;
      in.b = (ipu_operand){.slot = slots_of(graph).packed + b};
    }
  }
  return in;
}

dsdk_status translate(const dsdk_host *host, const dsdk_graph *graph,
                      const dsdk_compilation *compilation, ipu_image *image, dsdk_sink *sink) {
  place *places = host_new(host, graph->value_count * sizeof *places);
  if (!places) return checked(IPU_NO_RESOURCES, sink);
  image->format = IPU_IMAGE_FORMAT;
  image->instruction_count = graph->node_count;
  image->slot_count = slots_of(graph).count;
  dsdk_status status = checked(place_values(host, graph, places, &image->scratch_bytes), sink);
  for (uint32_t i = 0; i < graph->node_count && status == DSDK_OK; i++) {
    image->instructions[i] = instruction_of(graph, graph->nodes[i], places);
    /* This moves the user's progress bar, and is where Ctrl-C takes effect. */
    if (compilation->progress(compilation->context, (i + 1.0) / graph->node_count) != DSDK_OK) {
      status = dsdk_fail(sink, DSDK_CANCELLED, "the compilation was cancelled");
    }
  }
  host_delete(host, places);
  return status;
}
