/* Elementwise ops on dense float32 tensors. A new one is a PROGRAM line and a KERNEL row. */
#include <math.h>

#include "kernels/kernels.h"

typedef struct {
  npu_address a, b, out;
  int64_t count;
} arguments;

/* Defines the chip's program for `expression` of the elements a and b. A unary op uses only a. */
#define PROGRAM(name, expression)                                            \
  static void run_##name(const void *opaque) {                               \
    const arguments *args = opaque;                                          \
    const float *left = npu_pointer(args->a), *right = npu_pointer(args->b); \
    float *out = npu_pointer(args->out);                                     \
    for (int64_t i = 0; i < args->count; i++) {                              \
      float a = left[i], b = right[i];                                       \
      (void)b;                                                               \
      out[i] = (expression);                                                 \
    }                                                                        \
  }                                                                          \
  static const npu_program program_##name = run_##name;

PROGRAM(add, a + b)
PROGRAM(subtract, a - b)
PROGRAM(multiply, (a * b))
PROGRAM(exp, expf(a))
PROGRAM(relu, a < 0 ? 0 : a) /* written so that NaN passes through */

static dsdk_status launch(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const npu_program *program = call->kernel_data;
  arguments args = {
      .a = address_of(call->inputs[0]),
      .b = address_of(call->inputs[call->input_count - 1]),
      .out = address_of(call->outputs[0]),
      .count = dsdk_element_count(call->outputs[0]),
  };
  return run_program(device, call, *program, &args, sizeof args, sink);
}

#define KERNEL(name)                                           \
  {                                                            \
      .size = sizeof(dsdk_kernel),                             \
      .op = "dsdk." #name,                                     \
      .op_version = 1,                                         \
      .accepts = DSDK_ACCEPTS_OFFSETS | DSDK_ACCEPTS_ALIASING, \
      .alignment = NPU_ALIGNMENT,                              \
      .data = &program_##name,                                 \
      .prepare = prepare_float32,                              \
      .launch = launch,                                        \
  }

const dsdk_kernel elementwise_kernels[] = {
    KERNEL(add), KERNEL(subtract), KERNEL(multiply), KERNEL(exp), KERNEL(relu), {0},
};
