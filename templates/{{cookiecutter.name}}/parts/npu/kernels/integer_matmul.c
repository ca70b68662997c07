/* dsdk.integer_matmul, on the integer unit: the products of a quantised model. It shows optional
 * operands, and inputs of different dtypes. */
#include "kernels/kernels.h"

static npu_factor factor_of(const dsdk_tensor *values, const dsdk_tensor *zero) {
  return (npu_factor){
      .values = address_of(values),
      .zero = zero ? address_of(zero) : 0,
      .is_signed = values->dtype.code == DSDK_INT,
  };
}

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  return DSDK_OK; /* the unit takes all that the op allows */
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *a = call->inputs[0], *b = call->inputs[1], *out = call->outputs[0];
  npu_integer_matmul_task task = {
      .m = a->shape[a->rank - 2],
      .k = a->shape[a->rank - 1],
      .n = b->shape[b->rank - 1],
      .a = factor_of(a, call->inputs[2]),
      .b = factor_of(b, call->inputs[3]),
      .out = address_of(out),
  };
  task.batches = dsdk_element_count(out) / (task.m * task.n);
  return queued(device, call->stream, npu_integer_matmul(device->context, &task), sink);
}

KERNEL(integer_matmul, .op = "dsdk.integer_matmul", LIBRARY_OPERANDS(0), .prepare = prepare,
       .launch = launch)
