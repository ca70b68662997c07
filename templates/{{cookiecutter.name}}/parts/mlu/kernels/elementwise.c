/* Elementwise ops on dense float32 tensors. A new one is one line: its name in the catalogue, and
 * an expression of the elements a and b. A unary op uses only a. */
#include <math.h>

#include "kernels/kernels.h"

typedef struct {
  mlu_address a, b, out;
  int64_t count;
} arguments;

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const mlu_kernel *kernel = call->kernel_data;
  arguments args = {
      .a = address_of(call->inputs[0]),
      .b = address_of(call->inputs[call->input_count - 1]),
      .out = address_of(call->outputs[0]),
      .count = dsdk_element_count(call->outputs[0]),
  };
  return invoke(call, *kernel, &args, sizeof args, sink);
}

#define ELEMENTWISE(name, expression)                                                        \
  static mlu_result run_##name(const void *opaque) {                                         \
    const arguments *args = opaque;                                                          \
    const float *left = mlu_pointer(args->a), *right = mlu_pointer(args->b);                 \
    float *out = mlu_pointer(args->out);                                                     \
    for (int64_t i = 0; i < args->count; i++) {                                              \
      float a = left[i], b = right[i];                                                       \
      (void)b;                                                                               \
      out[i] = (expression);                                                                 \
    }                                                                                        \
    return MLU_SUCCESS;                                                                      \
  }                                                                                          \
  static const mlu_kernel kernel_##name = run_##name;                                        \
  KERNEL(name, .op = "dsdk." #name, .accepts = DSDK_ACCEPTS_OFFSETS | DSDK_ACCEPTS_ALIASING, \
         .data = &kernel_##name, .prepare = check_float32, .launch = launch)

ELEMENTWISE(add, a + b)
ELEMENTWISE(subtract, a - b)
ELEMENTWISE(multiply, (a * b))
ELEMENTWISE(divide, a / b)
ELEMENTWISE(exp, expf(a))
ELEMENTWISE(relu, a < 0 ? 0 : a)
