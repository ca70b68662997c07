/* The loops of a program. They are those of kernels/nest.h, but for many more operands. */
#include "graph/program.h"
#include "runtime/host.h"

static void swap(int64_t *a, int64_t *b) {
  int64_t first = *a;
  *a = *b;
  *b = first;
}

static void swap_loops(program *self, int first, int second) {
  swap(&self->tiles.loops[first].extent, &self->tiles.loops[second].extent);
  for (int i = 0; i < self->operand_count; i++) {
    swap(&self->operands[i].strides[first], &self->operands[i].strides[second]);
  }
}

/* One loop for each axis, in the order that walks the first output through memory. */
static void sort_axes(program *self, const dsdk_call *call) {
  const dsdk_tensor *out = call->outputs[0];
  const int64_t *leading = self->operands[self->input_count].strides;
  for (uint32_t axis = out->rank; axis-- > 0;) {
    if (out->shape[axis] == 1) continue;
    int level = self->tiles.depth++;
    self->tiles.loops[level] = (loop){.extent = out->shape[axis], .step = 1};
    for (int i = 0; i < self->operand_count; i++) {
      const dsdk_tensor *tensor = graph_operand(call, i);
      self->operands[i].strides[level] = tensor->rank > 0 ? byte_stride(tensor, axis) : 0;
    }
    for (; level > 0 && llabs(leading[level - 1]) > llabs(leading[level]); level--) {
      swap_loops(self, level - 1, level);
    }
  }
}

/* Whether `outer` goes on, in every operand, where `inner` ends. */
static bool continues(const program *self, int inner, int outer) {
  for (int i = 0; i < self->operand_count; i++) {
    const int64_t *strides = self->operands[i].strides;
    if (strides[outer] != strides[inner] * self->tiles.loops[inner].extent) return false;
  }
  return true;
}

static void merge_loops(program *self) {
  loop_nest *nest = &self->tiles;
  int kept = 0;
  for (int level = 0; level < nest->depth; level++) {
    if (kept > 0 && continues(self, kept - 1, level)) {
      nest->loops[kept - 1].extent *= nest->loops[level].extent;
    } else {
      swap_loops(self, kept++, level);
    }
  }
  for (; kept < 2; kept++) nest->loops[kept] = (loop){.extent = 1, .step = 1};
  nest->depth = kept;
}

/* If an operand runs across the tiles' rows, makes its fastest loop the tiles' second one. */
static bool align_with_transposed_operand(program *self) {
  for (int i = 0; i < self->operand_count; i++) {
    const int64_t *strides = self->operands[i].strides;
    int fastest = 0;
    for (int level = 1; level < self->tiles.depth; level++) {
      bool moves = strides[level] != 0 && self->tiles.loops[level].extent > 1;
      if (moves && llabs(strides[level]) < llabs(strides[fastest])) fastest = level;
    }
    if (fastest == 0) continue;
    swap_loops(self, 1, fastest);
    return true;
  }
  return false;
}

static access_mode choose_access(const program *self, const dsdk_call *call, int position,
                                 bool transposed) {
  if (self->operands[position].mode == ACCESS_DEFERRED) return ACCESS_DEFERRED;
  /* An operand that lacks the graph's shape is a single scale or zero point. */
  if (graph_operand(call, position)->rank == 0) return ACCESS_DIRECT;
  const program_operand *operand = &self->operands[position];
  const loop *loops = self->tiles.loops;
  tile plane = {.row_stride = operand->strides[1], .column_stride = operand->strides[0]};
  bool dense = is_direct(&operand->type, plane, loops[1].extent, loops[0].extent);
  return dense && !transposed ? ACCESS_DIRECT : ACCESS_STAGED;
}

void program_lay_out(program *self, const dsdk_call *call, const simd_path *simd) {
  int widest = self->widest;
  int64_t element_cost = self->element_cost;
  sort_axes(self, call);
  merge_loops(self);
  bool transposed = align_with_transposed_operand(self);

  int temporaries = self->register_count - self->operand_count, buffers = temporaries;
  for (int i = 0; i < self->operand_count; i++) {
    const dsdk_tensor *tensor = graph_operand(call, i);
    program_operand *operand = &self->operands[i];
    operand->type = format_for_moving(simd, tensor);
    operand->is_scalar = tensor->flags & DSDK_TENSOR_SCALAR;
    operand->mode = choose_access(self, call, i, transposed);
    buffers += operand->mode != ACCESS_DIRECT;
  }

  /* A power of two divides the usual extents, and keeps the tiles' vectors aligned. */
  _Static_assert(PROGRAM_REGISTERS * CACHE_LINE <= PROGRAM_BUFFER_BYTES, "each buffer fits");
  int64_t elements = TILE_ELEMENTS;
  while (elements * widest * buffers > PROGRAM_BUFFER_BYTES) elements /= 2;
  loop *columns = &self->tiles.loops[0], *rows = &self->tiles.loops[1];
  choose_tile(rows, columns, elements, transposed);
  self->buffer_bytes = (int32_t)round_up(rows->step * columns->step * widest, CACHE_LINE);
  for (int i = 0, next = temporaries; i < self->operand_count; i++) {
    program_operand *operand = &self->operands[i];
    if (operand->mode != ACCESS_DIRECT) operand->buffer_at = next++ * self->buffer_bytes;
  }

  self->work = split_work(nest_iterations(&self->tiles), rows->step * columns->step * element_cost);
  self->base.cost = dsdk_element_count(call->outputs[0]) * element_cost;
}
