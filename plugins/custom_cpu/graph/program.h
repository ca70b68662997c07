/* A graph of elementwise nodes as a small program, which makes one pass over memory.
 *
 * The program runs once for each tile of the graph's shape. An instruction is a call of the very
 * routine that the node's own kernel calls, so the results are the same. Values between the nodes
 * live in buffers in the L1 cache. */
#pragma once

#include "kernels/mapping.h"

#define PROGRAM_NODES 256
#define PROGRAM_OPERANDS 64
/* Each node may also widen every input, and then narrows its result. */
#define NODE_INSTRUCTIONS (MAP_INPUTS + 2)
#define PROGRAM_REGISTERS (PROGRAM_OPERANDS + PROGRAM_NODES + MAP_INPUTS + 1)
#define PROGRAM_BUFFER_BYTES (32 << 10) /* of all buffers together */

/* A register holds the address of a dense tile. The first ones are the graph's inputs and then
 * its outputs, and the rest are temporaries. */
typedef uint16_t register_id;

typedef struct {
  map_routine *routine;
  register_id out, in[QUANTISED_SUM_INPUTS]; /* which is the most; other routines have MAP_INPUTS */
} instruction;

typedef enum {
  ACCESS_DIRECT,   /* every tile is dense where it is */
  ACCESS_STAGED,   /* a tile that is not dense passes through the operand's buffer */
  ACCESS_DEFERRED, /* an output in an input's place: stored when the tile's nodes have all run */
} access_mode;

typedef struct {
  format type;
  access_mode mode;
  bool is_scalar;
  int32_t buffer_at;
  int64_t strides[DSDK_MAX_RANK]; /* in bytes, along each loop */
} program_operand;

typedef struct {
  dsdk_executable base;
  loop_nest tiles; /* without strides, which the operands hold */
  work_split work;
  int input_count, operand_count, register_count, instruction_count;
  int widest; /* the size of the largest element */
  int64_t element_cost;
  int32_t buffer_bytes; /* of one; the temporaries have the first buffers */
  program_operand *operands;
  instruction *instructions;
} program;

static inline const dsdk_tensor *graph_operand(const dsdk_call *call, int position) {
  int inputs = (int)call->input_count;
  return position < inputs ? call->inputs[position] : call->outputs[position - inputs];
}

/* Fills in the instructions, of which `self` has room for enough, and counts the registers.
 * Returns the size of the largest element. `steps` describes each node. */
int program_translate(program *self, const dsdk_graph *graph, const map_step *steps);

/* Where the instructions are just the residual sum of an 8-bit network, makes them one. */
void program_join_quantized_sum(program *self, const simd_path *simd);

/* Chooses the loops, the tiles and each operand's access, unless that is ACCESS_DEFERRED. This
 * alone depends on the extents. */
void program_lay_out(program *self, const dsdk_call *call, const simd_path *simd);

/* `data` has the address of each operand. */
void program_run(const program *self, char *const data[]);
