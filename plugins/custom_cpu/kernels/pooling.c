/* max_pool2d, avg_pool2d and their gradients. */
#include "kernels/planes.h"
#include "kernels/registry.h"
#include "kernels/window.h"

static dsdk_status prepare_pooling(dsdk_device *device, const dsdk_call *call,
                                   dsdk_prepared *prepared, dsdk_sink *sink) {
  band_op op = *(const band_op *)call->kernel_data;
  const dsdk_tensor *out = call->outputs[0], *last = call->inputs[call->input_count - 1];
  const int64_t *kernel_size = find_attribute(call, "kernel_size")->ints;
  bool is_gradient = op == BAND_MAX_GRAD || op == BAND_MEAN_GRAD;
  window shape = window_of(call, is_gradient ? out : last, is_gradient ? last : out, kernel_size);
  return prepare_planes(device, call, op, &shape, prepared, sink);
}

const dsdk_kernel pooling_kernels[] = {
    IMAGE_KERNEL("max_pool2d", prepare_pooling, &(const band_op){BAND_MAX}),
    KERNEL("max_pool2d_grad", prepare_pooling, &(const band_op){BAND_MAX_GRAD}),
    IMAGE_KERNEL("avg_pool2d", prepare_pooling, &(const band_op){BAND_MEAN}),
    KERNEL("avg_pool2d_grad", prepare_pooling, &(const band_op){BAND_MEAN_GRAD}),
    {0},
};
