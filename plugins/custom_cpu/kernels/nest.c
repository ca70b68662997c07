#include "kernels/nest.h"

bool is_empty(const dsdk_tensor *tensor) {
  for (uint32_t axis = 0; axis < tensor->rank; axis++) {
    if (tensor->shape[axis] == 0) return true;
  }
  return false;
}

int64_t byte_stride(const dsdk_tensor *tensor, uint32_t axis) {
  if (!tensor || tensor->shape[axis] == 1 || is_empty(tensor)) return 0;
  return tensor->strides[axis] * element_size(tensor);
}

loop loop_along(const dsdk_tensor *const tensors[], int count, int leader, uint32_t axis) {
  loop along = {.extent = tensors[leader]->shape[axis], .step = 1};
  for (int i = 0; i < count; i++) along.strides[i] = byte_stride(tensors[i], axis);
  return along;
}

/* Whether `outer` goes on, in every operand, where `inner` ends. */
static bool continues(const loop *inner, const loop *outer) {
  for (int i = 0; i < MAX_OPERANDS; i++) {
    if (outer->strides[i] != inner->strides[i] * inner->extent) return false;
  }
  return true;
}

/* A broadcast axis goes outside, so that the inner loops move through memory. */
static uint64_t distance(const loop *along, int operand) {
  return along->strides[operand] ? (uint64_t)llabs(along->strides[operand]) : UINT64_MAX;
}

loop_nest nest_over(const dsdk_tensor *const tensors[], int count, int leader, axis_set axes) {
  loop sorted[DSDK_MAX_RANK];
  int found = 0;
  for (uint32_t axis = tensors[leader]->rank; axis-- > 0;) {
    if (!(axes & only_axis(axis)) || tensors[leader]->shape[axis] == 1) continue;
    loop along = loop_along(tensors, count, leader, axis);
    int place = found++;
    for (; place > 0 && distance(&sorted[place - 1], leader) > distance(&along, leader); place--) {
      sorted[place] = sorted[place - 1];
    }
    sorted[place] = along;
  }

  loop_nest nest = {0};
  for (int i = 0; i < found; i++) {
    if (nest.depth > 0 && continues(&nest.loops[nest.depth - 1], &sorted[i])) {
      nest.loops[nest.depth - 1].extent *= sorted[i].extent;
    } else {
      nest.loops[nest.depth++] = sorted[i];
    }
  }
  while (nest.depth < 2) nest.loops[nest.depth++] = (loop){.extent = 1, .step = 1};
  return nest;
}

int64_t nest_iterations(const loop_nest *nest) {
  int64_t iterations = 1;
  for (int level = 0; level < nest->depth; level++) {
    iterations *= divide_up(nest->loops[level].extent, nest->loops[level].step);
  }
  return iterations;
}
