/* Kernels that use each element many times, and so see only dense operands of the compute type.
 * Any other operand passes whole through the workspace, at little cost beside the op's own.
 * A constant is copied only once. */
#pragma once

#include "kernels/kernel.h"
#include "kernels/tile.h"

typedef struct {
  bool needed, is_constant;
  int64_t at, bytes; /* in the workspace */
  loop_nest tiles;   /* of the dense copy, and then of the tensor */
  work_split work;
} staging;

typedef struct staged_plan staged_plan;

/* `at` has the dense operands, and the workspace that follows their copies. */
typedef void staged_function(const staged_plan *plan, const operands *at);

/* The start of such a kernel's plan. */
struct staged_plan {
  dsdk_executable base;
  dsdk_device *device;
  staged_function *compute;
  format stored, type; /* the operands as they are, and as `compute` sees them */
  staging copies[MAX_OPERANDS];
  int64_t copied_bytes;
};

/* Declines a dtype that is not a float. */
dsdk_status staged_begin(staged_plan *self, dsdk_device *device, const dsdk_call *call,
                         dsdk_sink *sink);

/* Asks for an operand with its axes in `order`, outermost first, or row-major if that is NULL.
 * `tensor` may be another view of the operand's elements, or NULL if the operand is absent. */
void staged_operand(staged_plan *self, int operand, const dsdk_tensor *tensor, const int *order);

/* As kernel_publish. `cost` and `workspace_bytes` are those of `compute` alone. */
dsdk_status staged_publish(staged_plan *self, size_t plan_bytes, int64_t cost,
                           int64_t workspace_bytes, dsdk_device *device, const dsdk_call *call,
                           dsdk_prepared *prepared, dsdk_sink *sink);
