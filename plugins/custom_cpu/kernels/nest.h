/* Nests of loops that walk several strided tensors together. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "device_sdk.h"

#define MAX_OPERANDS 7

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

static inline int element_size(const dsdk_tensor *tensor) { return tensor->dtype.bits / 8; }
bool is_empty(const dsdk_tensor *tensor);

/* 0 where the stride is never used, since it may then be anything, and if `tensor` is NULL. */
int64_t byte_stride(const dsdk_tensor *tensor, uint32_t axis);

typedef struct {
  int64_t extent;
  int64_t step; /* the elements that one iteration covers; the last may cover fewer */
  int64_t strides[MAX_OPERANDS]; /* in bytes, for each operand */
} loop;

/* Cuts a loop into at most `pieces` even steps, each a multiple of `unit`. */
static inline void cut(loop *along, int64_t pieces, int64_t unit) {
  along->step = round_up(max64(divide_up(along->extent, max64(pieces, 1)), 1), unit);
}

/* loops[0] is the innermost. There are at least two, if need be of extent 1. */
typedef struct {
  int depth;
  loop loops[DSDK_MAX_RANK];
} loop_nest;

/* A set of axes, one bit each. */
typedef uint32_t axis_set;
#define ALL_AXES UINT32_MAX
static inline axis_set only_axis(int64_t axis) { return (axis_set)1 << axis; }

/* The loop along one axis of `count` tensors. Its extent is that of tensors[leader]. */
loop loop_along(const dsdk_tensor *const tensors[], int count, int leader, uint32_t axis);

/* The fewest loops that cover `axes`, in the order that walks tensors[leader] through memory.
 * Every step is 1. */
loop_nest nest_over(const dsdk_tensor *const tensors[], int count, int leader, axis_set axes);

int64_t nest_iterations(const loop_nest *nest);

/* One iteration of a nest. */
typedef struct {
  int64_t offsets[MAX_OPERANDS]; /* in bytes */
  int64_t indices[DSDK_MAX_RANK];
} cursor;

static inline void cursor_move(cursor *at, const loop_nest *nest, int level, int64_t distance) {
  at->indices[level] += distance;
  for (int i = 0; i < MAX_OPERANDS; i++) at->offsets[i] += distance * nest->loops[level].strides[i];
}

static inline void cursor_seek(cursor *at, const loop_nest *nest, int64_t iteration) {
  memset(at->offsets, 0, sizeof at->offsets);
  for (int level = 0; level < nest->depth; level++) {
    at->indices[level] = 0;
    if (iteration == 0) continue; /* spares a small op the divisions */
    const loop *current = &nest->loops[level];
    int64_t trips = divide_up(current->extent, current->step);
    cursor_move(at, nest, level, iteration % trips * current->step);
    iteration /= trips;
  }
}

static inline void cursor_next(cursor *at, const loop_nest *nest) {
  for (int level = 0; level < nest->depth; level++) {
    const loop *current = &nest->loops[level];
    if (at->indices[level] + current->step < current->extent) {
      cursor_move(at, nest, level, current->step);
      return;
    }
    if (at->indices[level] > 0) cursor_move(at, nest, level, -at->indices[level]);
  }
}

/* The elements that this iteration covers along one loop. */
static inline int64_t cursor_span(const cursor *at, const loop_nest *nest, int level) {
  return min64(nest->loops[level].step, nest->loops[level].extent - at->indices[level]);
}
