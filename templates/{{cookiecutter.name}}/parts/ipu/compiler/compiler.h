/* The compiler, from a graph to the chip's image. It does not touch the chip.
 *
 * It has two stages. `translate` selects the instructions, once for each graph, and is where a real
 * compiler spends its time. `link_image` fills in the extents and plans the memory, for each shape.
 */
#pragma once

#include "runtime/device.h"

/* A program's slots: the graph's inputs from 0, its outputs, the scratch memory, and then one for
 * the packed copy of each input. Until it is linked, each inner value has a slot from `count` on.
 */
typedef struct {
  uint64_t outputs, scratch, packed, count;
} slots;

static inline slots slots_of(const dsdk_graph *graph) {
  uint64_t inputs = graph->call->input_count, scratch = inputs + graph->call->output_count;
  return (slots){
      .outputs = inputs, .scratch = scratch, .packed = scratch + 1, .count = scratch + 1 + inputs};
}

/* A host of ABI 1.0 passes a smaller struct, which has no symbols. */
static inline uint32_t symbols_in(const dsdk_graph *graph) {
  dsdk_graph known;
  dsdk_read_struct(&known, sizeof known, graph);
  return known.symbol_count;
}

static inline uint64_t image_bytes(uint32_t instruction_count) {
  return sizeof(ipu_image) + instruction_count * sizeof(ipu_instruction);
}

/* The binary is an image, and then one of these for each of its numbers that depends on the shape:
 * the int64_t at `position` bytes is `scale` times the value of the graph's expression. */
typedef struct {
  uint64_t position;
  uint32_t expression, scale;
} relocation;

/* The most that one instruction has: its shape and depth, and three operands' steps and offsets. */
#define INSTRUCTION_RELOCATIONS (4 * (IPU_RANK + 1))

/* claim.c. An op that the chip lacks has the opcode IPU_OPCODE_COUNT. */
ipu_opcode opcode_of(const dsdk_node *node);
dsdk_status claim(dsdk_device *device, const dsdk_node *node, uint64_t *group, dsdk_sink *sink);

/* translate.c. `binary` is zeroed, and has room for the image and its relocations. */
dsdk_status translate(const dsdk_graph *graph, const dsdk_compilation *compilation,
                      ipu_image *binary, uint64_t *bytes, dsdk_sink *sink);

/* link.c. Makes `image` from the binary, for these values of its expressions. */
ipu_result link_image(const dsdk_host *host, const ipu_image *binary, uint64_t bytes,
                      const int64_t *values, slots slots, ipu_image *image);
