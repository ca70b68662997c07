/* What the kernels share. In each file, `run` is the code for the card, and `launch` queues it. */
#pragma once

#include "kernels/registry.h"
#include "runtime/device.h"

static inline mlu_address address_of(const dsdk_tensor *tensor) {
  return tensor->memory + tensor->offset;
}

/* A prepare function for kernels that take float32 operands of any shape. */
static inline dsdk_status check_float32(dsdk_device *device, const dsdk_call *call,
                                        dsdk_prepared *prepared, dsdk_sink *sink) {
  /* The host has promoted the inputs to one dtype. */
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  if (dsdk_has_dtype(x, DSDK_FLOAT, 32) && dsdk_has_dtype(out, DSDK_FLOAT, 32)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "only float32 is supported");
}

/* A prepare function for kernels that only move elements, of any dtype. */
static inline dsdk_status accept_any(dsdk_device *device, const dsdk_call *call,
                                     dsdk_prepared *prepared, dsdk_sink *sink) {
  return DSDK_OK;
}

/* Queues a kernel on the call's stream. The tag names the call in faults and traces. */
static inline dsdk_status invoke(const dsdk_call *call, mlu_kernel kernel, const void *arguments,
                                 size_t size, dsdk_sink *sink) {
  mlu_tag tag = sink->correlation_id;
  return checked(mlu_invoke(queue_of(call->stream), tag, kernel, arguments, size), sink);
}
