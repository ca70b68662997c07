/* What the kernels share. */
#ifndef KERNELS_H
#define KERNELS_H

#include "runtime/runtime.h"

/* Each file's kernels, in an array that ends with a zeroed entry. kernels.c lists the arrays. */
extern const dsdk_kernel copy_kernels[], elementwise_kernels[], matmul_kernels[], softmax_kernels[];

const dsdk_kernel_table *kernel_table(void);

/* A prepare function for kernels that take float32 operands of any shape. */
dsdk_status prepare_float32(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                            dsdk_sink *sink);

/* Queues a program on the chip, for this call's stream. */
dsdk_status run_program(dsdk_device *device, const dsdk_call *call, npu_program program,
                        const void *arguments, size_t size, dsdk_sink *sink);

static inline npu_address address_of(const dsdk_tensor *tensor) {
  return tensor->memory + tensor->offset;
}

#endif
