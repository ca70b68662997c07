/* dsdk.softmax, from the op library. It shows how to read an attribute, and how to decline. */
#include "kernels/kernels.h"

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0];
  int64_t axis = call->attributes[0]->int_value;
  if (axis != (int64_t)x->rank - 1) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "only the last axis is supported");
  }
  if (x->shape[axis] > NPU_ROW_BUFFER) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "the row buffer holds %d elements", NPU_ROW_BUFFER);
  }
  return check_dtypes(device, call, prepared, sink);
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0];
  npu_softmax_task task = {
      .dtype = dtype_of(x),
      .length = x->shape[x->rank - 1],
      .x = address_of(x),
      .out = address_of(call->outputs[0]),
  };
  task.rows = dsdk_element_count(x) / task.length;
  return queued(device, call->stream, npu_softmax(device->context, &task), sink);
}

KERNEL(softmax, .op = "dsdk.softmax", LIBRARY_OPERANDS(DSDK_ACCEPTS_ALIASING), .prepare = prepare,
       .launch = launch)
