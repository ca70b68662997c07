/* Instruction selection: each node becomes one instruction. */
#include "compiler/compiler.h"

typedef struct {
  const dsdk_graph *graph;
  uint32_t symbol_count; /* 0 if the graph is static */
  ipu_image *image;
  relocation *next;
} translation;

/* A tensor's integers are its extents, its strides and its offset. Does this one follow a symbol?
 */
static int varies(const translation *t, const dsdk_tensor *tensor, uint32_t which) {
  if (!t->symbol_count) return 0;
  uint32_t number = tensor->expressions[which];
  return number < t->symbol_count ||
         t->graph->expressions[number - t->symbol_count].kind != DSDK_EXPRESSION_CONSTANT;
}

/* Sets a number of the image to `scale` times one of a tensor's integers. */
static void set(translation *t, int64_t *number, const dsdk_tensor *tensor, uint32_t which,
                uint32_t scale) {
  uint32_t rank = tensor->rank;
  if (varies(t, tensor, which)) {
    uint64_t position = (uint64_t)((char *)number - (char *)t->image);
    *t->next++ = (relocation){position, tensor->expressions[which], scale};
  } else if (which < 2 * rank) {
    *number = scale * (which < rank ? tensor->shape[which] : tensor->strides[which - rank]);
  } else {
    *number = (int64_t)tensor->offset;
  }
}

static uint64_t slot_of(const dsdk_graph *graph, uint32_t value) {
  slots slots = slots_of(graph);
  for (uint32_t i = 0; i < graph->call->output_count; i++) {
    if (graph->outputs[i] == value) return slots.outputs + i;
  }
  return value < graph->call->input_count ? value : slots.count + value;
}

static void set_operand(translation *t, ipu_operand *operand, const dsdk_tensor *tensor,
                        uint32_t value) {
  operand->slot = slot_of(t->graph, value);
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    /* A step of 0 along an axis of one element is also how a reduction names its axes. */
    if (tensor->shape[axis] == 1 && !varies(t, tensor, axis)) continue;
    set(t, &operand->steps[axis], tensor, tensor->rank + axis, tensor->dtype.bits / 8);
  }
  /* Another node's output may be read through a view. A graph's input is bound with its offset. */
  if (value >= t->graph->call->input_count) set(t, &operand->offset, tensor, 2 * tensor->rank, 1);
}

static void select_instruction(translation *t, const dsdk_node *node, ipu_instruction *in) {
  const dsdk_graph *graph = t->graph;
  const dsdk_tensor *a = node->call->inputs[0], *out = node->call->outputs[0];
  uint32_t last = node->call->input_count - 1, b = node->inputs[last];
  in->opcode = opcode_of(node);
  in->rank = out->rank;
  in->element_bytes = out->dtype.bits / 8;
  const dsdk_tensor *space = in->opcode == IPU_SUM || in->opcode == IPU_MAX ? a : out;
  for (uint32_t axis = 0; axis < in->rank; axis++) set(t, &in->shape[axis], space, axis, 1);
  set_operand(t, &in->out, out, node->outputs[0]);
  set_operand(t, &in->a, a, node->inputs[0]);
  if (in->opcode == IPU_MATMUL) set(t, &in->depth, a, in->rank - 1, 1);
  if (in->opcode == IPU_MATMUL && in->rank == 2 && b < graph->call->input_count &&
      graph->constant_ids[b]) {
    in->opcode = IPU_MATMUL_PACKED;
    in->b.slot = slots_of(graph).packed + b;
  } else {
    set_operand(t, &in->b, node->call->inputs[last], b);
  }
}

dsdk_status translate(const dsdk_graph *graph, const dsdk_compilation *compilation,
                      ipu_image *binary, uint64_t *bytes, dsdk_sink *sink) {
  relocation *first = (relocation *)((char *)binary + image_bytes(graph->node_count));
  translation t = {graph, symbols_in(graph), binary, first};
  binary->format = IPU_IMAGE_FORMAT;
  binary->instruction_count = graph->node_count;
  binary->slot_count = slots_of(graph).count + graph->value_count;
  for (uint32_t i = 0; i < graph->node_count; i++) {
    select_instruction(&t, graph->nodes[i], &binary->instructions[i]);
    /* This moves the user's progress bar, and is where Ctrl-C takes effect. */
    if (compilation->progress(compilation->context, (i + 1.0) / graph->node_count) != DSDK_OK) {
      return dsdk_fail(sink, DSDK_CANCELLED, "the compilation was cancelled");
    }
  }
  *bytes = (uint64_t)((char *)t.next - (char *)binary);
  return DSDK_OK;
}
