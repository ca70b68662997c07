/* dsdk.copy, on the DMA engine. The host makes every other kernel's operands dense with it. */
#include "kernels/kernels.h"

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  if (call->outputs[0]->rank <= NPU_DMA_RANK) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "the DMA engine has %d axes", NPU_DMA_RANK);
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  npu_transfer transfer = {
      .dst = address_of(out), .element_bytes = out->dtype.bits / 8, .rank = out->rank};
  if (x->flags & DSDK_TENSOR_SCALAR) {
    memcpy(transfer.immediate, x->scalar, transfer.element_bytes);
  } else {
    transfer.src = address_of(x);
  }
  for (uint32_t axis = 0; axis < out->rank; axis++) {
    transfer.shape[axis] = out->shape[axis];
    transfer.dst_steps[axis] = out->strides[axis] * transfer.element_bytes;
    transfer.src_steps[axis] = x->strides[axis] * transfer.element_bytes;
  }
  return queued(device, call->stream, npu_dma(device->context, &transfer), sink);
}

KERNEL(copy, .op = "dsdk.copy", .prepare = prepare, .launch = launch,
       .accepts = DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_OFFSETS |
                  DSDK_ACCEPTS_SCALARS)
