/* Memory planning. A value that is neither an input nor an output of the graph gets a block of the
 * scratch memory, which a later value reuses after the last node that reads it. */
#include "compiler/compiler.h"

typedef struct {
  int64_t offset, bytes;
  uint32_t busy_until; /* a node's position */
} block;

/* The bytes that a tensor spans, and how many of them lie before its first element. */
static int64_t span_of(const dsdk_tensor *tensor, int64_t *before) {
  int64_t element = tensor->dtype.bits / 8, after = element;
  *before = 0;
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    int64_t reach = (tensor->shape[axis] - 1) * tensor->strides[axis] * element;
    *before += reach < 0 ? -reach : 0;
    after += reach > 0 ? reach : 0;
  }
  return *before + after;
}

/* `last_use` and `blocks` are zeroed, with room for each value. Returns the scratch's size. */
static int64_t plan(const dsdk_graph *graph, uint32_t *last_use, block *blocks, place *places) {
  slots slots = slots_of(graph);
  for (uint32_t value = 0; value < graph->value_count; value++) {
    places[value].slot = value < graph->call->input_count ? value : slots.scratch;
  }
  for (uint32_t i = 0; i < graph->call->output_count; i++) {
    places[graph->outputs[i]].slot = slots.outputs + i;
  }
  for (uint32_t position = 0; position < graph->node_count; position++) {
    const dsdk_node *node = graph->nodes[position];
    for (uint32_t i = 0; i < node->call->input_count; i++) {
      if (node->inputs[i] != DSDK_NO_VALUE) last_use[node->inputs[i]] = position;
    }
  }

  int64_t end = 0;
  for (uint32_t position = 0; position < graph->node_count; position++) {
    const dsdk_node *node = graph->nodes[position];
    uint32_t value = node->outputs[0];
    if (places[value].slot != slots.scratch) continue;
    int64_t before, bytes = span_of(node->call->outputs[0], &before);
    block *found = blocks;
    while (found->bytes && (found->busy_until >= position || found->bytes < bytes)) found++;
    if (!found->bytes) {
      found->offset = end;
      found->bytes = (bytes + IPU_ALIGNMENT - 1) / IPU_ALIGNMENT * IPU_ALIGNMENT;
      end += found->bytes;
    }
    found->busy_until = last_use[value];
    places[value].offset = found->offset + before;
  }
  return end;
}

ipu_result place_values(const dsdk_host *host, const dsdk_graph *graph, place *places,
                        uint64_t *scratch_bytes) {
  uint32_t *last_use = host_new(host, graph->value_count * sizeof *last_use);
  block *blocks = host_new(host, graph->value_count * sizeof *blocks);
  ipu_result result = last_use && blocks ? IPU_SUCCESS : IPU_NO_RESOURCES;
  if (result == IPU_SUCCESS) *scratch_bytes = (uint64_t)plan(graph, last_use, blocks, places);
  host_delete(host, last_use);
  host_delete(host, blocks);
  return result;
}
