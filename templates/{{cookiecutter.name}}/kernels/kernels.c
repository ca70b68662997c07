/* The kernel table, and the helpers that kernels.h declares. */
#include "kernels/kernels.h"

#include <assert.h>
#include <pthread.h>

static const dsdk_kernel *const files[] = {copy_kernels, elementwise_kernels, matmul_kernels,
                                           softmax_kernels};

static const dsdk_kernel *kernels[256];
static dsdk_kernel_table table = {.size = sizeof table, .kernels = kernels};

static void collect(void) {
  for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
    for (const dsdk_kernel *kernel = files[i]; kernel->op; kernel++) {
      assert(table.kernel_count < sizeof kernels / sizeof *kernels);
      kernels[table.kernel_count++] = kernel;
    }
  }
}

const dsdk_kernel_table *kernel_table(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, collect);
  return &table;
}

dsdk_status prepare_float32(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                            dsdk_sink *sink) {
  /* The host has promoted the operands of these ops to one dtype. */
  if (dsdk_has_dtype(call->inputs[0], DSDK_FLOAT, 32)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "only float32 is supported");
}

dsdk_status run_program(dsdk_device *device, const dsdk_call *call, npu_program program,
                        const void *arguments, size_t size, dsdk_sink *sink) {
  return queued(device, call->stream, npu_run(device->context, program, arguments, size), sink);
}
