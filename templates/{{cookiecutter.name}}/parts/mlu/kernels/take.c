/* dsdk.take. It shows a failure after queuing: a bad index is a fault, which a wait reports. */
#include "kernels/kernels.h"

/* x is [outer, extent, slice], and out is [outer, count, slice]. */
typedef struct {
  mlu_address x, indices, out;
  int64_t outer, extent, count, slice_bytes, index_bits;
} arguments;

static mlu_result run(const void *opaque) {
  const arguments *args = opaque;
  const void *indices = mlu_pointer(args->indices);
  const char *x = mlu_pointer(args->x);
  char *out = mlu_pointer(args->out);
  for (int64_t i = 0; i < args->count; i++) {
    int64_t index =
        args->index_bits == 32 ? ((const int32_t *)indices)[i] : ((const int64_t *)indices)[i];
    if (index < -args->extent || index >= args->extent) return MLU_BAD_INDEX;
    if (index < 0) index += args->extent;
    for (int64_t block = 0; block < args->outer; block++) {
      memcpy(out + (block * args->count + i) * args->slice_bytes,
             x + (block * args->extent + index) * args->slice_bytes, (size_t)args->slice_bytes);
    }
  }
  return MLU_SUCCESS;
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *x = call->inputs[0], *indices = call->inputs[1];
  int64_t axis = call->attributes[0]->int_value;
  arguments args = {
      .x = address_of(x),
      .indices = address_of(indices),
      .out = address_of(call->outputs[0]),
      .outer = 1,
      .extent = x->shape[axis],
      .count = indices->shape[0],
      .slice_bytes = x->dtype.bits / 8,
      .index_bits = indices->dtype.bits,
  };
  for (int64_t i = 0; i < axis; i++) args.outer *= x->shape[i];
  for (int64_t i = axis + 1; i < x->rank; i++) args.slice_bytes *= x->shape[i];
  return invoke(call, run, &args, sizeof args, sink);
}

KERNEL(take, .op = "dsdk.take", .accepts = DSDK_ACCEPTS_OFFSETS | DSDK_ACCEPTS_BAD_INDICES,
       .prepare = accept_any, .launch = launch)
