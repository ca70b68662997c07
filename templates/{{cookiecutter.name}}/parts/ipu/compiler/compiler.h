/* The compiler, from a graph to the chip's image. It does not touch the chip. */
#ifndef COMPILER_H
#define COMPILER_H

#include "runtime/device.h"

/* A program's slots: the graph's inputs from 0, its outputs, the scratch memory, and then one for
 * the packed copy of each input. */
typedef struct {
  uint64_t outputs, scratch, packed, count;
} slots;

static inline slots slots_of(const dsdk_graph *graph) {
  uint64_t inputs = graph->call->input_count, scratch = inputs + graph->call->output_count;
  return (slots){
      .outputs = inputs, .scratch = scratch, .packed = scratch + 1, .count = scratch + 1 + inputs};
}

/* claim.c. An op that the chip lacks has the opcode IPU_OPCODE_COUNT. */
ipu_opcode opcode_of(const dsdk_node *node);
dsdk_status claim(dsdk_device *device, const dsdk_node *node, uint64_t *group, dsdk_sink *sink);

/* place.c. Where a value's first element is. */
typedef struct {
  uint64_t slot;
  int64_t offset;
} place;
/* Fills in the place of each value, and the size of the scratch memory. */
ipu_result place_values(const dsdk_host *host, const dsdk_graph *graph, place *places,
                        uint64_t *scratch_bytes);

/* translate.c. `image` is zeroed, and has room for one instruction for each node. */
dsdk_status translate(const dsdk_host *host, const dsdk_graph *graph,
                      const dsdk_compilation *compilation, ipu_image *image, dsdk_sink *sink);

#endif
