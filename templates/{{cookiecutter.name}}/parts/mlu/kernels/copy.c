/* dsdk.copy, with any strides. The host makes every other kernel's operands dense with it. */
#include "kernels/kernels.h"

typedef struct {
  mlu_address x, out; /* with an x of 0, every element becomes `scalar` */
  unsigned char scalar[16];
  int64_t element_bytes, rank;
  int64_t shape[DSDK_MAX_RANK], x_steps[DSDK_MAX_RANK], out_steps[DSDK_MAX_RANK]; /* in bytes */
} arguments;

static void walk(const arguments *args, int64_t axis, const char *x, char *out) {
  if (axis == args->rank) {
    memcpy(out, x, (size_t)args->element_bytes);
    return;
  }
  for (int64_t i = 0; i < args->shape[axis]; i++) {
    walk(args, axis + 1, x + i * args->x_steps[axis], out + i * args->out_steps[axis]);
  }
}

static mlu_result run(const void *opaque) {
  const arguments *args = opaque;
  const void *x = args->x ? mlu_pointer(args->x) : (const void *)args->scalar;
  walk(args, 0, x, mlu_pointer(args->out));
  return MLU_SUCCESS;
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0], *out = call->outputs[0];
  arguments args = {
      .out = address_of(out), .element_bytes = out->dtype.bits / 8, .rank = out->rank};
  if (x->flags & DSDK_TENSOR_SCALAR) {
    memcpy(args.scalar, x->scalar, (size_t)args.element_bytes); /* it is gone after the launch */
  } else {
    args.x = address_of(x);
  }
  for (uint32_t axis = 0; axis < out->rank; axis++) {
    args.shape[axis] = out->shape[axis];
    args.x_steps[axis] = x->strides[axis] * args.element_bytes;
    args.out_steps[axis] = out->strides[axis] * args.element_bytes;
  }
  return invoke(call, run, &args, sizeof args, sink);
}

KERNEL(copy, .op = "dsdk.copy", .prepare = accept_any, .launch = launch,
       .accepts = DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_OFFSETS |
                  DSDK_ACCEPTS_SCALARS)
