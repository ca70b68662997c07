/* dsdk.matmul on dense float32 tensors. It declares no DSDK_ACCEPTS_ flag, so the host deals
 * with strides, offsets, aliasing and empty operands. */
#include "kernels/kernels.h"

typedef struct {
  mlu_address a, b, out;
  int64_t batches, m, k, n;
} arguments;

static void multiply_row(const float *restrict a, const float *restrict b, float *restrict out,
                         int64_t k, int64_t n) {
  for (int64_t j = 0; j < n; j++) out[j] = 0; /* an output arrives holding garbage */
  for (int64_t p = 0; p < k; p++) {
    for (int64_t j = 0; j < n; j++) out[j] += a[p] * b[p * n + j];
  }
}

static mlu_result run(const void *opaque) {
  const arguments *args = opaque;
  const float *a = mlu_pointer(args->a), *b = mlu_pointer(args->b);
  float *out = mlu_pointer(args->out);
  for (int64_t row = 0; row < args->batches * args->m; row++) {
    const float *matrix = b + row / args->m * args->k * args->n;
    multiply_row(a + row * args->k, matrix, out + row * args->n, args->k, args->n);
  }
  return MLU_SUCCESS;
}

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *a = call->inputs[0], *b = call->inputs[1], *out = call->outputs[0];
  arguments args = {
      .a = address_of(a),
      .b = address_of(b),
      .out = address_of(out),
      .m = a->shape[a->rank - 2],
      .k = a->shape[a->rank - 1],
      .n = b->shape[b->rank - 1],
  };
  args.batches = dsdk_element_count(out) / (args.m * args.n);
  return invoke(call, run, &args, sizeof args, sink);
}

KERNEL(matmul, .op = "dsdk.matmul", .prepare = check_float32, .launch = launch)
