/* dsdk.softmax on dense float32 tensors. It shows how to read an attribute, and how to decline. */
#include <math.h>

#include "kernels/kernels.h"

typedef struct {
  mlu_address x, out;
  int64_t rows, length;
} arguments;

static void softmax_row(const float *x, float *out, int64_t length) {
  /* Subtracting the maximum keeps expf from overflowing. A NaN reaches every element by the sum. */
  float maximum = -INFINITY, sum = 0;
  for (int64_t i = 0; i < length; i++) maximum = fmaxf(maximum, x[i]);
  for (int64_t i = 0; i < length; i++) {
    out[i] = expf(x[i] - maximum);
    sum += out[i];
  }
  for (int64_t i = 0; i < length; i++) out[i] /= sum;
}

static mlu_result run(const void *opaque) {
  const arguments *args = opaque;
  const float *x = mlu_pointer(args->x);
  float *out = mlu_pointer(args->out);
  for (int64_t row = 0; row < args->rows; row++) {
    softmax_row(x + row * args->length, out + row * args->length, args->length);
  }
  return MLU_SUCCESS;
}

static dsdk_status prepare(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  int64_t axis = call->attributes[0]->int_value;
  if (axis != call->inputs[0]->rank - 1) {
    return dsdk_fail(sink, DSDK_UNSUPPORTED, "only the last axis is supported");
  }
  return check_float32(device, call, prepared, sink);
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0];
  arguments args = {
      .x = address_of(x), .out = address_of(call->outputs[0]), .length = x->shape[x->rank - 1]};
  args.rows = dsdk_element_count(x) / args.length;
  return invoke(call, run, &args, sizeof args, sink);
}

KERNEL(softmax, .op = "dsdk.softmax", .accepts = DSDK_ACCEPTS_ALIASING, .prepare = prepare,
       .launch = launch)
