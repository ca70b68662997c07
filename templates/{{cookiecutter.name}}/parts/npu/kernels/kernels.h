/* What the kernels share. */
#pragma once

#include "identity.h"
#include "kernels/registry.h"
#include "runtime/device.h"

/* What the op library takes: contiguous tensors, at aligned offsets. The host adapts the rest. */
#define LIBRARY_OPERANDS(more) .accepts = DSDK_ACCEPTS_OFFSETS | (more), .alignment = NPU_ALIGNMENT

static inline npu_address address_of(const dsdk_tensor *tensor) {
  return tensor->memory + tensor->offset;
}

/* Of a tensor that check_dtypes has let pass. */
static inline npu_dtype dtype_of(const dsdk_tensor *tensor) {
  return tensor->dtype.bits == 32 ? NPU_FLOAT32 : tensor->dtype.bits == 16 ? NPU_FLOAT16 : NPU_INT8;
}

/* A prepare function that declines all dtypes but the op library's. */
dsdk_status check_dtypes(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                         dsdk_sink *sink);

/* A launch function for the npu_formula to which the kernel's `data` points. The formula's b is
 * the second input, or else the op's first attribute if that is a float. */
dsdk_status launch_formula(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink);

/* The kernel of an op with one or two inputs, from an expression of their elements a and b. */
#define FORMULA_KERNEL(id, name, expression)                                             \
  static float compute_##id(float a, float b) { return (expression); }                   \
  static const npu_formula formula_##id = compute_##id;                                  \
  KERNEL(id, .op = name, LIBRARY_OPERANDS(DSDK_ACCEPTS_ALIASING), .data = &formula_##id, \
         .prepare = check_dtypes, .launch = launch_formula)
