/* dsdk.matmul, from the op library. It shows how to use a workspace. */
#include "kernels/kernels.h"

/* In prepare, the addresses are still 0. */
static npu_matmul_task task_of(const dsdk_call *call) {
  const dsdk_tensor *a = call->inputs[0], *b = call->inputs[1], *out = call->outputs[0];
  npu_matmul_task task = {
      .dtype = dtype_of(a),
      .m = a->shape[a->rank - 2],
      .k = a->shape[a->rank - 1],
      .n = b->shape[b->rank - 1],
      .a = address_of(a),
      .b = address_of(b),
      .out = address_of(out),
      .workspace = call->workspace + call->workspace_offset,
  };
  task.batches = dsdk_element_count(out) / (task.m * task.n);
  return task;
}

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  const dsdk_tensor *a = call->inputs[0];
  if (!dsdk_has_dtype(a, DSDK_FLOAT, 32) && !dsdk_has_dtype(a, DSDK_FLOAT, 16)) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "the matrix unit takes only float32 and float16");
  }
  npu_matmul_task task = task_of(call);
  prepared->workspace_bytes = npu_matmul_workspace(&task);
  return DSDK_OK;
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  npu_matmul_task task = task_of(call);
  return queued(device, call->stream, npu_matmul(device->context, &task), sink);
}

KERNEL(matmul, .op = "dsdk.matmul", LIBRARY_OPERANDS(0), .prepare = prepare, .launch = launch)
